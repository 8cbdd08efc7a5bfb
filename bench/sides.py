"""Installs the sides of a race, and says how to start each."""

import dataclasses
import functools
import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASE_COMMIT = "a6b3e87"
DISTRIBUTIONS = {
    "sbx": "sbx-rl",
    "stable_baselines3": "stable-baselines3",
    "sb3_contrib": "sb3-contrib",
    "rl_blox": "rl-blox",
}
TITLES = {
    "rl_blox": "RL-BLOX",
    "sbx": "SBX",
    "stable_baselines3": "Stable-Baselines3",
    "sb3_contrib": "sb3-contrib",
    "envpool": "EnvPool",
}


@dataclasses.dataclass(frozen=True)
class Side:
    name: str  # "fastrl", "release", or a peer's import name
    python: Path = Path(sys.executable)
    version: str = ""
    package_folder: Path | None = None  # searched before all that this Python has installed

    @property
    def title(self):
        return TITLES.get(self.name, self.name)

    @property
    def environment(self):
        # Without bytecode, a process would compile every library's sources anew.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        if self.package_folder:
            variables["PYTHONPATH"] = str(self.package_folder)
        return variables


@functools.cache
def peer(name, folder):
    """In the virtual environment of the file in peer_environments/ that lists it, which is installed if need be."""
    distribution = DISTRIBUTIONS.get(name, name)
    lists = (HERE / "peer_environments").glob("*.txt")
    wanted = next(file for file in lists if f"{distribution}==" in file.read_text())
    python = folder / wanted.stem / "bin" / "python"
    installed = folder / wanted.stem / wanted.name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"installing {wanted.name} in {installed.parent}", file=sys.stderr)
        venv.create(installed.parent, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    probe = f"import importlib.metadata as m; print(m.version({distribution!r}))"
    return Side(name, python, subprocess.check_output([python, "-c", probe], text=True).strip())


@functools.cache
def release(folder, checkout=None):
    """On this Python's own dependencies, so that only fastrl differs. `checkout` is a copy that is already built."""
    home = checkout or folder / f"fastrl-{RELEASE_COMMIT}"
    if not checkout and not home.exists():
        print(f"installing commit {RELEASE_COMMIT} in {home}", file=sys.stderr)
        source = f"git+{HERE.parent.as_uri()}@{RELEASE_COMMIT}"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", home, source], check=True
        )
    if not (home / "fastrl" / "__init__.py").exists():  # Or the current fastrl would race itself.
        sys.exit(f"{home} holds no copy of fastrl")
    return Side("release", version=RELEASE_COMMIT, package_folder=home)

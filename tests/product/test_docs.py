"""The manual's code runs, with every `learn` cut to one iteration, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.cli import main
from fastrl.training.agent import Agent
from tests.product import tutorial

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# These have tests of their own.
RUN_ELSEWHERE = ("kernels.md", "stable-baselines3.md", "tutorial.md")
# Commands that need what only the reader has.
ILLUSTRATIONS = ("--cluster", "my_module:", "snapshot.h5")
EXTRAS = {
    r"-v5\b|MujocoEnv": "mujoco",
    "MiniGrid-": "minigrid",
    "ALE/|runs/pong": "ale_py",
    "fastrl plot|fastrl compare.* --out": "matplotlib",
    "fastrl video": "imageio_ffmpeg",
    r"fastrl tune|best\.toml": "optuna",
    r"\.onnx\b": "onnx",
    "onnxruntime": "onnxruntime",
}
# Of two equal flags, the last one counts.
CHEAPER = {
    "ALE/": "--eval-episodes 1",
    "fastrl tune": "--trials 1 --trial-seeds 1 --check-seeds 1",
    "--seeds 0-9": "--seeds 0-1",
}


def blocks_of(name):
    return re.findall(r"```(python|sh)\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


def commands_in(block):
    lines = (line.removeprefix(".venv/bin/") for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("fastrl ") and not any(word in line for word in ILLUSTRATIONS)]


def missing_for(code):
    return [module for pattern, module in EXTRAS.items() if re.search(pattern, code) and not find_spec(module)]


def run_command(command):
    """A failure exits."""
    if not missing_for(command):
        cheaper = " ".join(flags for text, flags in CHEAPER.items() if text in command)
        main([*shlex.split(command, comments=True)[1:], *cheaper.split()])


@pytest.fixture
def briefly(monkeypatch, tmp_path, plain_graphs):
    def learn_once(agent, steps=None, *, callback=None, _learn=Agent.learn, **arguments):
        def stop(*now):
            if callback:
                callback(*now)
            return bool(agent.settings.eval_every and not agent.best_policy)

        return _learn(agent, steps, callback=stop, **arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Agent, "learn", learn_once)
    monkeypatch.setattr("fastrl.cli.placement.core_count", lambda: 1)  # Other processes would train seeds in full.


@pytest.mark.filterwarnings("ignore:.*oneDNN")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PAGES
        if name not in RUN_ELSEWHERE and any(kind == "python" or commands_in(text) for kind, text in blocks_of(name))
    ],
)
def test_the_code_runs(name, briefly):
    names = {"fastrl": fastrl}
    for kind, text in blocks_of(name):
        if kind == "python":
            if missing := missing_for(text):
                pytest.skip(f"the rest of the page needs {missing}")
            exec(compile(text, name, "exec"), names)
        for command in commands_in(text) if kind == "sh" else ():
            run_command(command)


@pytest.fixture
def forgetting_the_puck(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # The command line adds the working folder.
    yield
    sys.modules.pop("puck", None)
    gymnasium.registry.pop("Puck-v0", None)


@pytest.mark.filterwarnings("ignore:.*oneDNN")
def test_the_tutorial_leads_to_exports_that_act_alike(briefly, forgetting_the_puck, tmp_path):
    """tutorial.py follows it with the real budgets."""
    if missing := missing_for(tutorial.PAGE.read_text(encoding="utf-8")):
        pytest.skip(f"the tutorial needs {missing}")
    _, *scripts = tutorial.prepare(tmp_path)
    printed = ""
    for line in "".join(scripts).splitlines():
        if line.startswith("fastrl "):
            run_command(line)
        else:
            command = line.replace("python", shlex.quote(sys.executable))
            printed += subprocess.check_output(command, shell=True, text=True)
    values = dict(line.split(": ") for line in printed.splitlines())
    own, *exported = (np.array(values[name].split(), float) for name in ("fastrl", "ONNX", "C"))
    assert own.any()
    np.testing.assert_allclose(exported, [own, own], atol=1e-5)
    assert all((tmp_path / name).stat().st_size for name in ("curves.png", "puck.gif", "seeds.png", "compare.png"))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", PAGES[name].read_text(encoding="utf-8")):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [name for name in PAGES if name not in readme] == ["README.md"]

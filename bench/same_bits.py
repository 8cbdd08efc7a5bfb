"""Checks that training gives the first release's results, bit for bit.

    python bench/same_bits.py [--release PATH] [--keep DIR] [PATTERN ...]

Each case of tests/promises/cases.py whose name contains a pattern trains for three iterations, in the release and in
this checkout. All that the release has in its `state_dict` must be equal, and its metrics close, timings aside. Without
--release, the first run builds the release in bench/.release/. The exit status is 1 if anything differs.
"""

import argparse
import hashlib
import io
import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

RELEASE = "a6b3e87"
ITERATIONS = 3
ROOT = Path(__file__).resolve().parents[1]
CASES_FILE = ROOT / "tests" / "promises" / "cases.py"
DONE = "finished case"
# These differ on purpose, and are left out unless a pattern asks for them.
CORRECTED = {
    "ppo-grown": "a grown policy acts as the small one did",
    "reps": "the dual is solved to its end",
    "reps-gru": "the dual is solved to its end",
    "td3-lstm": "recurrent replay draws windows at any offset",
    "tenpo-trust-region": "the bound is on the actions' KL alone",
}


def serve(folder, names):
    """Trains with whichever fastrl is on the path, and writes NAME.npz for each case that does not fail."""
    warnings.simplefilter("ignore")
    cases = runpy.run_path(str(CASES_FILE))
    for name in names:
        try:
            with cases["CASES"][name].build() as agent:
                arrays = cases["snapshot"](cases["iterate"](agent, ITERATIONS))
            np.savez(folder / "partial.npz", **arrays)
            (folder / "partial.npz").replace(folder / f"{name}.npz")
        except Exception:
            traceback.print_exc()
        print(DONE, flush=True)


def train(checkout, folder, names):
    """Yields each name once its case has ended. A case that kills its process costs no other its turn."""
    waiting = list(names)
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    while waiting:
        command = [sys.executable, __file__, "--serve", str(folder), *waiting]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if line.strip() == DONE:
                    yield waiting.pop(0)
                else:
                    print(line, end="")
        if waiting:
            yield waiting.pop(0)


def built_release():
    folder = ROOT / "bench" / ".release"
    if not (folder / "built").exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, check=True)
        (folder / "built").touch()
    return folder


def difference(key, old, new):
    """In words, or None."""
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"{key} was {old.dtype}{list(old.shape)} and is {new.dtype}{list(new.shape)}"
    if old.tobytes() == new.tobytes():
        return None
    if key.startswith("metrics/") and np.allclose(new, old, rtol=1e-5, atol=1e-7, equal_nan=True):
        return None
    if old.dtype.kind != "f" or old.ndim == 0:
        return f"{key} was {old.ravel()[:6]} and is {new.ravel()[:6]}"
    gap = np.abs(new - old).max()
    return f"{key} differs by up to {gap:.3g} in {(new != old).sum()} of {old.size} (largest {np.abs(old).max():.3g})"


def differences(old_file, new_file, timings):
    if not old_file.exists():
        return ["failed in the release"]
    if not new_file.exists():
        return ["failed in this checkout"]
    with np.load(old_file) as old, np.load(new_file) as new:
        found = [f"{key} is missing" for key in old if key not in new]
        found += [f"{key} is new" for key in new if key.startswith("metrics/") and key not in old]
        found += [difference(key, old[key], new[key]) for key in old if key in new and key not in timings]
    return [each for each in found if each]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN")
    parser.add_argument("--release", type=Path, metavar="PATH", help="a built checkout of the release")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the release's results here for later runs")
    parser.add_argument("--all", action="store_true", help="show every difference, not only a case's first")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve, arguments.patterns)
    if arguments.release and not (arguments.release / "fastrl" / "__init__.py").exists():
        parser.error(f"{arguments.release} is not a checkout of fastrl")

    cases = runpy.run_path(str(CASES_FILE))
    for pattern in arguments.patterns:
        if not any(pattern in name for name in cases["CASES"]):
            parser.error(f"no case contains {pattern!r}; they are {', '.join(cases['CASES'])}")
    names = [name for name in cases["CASES"] if any(each in name for each in arguments.patterns or [""])]
    if not arguments.patterns:
        for name, correction in CORRECTED.items():
            names.remove(name)
            print(f"{name:28}corrected: {correction}")

    different = 0
    with tempfile.TemporaryDirectory() as scratch:
        ours = Path(scratch)
        theirs = (arguments.keep or ours) / hashlib.sha256(CASES_FILE.read_bytes()).hexdigest()[:12]
        theirs.mkdir(parents=True, exist_ok=True)
        if missing := [name for name in names if not (theirs / f"{name}.npz").exists()]:
            for name in train((arguments.release or built_release()).resolve(), theirs, missing):
                print(f"{name:28}ran in the release", file=sys.stderr)
        for name in train(ROOT, ours, names):
            found = differences(theirs / f"{name}.npz", ours / f"{name}.npz", cases["TIMINGS"])
            shown = found if arguments.all else found[:1]
            rest = f", and {len(found) - 1} more" if len(shown) < len(found) else ""
            print(f"{name:28}" + (f"\n{'':28}".join(shown) or "same") + rest, flush=True)
            different += bool(found)
    print(f"{len(names) - different} of {len(names)} cases are the same")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())

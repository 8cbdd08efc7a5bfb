import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parents[1]

# The same examples in every run, and no deadline, since a first call may compile.
settings.register_profile(
    "fastrl", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastrl")


def pytest_configure():
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Stable-Baselines3 may import TensorFlow before we do.
    os.environ.setdefault("FASTRL_CACHE_DIR", str(ROOT / ".pytest_cache"))  # The user's own stays as it is.
    # Importing TensorFlow then leaves out Keras, which fastrl never uses and which takes a third of the time.
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    gc.set_threshold(50_000, 20)  # Importing, compiling and tracing make millions of objects that stay.
    # For workers and subprocesses, which import tests.toy_envs.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_collection_finish():
    gc.freeze()  # Later collections need not search all that has been imported.


@pytest.fixture
def eager(monkeypatch):
    from tests.updates.support import run_eagerly

    run_eagerly(monkeypatch)


@pytest.fixture
def plain_graphs(monkeypatch):
    """What runs in TensorFlow does so without XLA, whose compilation would take seconds for each step."""
    from tests.updates.support import runner, without_xla

    if not os.environ.get("FASTRL_TEST_XLA"):
        monkeypatch.setattr(runner, "_tensorflow_scan", without_xla)


@pytest.fixture
def run_python(tmp_path):
    """run_python(code, *arguments, **variables) runs a new interpreter in tmp_path and returns what it printed."""

    def run(code, *arguments, **variables):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run

"""Choosing between the kernel and TensorFlow."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastrl
from fastrl.cli import main
from fastrl.graphs.library import tf
from fastrl.graphs.runner import Runner
from tests.promises import stored
from tests.promises.cases import CASES, iterate, snapshot
from tests.tasks.perception import catch

pytestmark = pytest.mark.filterwarnings(*stored.EXPECTED_WARNINGS)
FILES = Path(__file__).parents[1] / "promises" / "format_1"


@dataclasses.dataclass(frozen=True)
class Products:
    def __call__(self, state, scalars):
        return tf.math.cumprod(state), {}


def test_what_does_not_lower_runs_in_tensorflow_and_is_named_once():
    runner = Runner()
    assert runner.in_use == "kernel"
    with pytest.warns(UserWarning, match="TensorFlow, since .*Cumprod") as caught:
        results = [runner.call(Products(), np.arange(size) + 2, None)[0].tolist() for size in (3, 3, 2)]
    assert results == [[2, 6, 24], [2, 6, 24], [2, 6]]
    assert (len(caught), runner.in_use) == (1, "tensorflow")
    with pytest.raises(ValueError, match=r"runner='kernel', but .*Cumprod"):
        Runner("kernel").call(Products(), np.zeros(3), None)


def test_convolutions_stay_in_tensorflow_and_the_agent_says_so():
    agent = fastrl.PPO(catch(), convolutions="2:3:2")
    assert agent.runner == "tensorflow"
    assert "TensorFlow because of Conv2D" in repr(agent)
    with pytest.raises(ValueError, match=r"runner='kernel', but .*Conv2D"):
        fastrl.PPO(catch(), convolutions="2:3:2", runner="kernel")


@pytest.mark.parametrize("name", ["ppo", "trpo", "dqn", "td3-single-updates", "sac", "gail-trpo"])
def test_the_first_releases_runs_stay_in_tensorflow_unless_they_are_moved(name, tmp_path):
    case = CASES[name]
    env = None if isinstance(case.env, str) else case.env
    assert fastrl.load(FILES / f"{name}.h5", env=env).runner == "tensorflow"
    fastrl.load(FILES / f"{name}.h5", env=env, runner="kernel").save(tmp_path / "moved")
    agent = iterate(fastrl.load(tmp_path / "moved", env=env), 1)
    assert agent.runner == "kernel"
    assert stored.missed_keys(snapshot(agent), stored.read_facts(FILES / f"{name}.json.xz")) == []


def test_resume_takes_a_runner(tmp_path):
    shutil.copy(FILES / "ppo.h5", tmp_path / "old.h5")
    steps = fastrl.load(tmp_path / "old.h5").settings.total_steps
    arguments = f"--runner kernel --total-steps {steps} --quiet --eval-episodes 0".split()
    main(["resume", str(tmp_path / "old.h5"), "--out", str(tmp_path / "run"), *arguments])
    assert fastrl.load(tmp_path / "run").runner == "kernel"


def test_bad_runners_are_refused():
    with pytest.raises(ValueError, match="unknown runner"):
        fastrl.PPO("CartPole-v1", runner="jax")
    with pytest.raises(ValueError, match="runner does not apply to ES"):
        fastrl.load(FILES / "es.h5", runner="kernel")


def test_a_second_run_of_the_command_imports_no_tensorflow_and_has_the_same_bits(run_python, tmp_path):
    script = """
        import sys
        from fastrl.cli import main

        main(["train", "ppo", "CartPole-v1", "--total-steps", "1", "--quiet", "--out", sys.argv[1]])
        print("tensorflow" in sys.modules)
    """
    imported = [run_python(script, out, FASTRL_CACHE_DIR=tmp_path / "cache").split()[-1] for out in "ab"]
    assert imported == ["True", "False"]
    np.testing.assert_array_equal(*(fastrl.load_policy(tmp_path / out).weights for out in "ab"))

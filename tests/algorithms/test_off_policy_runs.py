"""Exact resume, the command line and the examples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastrl
from fastrl.cli import main
from tests.tasks import off_policy as tasks
from tests.toy_envs import Counter

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
# The buffer has wrapped, and episodes and schedules are under way, when the runs are saved.
SHARED = {"total_steps": 1500, "learning_starts": 100, "buffer_size": 500, "hidden": (16,), "num_envs": 3}
SHARED |= {"learning_rate": "linear:1e-3,1e-4", "gradient_steps": 5, "n_step": 3, "prioritized_replay": True}


def swing(observation):
    return observation[2:], observation[0]


RUNS = {
    "dqn": ("DQN", "CartPole-v1", {"param_noise": True, "dueling": True, "train_every": 64}, {}),
    "feedback": ("DQN", "MountainCar-v0", {"train_every": 64}, {"feedback": tasks.push_along}),
    "ddpg": ("DDPG", "Pendulum-v1", {"param_noise": True, "action_noise": "ou", "layer_norm": True}, {}),
    "td3": ("TD3", "Pendulum-v1", {"policy_delay": 3}, {"expert": swing}),
    # Wide enough to run as a plain graph.
    "sac": ("SAC", "Pendulum-v1", {"hidden": (256, 256), "batch_size": 160, "gradient_steps": 1}, {}),
}


def assert_same_state(first, second, name="state"):
    if isinstance(first, dict):
        assert first.keys() == second.keys(), name
        for key in first.keys() - {"history"}:
            assert_same_state(first[key], second[key], f"{name}/{key}")
    else:
        np.testing.assert_equal(first, second, name)


def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path, run_python):
    unbroken = {}
    for name, (algorithm, env, settings, functions) in RUNS.items():
        agent = getattr(fastrl, algorithm)(env, **SHARED | settings, **functions).learn(700)
        if algorithm == "DQN":
            agent.epsilon = 0.37
        agent.save(tmp_path / f"{name}.h5")
        unbroken[name] = agent.learn()
    run_python("""
        import warnings
        import fastrl
        from tests.algorithms.test_off_policy_runs import RUNS

        warnings.simplefilter("error", UserWarning)
        for name, (*_, functions) in RUNS.items():
            fastrl.load(f"{name}.h5", **functions).learn().save(f"{name}.h5")
    """)
    for name, agent in unbroken.items():
        assert_same_state(fastrl.load(tmp_path / f"{name}.h5", **RUNS[name][3]).state_dict(), agent.state_dict(), name)


def test_after_a_resume_without_env_state_no_transition_spans_the_break(tmp_path):
    options = {"n_step": 3, "gamma": 1, "train_every": 2, "learning_starts": 99}
    fastrl.DQN(lambda: Counter(length=50), **options).learn(2).save(tmp_path / "a.h5")
    with pytest.warns(UserWarning, match="new episodes"):
        agent = fastrl.load(tmp_path / "a.h5", env=lambda: Counter(length=50))
    rows = agent.learn(2).replay.buffer.get(np.arange(4))
    assert (rows["reward"].tolist(), rows["next_obs"][:, 0].tolist()) == ([2, 1, 2, 1], [2, 2, 2, 2])


def test_a_run_can_be_resumed_on_the_other_engine(tmp_path):
    fastrl.DQN("CartPole-v1", learning_starts=999).learn(256).save(tmp_path / "a.h5")
    with pytest.warns(UserWarning, match="new episodes"):
        agent = fastrl.load(tmp_path / "a.h5", engine="gymnasium")
    assert len(agent.learn(256).replay.buffer) == 512


def test_loading_names_the_function_to_pass_again(tmp_path):
    fastrl.DQN("MountainCar-v0", feedback=tasks.push_along).save(tmp_path / "taught.h5")
    with pytest.raises(ValueError, match="feedback="):
        fastrl.load(tmp_path / "taught.h5")
    with pytest.raises(ValueError, match="expert does not apply to DQN"):
        fastrl.load(tmp_path / "taught.h5", feedback=tasks.push_along, expert=swing)


def test_each_trains_from_the_command_line_and_evaluates_without_tensorflow(tmp_path, capsys, run_python):
    common = "--total-steps 300 --learning-starts 100 --buffer-size 500 --hidden 16 --num-envs 3 --gradient-steps 5"
    common += " --prioritized-replay --train-every 64 --eval-episodes 2 --quiet"
    commands = {
        "dqn": ["CartPole-v1", "--dueling", "--epsilon", "linear:1,0.1"],
        "sac": ["Pendulum-v1", "--target-entropy", "-2"],
        "ddpg": [
            "Pendulum-v1",
            "--layer-norm",
            "--param-noise",
            "--param-noise-layers",
            "l0,out",
            "--action-noise",
            "none",
        ],
        "td3": ["Pendulum-v1", "--expert", str(tmp_path / "sac")],
    }
    for name, arguments in commands.items():
        main(["train", name, *arguments, *common.split(), "--out", str(tmp_path / name)])
        main(["resume", str(tmp_path / name), "--total-steps", "400", "--quiet"])
        assert "after 450 steps" in capsys.readouterr().out
    printed = run_python(
        """
        import sys
        from fastrl.cli import main

        for name in sys.argv[1:]:
            main(["eval", name, "--episodes", "3", "--json"])
        assert "tensorflow" not in sys.modules
        """,
        *commands,
    )
    assert [json.loads(line)["episodes"] for line in printed.splitlines()] == [3] * 4


def run_example(name, typed=""):
    plain = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run([sys.executable, EXAMPLES / name], input=typed, capture_output=True, text=True, env=plain)
    noise = [line for line in result.stderr.splitlines() if not any(word in line for word in ("absl", "oneDNN"))]
    assert (result.returncode, noise) == (0, [])  # TensorFlow's greeting cannot be switched off.
    return result.stdout


def test_the_scripted_teacher_leads_up_the_mountain():
    scores = [float(line.split("return ")[1].split()[0]) for line in run_example("scripted_teacher.py").splitlines()]
    assert len(scores) == 2
    assert min(scores) > -170  # Random play never arrives, and earns -200.


def test_the_keyboard_example_takes_ratings():
    assert "After 3 ratings" in run_example("keyboard_feedback.py", "+\n\n-\nwhat\n-\nq\n")

import json
import os
import random
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import fastrl
from tests.cli.support import refusal
from tests.runs.support import shown
from tests.toy_envs import Counter
from tests.training.support import assert_same_run, iterate, small_es

# An iteration on Pendulum has 1,600 steps.
EVALUATED = {"eval_every": 3000, "eval_episodes": 3, "threads": 1}


def evaluated(agent):
    return {row["steps"]: row["eval_return"] for row in agent.history if not np.isnan(row["eval_return"])}


def test_the_best_policy_is_kept_when_later_ones_are_worse(cli):
    agent, weights = small_es("Pendulum-v1", learning_rate=1.0, **EVALUATED), {}
    agent.learn(16_000, out="run", callback=lambda own, _: weights.update({own.steps: own.policy.weights}))
    scores = evaluated(agent)
    assert list(scores) == [3200, 6400, 9600, 12_800, 16_000]
    best = max(scores, key=scores.get)
    assert best != 16_000
    for policy in (agent.best_policy, fastrl.load_policy("run/best.h5"), fastrl.load("run").best_policy):
        np.testing.assert_array_equal(policy.weights, weights[best])
    fresh = json.loads(cli("eval run/best.h5 --episodes 3 --json")[1])["mean"]
    assert fresh == fastrl.evaluate(agent.best_policy, "Pendulum-v1", episodes=3).mean != scores[best]


class Superstitious(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.rand(), *rest  # noqa: NPY002


@pytest.mark.parametrize("env", ["CartPole-v1", Superstitious])
def test_evaluation_does_not_change_training(env):
    def trained(**settings):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        return iterate(small_es(env, **settings), 4)

    plain, watched = trained(), trained(eval_every=1, eval_episodes=2)
    assert (plain.best_policy, len(evaluated(watched)), plain.steps) == (None, 4, watched.steps)
    np.testing.assert_array_equal(plain.policy.weights, watched.policy.weights)


def test_a_run_that_was_cut_off_evaluates_as_an_unbroken_one(tmp_path):
    agent = iterate(small_es("Pendulum-v1", **EVALUATED), 3, out=tmp_path)
    early, best = (tmp_path / "checkpoint.h5").read_bytes(), agent.best_policy
    iterate(agent, 7, out=tmp_path)
    assert not np.array_equal(best.weights, agent.best_policy.weights)
    (tmp_path / "checkpoint.h5").write_bytes(early)
    resumed = fastrl.load(tmp_path).learn(0, out=tmp_path)
    np.testing.assert_array_equal(fastrl.load_policy(tmp_path / "best.h5").weights, best.weights)
    assert_same_run(iterate(resumed, 7, out=tmp_path), agent)


def test_evaluation_never_steps_the_training_instance(tmp_path):
    env, vector = Counter(), gymnasium.vector.SyncVectorEnv([Counter])
    cases = [(env, None), (lambda: env, None), (env, gymnasium.Wrapper(env)), (vector, vector.envs[0])]
    for trained_on, eval_env in cases:
        with pytest.raises(ValueError, match="apart from the one in training"):
            small_es(trained_on, num_envs=1, eval_every=1).learn(1, eval_env=eval_env, out=tmp_path)
    with pytest.raises(ValueError, match="observation space"):
        small_es(eval_every=1).learn(1, eval_env="Pendulum-v1", out=tmp_path)
    with pytest.raises(ValueError, match="eval_env needs the setting eval_every"):
        small_es().learn(1, eval_env="CartPole-v1", out=tmp_path)
    assert os.listdir(tmp_path) == []
    row = small_es(env, num_envs=1, eval_every=1).learn(1, eval_env=Counter(length=9)).history[-1]
    assert row["eval_length"] == 9 != row["episode_length"]


def test_an_environment_may_have_an_attribute_named_envs():
    env = Counter()
    env.envs = 3
    assert small_es(env, num_envs=1, eval_every=1).learn(1, eval_env=Counter(length=9)).history[-1]["eval_length"] == 9


def test_a_failing_evaluation_loses_no_training(tmp_path):
    broken = Counter()
    broken.step = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        small_es(Counter, eval_every=1).learn(out=tmp_path, eval_env=broken)
    assert len(fastrl.load(tmp_path, env=Counter).history) == 1
    assert (tmp_path / "metrics.csv").read_text().count("\n") == 2


def test_each_task_of_a_tenpo_run_is_scored(cli):
    agent = fastrl.TENPO("Pendulum-v1", tasks=[{"g": 2.0}, {"g": 12.0}], eval_every=1).learn(0, out="run")
    agent._keep_if_best(0.0, on_eval_env=False)
    agent.learn(0, out="run")
    expected = [result.returns.tolist() for result in agent.evaluate_tasks(episodes=2)]
    for path in ("run", "run/best.h5"):
        scores = json.loads(cli(f"eval {path} --episodes 2 --json")[1])
        assert [task["returns"] for task in scores["tasks"].values()] == expected
        assert scores["mean"] == pytest.approx(np.mean(expected))
    assert cli("eval run --episodes 2 --task 1")[1].startswith(f"task 1: return {np.mean(expected[1]):.1f}")
    assert "at most 1" in refusal(cli("eval run --task 2"))
    assert "choose one with --task" in refusal(cli("video run"))


def test_a_code_is_held_fixed(cli):
    agent = fastrl.InfoGAIL("Pendulum-v1", demonstrations=shown(Path())).learn(0, out="run")
    expected = [fastrl.evaluate(agent.policy.with_code(code), "Pendulum-v1", episodes=1).mean for code in (0, 1)]
    scored = [json.loads(cli(f"eval run --episodes 1 --json --code {code}")[1])["mean"] for code in (0, 1)]
    assert scored == expected != expected[::-1]
    assert "code must be in Discrete(2)" in refusal(cli("record run --code 2"))
    assert "must be a number" in refusal(cli("video run --code left"))
    small_es().save("es.h5")
    assert "InfoGAIL and HGAIL" in refusal(cli("eval es.h5 --code 0"))


def numbered(run):
    return sorted(os.listdir(Path(run, "checkpoints")))


def test_old_checkpoints_go_by_step_and_nothing_else_does(tmp_path):
    agent = small_es("Pendulum-v1", checkpoint_every=3000, keep_checkpoints=2).learn(9600, out=tmp_path)
    assert numbered(tmp_path) == ["step-6400.h5", "step-9600.h5"]
    folder, theirs = tmp_path / "checkpoints", ["step-1.h5.bak", "step-007.h5", "my-step-2.h5", "step-99999.h5"]
    for name in theirs:
        (folder / name).touch()
    os.utime(folder / "step-9600.h5", (0, 0))
    agent.learn(3200, out=tmp_path)
    assert numbered(tmp_path) == sorted(["step-9600.h5", "step-12800.h5", *theirs])
    assert_same_run(fastrl.load(folder / "step-9600.h5").learn(3200, out=tmp_path / "branch"), agent)
    shutil.copy(folder / "step-9600.h5", tmp_path / "checkpoint.h5")
    assert fastrl.load(tmp_path).learn(3200, out=tmp_path).steps == 12_800


def test_either_checkpoint_setting_works_alone(tmp_path):
    small_es("Pendulum-v1", checkpoint_every=1600).learn(4800, out=tmp_path / "all")
    small_es("Pendulum-v1", keep_checkpoints=2, checkpoint_seconds=0).learn(4800, out=tmp_path / "timed")
    assert numbered(tmp_path / "all") == ["step-1600.h5", "step-3200.h5", "step-4800.h5"]
    assert numbered(tmp_path / "timed") == ["step-3200.h5", "step-4800.h5"]
    with pytest.warns(UserWarning, match="checkpoint_every does nothing without a run folder"):
        small_es(checkpoint_every=1).learn(1)

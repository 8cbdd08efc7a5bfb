"""Success rates, from an environment's info to evaluations, logs and commands."""

import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_array_equal

import fastrl
from fastrl._base.values import percent
from fastrl.algorithms.catalog import ALGORITHMS
from tests.cli.support import TINY, cli  # noqa: F401
from tests.product import agents
from tests.tasks.maze import Maze, compiled_maze
from tests.training.support import assert_same_run, iterate, small_es


class Coin(gymnasium.Env):
    """Its return is 1 if it succeeds, and else 0. Until its last step, it claims the opposite."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, says=bool):
        self.says = says

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wins = self.np_random.random() < 0.3
        self.left = self.np_random.integers(1, 4)
        return np.zeros(1, np.float32), {"is_success": self.says(not self.wins)}

    def step(self, action):
        self.left -= 1
        ends = self.left == 0
        info = {"is_success": self.says(self.wins == ends)}
        return np.zeros(1, np.float32), float(ends and self.wins), ends and self.wins, ends and not self.wins, info


POLICY = fastrl.Policy(Coin.observation_space, Coin.action_space, hidden=(8,))
FORMS = {
    "plain": lambda: {"env": Coin},
    "float32": lambda: {"env": lambda: Coin(np.float32)},
    "only when true": lambda: {"env": lambda: Coin(lambda flag: flag or None)},
    "workers": lambda: {"env": Coin, "workers": 1},
    **{mode.name: lambda mode=mode: {"env": SyncVectorEnv([Coin] * 3, autoreset_mode=mode)} for mode in AutoresetMode},
}


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_reads_each_episodes_last_info(form):
    result = fastrl.evaluate(POLICY, episodes=40, **FORMS[form]())
    assert_array_equal(result.successes, result.returns == 1)
    assert 0 < result.success_rate == result.mean < 1
    assert f"success {result.mean:.0%}" in repr(result)
    cut = fastrl.evaluate(POLICY, episodes=40, max_episode_steps=1, **FORMS[form]())
    assert_array_equal(cut.successes, (result.lengths == 1) == result.successes)


@pytest.mark.parametrize("limit", [None, 4])
def test_a_compiled_environment_gives_the_same(limit):
    policy = fastrl.Policy(Maze.observation_space, Maze.action_space, hidden=(8,))
    ours, theirs = (
        fastrl.evaluate(policy, env, deterministic=False, max_episode_steps=limit) for env in (compiled_maze(), Maze)
    )
    assert_array_equal(ours.successes, theirs.successes)
    assert_array_equal(ours.successes, ours.returns > 0)
    assert 0 < ours.success_rate < 1


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_without_the_key_there_is_no_rate(engine):
    agent = iterate(small_es(engine=engine, eval_every=1, eval_episodes=1), 1)
    assert fastrl.evaluate(agent.policy, "CartPole-v1", episodes=2, engine=engine).success_rate is None
    assert not [name for name in (*agent.history.names, *agent.episodes.dtype.names) if "success" in name]


def test_a_value_that_is_no_flag_is_warned_of():
    with pytest.warns(UserWarning, match=r"info\['is_success'\] is not read: it is a str"):
        assert fastrl.evaluate(POLICY, lambda: Coin(str), episodes=2).success_rate is None


class Timely(gymnasium.Wrapper):
    """Cuts each episode short, and calls it a success if its last observation begins above 0."""

    def __init__(self, env):
        super().__init__(gymnasium.wrappers.TimeLimit(env, 5))

    def step(self, action):
        observation, _, terminated, truncated, _ = self.env.step(action)
        wins = bool(observation[0] > 0 and (terminated or truncated))
        return observation, float(wins), terminated, truncated, {"is_success": wins}


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in ("bc", "ippo", "mappo", "selfplay")])
def test_every_algorithm_that_plays_logs_it(name, monkeypatch):
    def make(env, tasks=(), env_kwargs=None, **settings):
        def timely():
            return Timely(gymnasium.make(env))

        return ALGORITHMS[name]([timely] * len(tasks) or timely, **settings)

    monkeypatch.setattr(agents, "ALGORITHMS", {name: make})
    agent = iterate(agents.tiny(name, eval_every=1, eval_episodes=8), 8 if name == "td7" else 2)
    for row in agent.history:
        assert row["success_rate"] == pytest.approx(row["episode_return"])
        assert row["eval_success_rate"] == pytest.approx(row["eval_return"])
    assert_array_equal(agent.episodes["is_success"], agent.episodes["return"])
    assert 0 < agent.episodes["is_success"].mean() < 1


def test_a_key_that_first_comes_mid_run_reaches_the_files(tmp_path):
    speaks = []
    agent = small_es(lambda: Coin(lambda flag: flag if speaks else None))
    iterate(agent, 2, out=tmp_path)
    assert "success_rate" not in agent.history.names
    agent.learn(out=tmp_path, callback=lambda _, metrics: speaks.append(1) or metrics["iteration"] < 5)
    episodes = fastrl.load_episodes(tmp_path)
    assert_array_equal(episodes["episode"], np.arange(1, 41))
    assert_array_equal(episodes["is_success"], np.where(episodes["episode"] > 24, episodes["return"], np.nan))
    assert agent.history[-1]["success_rate"] == episodes["return"][24:].sum() / 40
    assert "success_rate" in (tmp_path / "metrics.csv").read_text().splitlines()[0]


def test_it_resumes_exactly_and_leaves_out_what_an_older_state_does_not_know(tmp_path):
    agent = iterate(small_es(compiled_maze(), eval_every=100), 2)
    agent.save(tmp_path / "agent.h5")
    older = agent.state_dict()
    del older["parts"]["recent"]["successes"], older["parts"]["recent"]["gives_success"]
    assert math.isnan(agent.history[0]["eval_success_rate"])
    assert_same_run(iterate(fastrl.load(tmp_path / "agent.h5", env=compiled_maze()), 4), iterate(agent, 4))
    fresh = small_es(compiled_maze(), eval_every=100)
    fresh.load_state_dict(older)
    iterate(fresh, 4)
    assert 0 < fresh.history[-1]["success_rate"] == fresh.episodes["is_success"].mean()


def test_the_commands_show_it(cli, monkeypatch):  # noqa: F811
    monkeypatch.setitem(gymnasium.registry, "Coin-v0", gymnasium.envs.registration.EnvSpec("Coin-v0", Coin))
    status, out, err = cli(f"train es Coin-v0 {TINY} --total-steps 60 --eval-every 20 --eval-episodes 20 --out a")
    assert status == 0
    agent = fastrl.load("a")
    last = agent.history[-1]
    latest = [row["eval_success_rate"] for row in agent.history if not math.isnan(row["eval_return"])][-1]
    assert f", success {last['success_rate']:.0%}, eval {latest:.3g} (success {latest:.0%})" in err
    rate = fastrl.evaluate(agent.policy, "Coin-v0", episodes=20).success_rate
    assert f", success {rate:.0%}, length" in out
    assert f", success {rate:.0%}, length" in cli("eval a --episodes 20")[1]
    assert json.loads(cli("eval a --episodes 20 --json")[1])["success_rate"] == rate
    assert f"success_rate {last['success_rate']:.6g}" in cli("plot a --out a.svg")[1]
    assert "100%" in Path("a.svg").read_text()
    out = cli(f"train es Coin-v0 {TINY} --total-steps 9 --eval-episodes 20 --seeds 0,1 --jobs 1 --out b")[1]
    assert f", success {rate:.0%};" in out.splitlines()[-1]
    assert json.loads(cli("eval b --episodes 20 --json")[1])["success_rate"] == rate


def test_a_rate_is_never_rounded_to_none_or_all():
    assert [percent(rate) for rate in (0, 0.004, 0.456, 0.9996, 1)] == ["0%", "0.4%", "46%", "99.96%", "100%"]

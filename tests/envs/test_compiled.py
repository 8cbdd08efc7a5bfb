"""Environments that users write to the compiled contract."""

import dataclasses
import runpy
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from scipy import stats

import fastrl
from tests.toy_envs import aim

FAULTS = ["none", "raise", "index", "observation", "reward", "reset", "huge"]
PRIZES = np.array([1.0])


def draw(obs, rng):
    obs[0], obs[1], obs[2] = rng.uniform(2, 5), rng.normal(1, 2), rng.integers(-1, 3)


def reset(state, obs, rng):
    if state[0] == 5:
        raise ValueError("no start today")
    draw(obs, rng)


def step(state, action, obs, rng):
    state[1] += 1
    draw(obs, rng)
    fault = state[0] if state[1] == 3 else 0
    if fault == 1:
        raise KeyError("the gearbox broke")
    if fault == 2:
        state[1_000_000_000] = 1
    if fault == 3:
        obs[1] = np.inf
    return np.nan if fault == 4 else 1e308 if state[0] == 6 else PRIZES[0], False


def probe(fault="none"):
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[FAULTS.index(fault), 0],
        observation_space=spaces.Box(-100, 100, (3,)),
        action_space=spaces.Discrete(2),
        max_episode_steps=5,
    )


def train(env, **settings):
    return fastrl.ES(env, population=4, noise_table_size=100_000, **settings).learn(1)


def test_the_example_learns(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compiled_env.py"), run_name="__main__")
    assert example["agent"].engine == "compiled"
    assert example["after"].mean > 0.3 * example["before"].mean  # Both are costs.
    assert example["before"].success_rate < 0.1 < 0.7 < example["after"].success_rate
    assert "return" in capsys.readouterr().out


def test_random_numbers():
    draws = fastrl.make_vec(probe(), 5000).reset(seed=0)[0]
    assert stats.kstest(draws[:, 0], "uniform", (2, 3)).pvalue > 1e-3
    assert stats.kstest((draws[:, 1] - 1) / 2, "norm").pvalue > 1e-3
    values, counts = np.unique(draws[:, 2], return_counts=True)
    assert values.tolist() == [-1, 0, 1, 2]
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    ("fault", "cause", "line"),
    [("raise", KeyError, "gearbox"), ("index", IndexError, "1_000_000_000"), ("reset", ValueError, "no start")],
)
def test_an_exception_comes_with_the_users_traceback(fault, cause, line):
    with pytest.raises(fastrl.EnvError, match=cause.__name__) as caught:
        train(probe(fault))
    assert line in traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].line


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_non_finite_values_name_the_field_and_the_env(field):
    with pytest.raises(fastrl.NonFiniteError, match=f"episode 0 returned a NaN or infinite {field}"):
        train(probe(field))
    with pytest.raises(fastrl.NonFiniteError, match=f"env 0 returned a NaN or infinite {field}"):
        fastrl.PPO(probe(field)).learn(1)


def test_an_overflowing_return_is_reported():
    with pytest.raises(fastrl.NonFiniteError, match="add up to infinity"):
        train(probe("huge"))


def test_a_changed_global_takes_effect(monkeypatch):
    assert train(probe()).history[-1]["episode_return"] == 5
    monkeypatch.setitem(globals(), "PRIZES", np.array([3.0]))
    assert train(probe()).history[-1]["episode_return"] == 15


def test_equal_closures_compile_once_and_others_anew():
    def paying(reward):
        envs = fastrl.make_vec(dataclasses.replace(aim(), step=lambda state, action, obs, rng: (reward, True)))
        envs.reset()
        return envs._lockstep._runtime.task.address, envs.step([[0]])[1][0]

    assert paying(2.0) == paying(2.0)
    assert paying(3.0)[1] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda state, action, obs, rng: 1.0}, "cannot compile"),
        ({"step": lambda state, action: (1.0, False)}, "cannot compile"),
        ({"reset": lambda state, obs, rng: open("file")}, "cannot compile"),  # noqa: SIM115
        ({"reset": lambda state, obs, rng: state[0]}, "fill obs in place"),
        ({"reset": print}, "plain function"),
        ({"initial_state": [[0]]}, "flat list"),
        ({"initial_state": [np.nan]}, "finite"),
        ({"observation_space": spaces.Discrete(3)}, "must be a Box"),
        ({"action_space": spaces.Box(0, 5, (1,), int)}, "float Box"),
        ({"action_space": spaces.Text(3)}, "actions must be"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
    ],
)
def test_a_broken_contract_is_explained(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.make_vec(dataclasses.replace(aim(), **changes))


def test_a_registered_id_works_in_gymnasium_and_in_files(tmp_path):
    fastrl.register("Probe-v0", probe)
    try:
        check_env(gymnasium.make("Probe-v0").unwrapped, skip_render_check=True)
        train("Probe-v0", env_kwargs={"max_episode_steps": 2, "fault": "raise"}).save(tmp_path / "agent.h5")
        assert fastrl.load(tmp_path / "agent.h5").learn(1).history[-1]["episode_length"] == 2
        assert train("Probe-v0", engine="gymnasium").history[-1]["episode_return"] == 5
    finally:
        del gymnasium.registry["Probe-v0"]

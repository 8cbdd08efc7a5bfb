"""What every agent promises: settings, presets, schedules, callbacks and failures."""

import dataclasses
import gc
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl.training.settings import presets_of
from tests.toy_envs import Counter, Faulty
from tests.training.support import assert_same_run, iterate, small_es, small_ppo


def test_the_seed_decides_everything(small_agent):
    first, again, other = (iterate(small_agent("CartPole-v1", seed=seed), 3) for seed in (1, 1, 2))
    assert_same_run(first, again)
    assert not np.array_equal(first.policy.weights, other.policy.weights)


def test_a_callback_gets_each_iteration_and_stops_with_false(small_agent):
    seen = []

    def callback(agent, metrics):
        seen.append((metrics, agent.policy, agent.policy.weights.copy()))
        return {1: None, 2: 0, 3: False}[metrics["iteration"]]

    agent = small_agent("CartPole-v1")
    assert agent.learn(callback=callback) is agent
    np.testing.assert_equal([metrics for metrics, *_ in seen], list(agent.history))
    assert (len(seen), seen[-1][0]["steps"], seen[-1][0]["updates"]) == (3, agent.steps, agent.updates)
    assert {"episodes", "episode_return", "episode_length", "seconds", "steps_per_second"} < seen[0][0].keys()
    np.testing.assert_array_equal(seen[0][1].weights, seen[0][2])  # A policy that was handed out never changes.


def test_learn_goes_to_total_steps_or_on_by_a_number():
    agent = small_ppo(total_steps=100)
    assert [agent.learn(n).steps for n in (0, None, None, 1, 64)] == [0, 128, 128, 192, 256]
    for steps in (-1, 1.5, "100", True):
        with pytest.raises((TypeError, ValueError), match="steps"):
            agent.learn(steps)


def test_the_first_learn_sets_the_horizon_unless_the_user_did():
    def rates(**settings):
        agent = small_ppo(learning_rate="linear:0.004,0", **settings).learn(256)
        return [row["learning_rate"] for row in agent.history]

    assert rates() == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert rates(total_steps=512) == pytest.approx([0.004, 0.0035, 0.003, 0.0025])


def test_training_never_runs_at_a_rate_of_zero(small_agent, tmp_path):
    agent = small_agent("CartPole-v1", learning_rate="linear:0.004,0").learn(256)
    steps = agent.steps
    with pytest.raises(ValueError, match="total_steps"):
        agent.learn(1)
    agent.save(tmp_path / "agent.h5")
    assert agent.steps == steps
    assert fastrl.load(tmp_path / "agent.h5", total_steps=steps + 1).learn().steps > steps


def test_presets_lie_between_the_defaults_and_the_user():
    preset, defaults = presets_of("ppo")["Pendulum-v1"], fastrl.PPO.settings_class()
    assert preset["gamma"] != defaults.gamma
    agent = fastrl.PPO("Pendulum-v1", total_steps=5)
    assert (agent.preset, agent.settings.gamma, agent.settings.total_steps) == ("Pendulum-v1", preset["gamma"], 5)
    assert "preset Pendulum-v1" in repr(agent)
    for arguments in ({"preset": False}, {"env_kwargs": {"g": 9.0}}):
        agent = fastrl.PPO("Pendulum-v1", **arguments)
        assert (agent.preset, agent.settings) == (None, defaults)


@pytest.mark.parametrize("algorithm", [fastrl.ES, fastrl.PPO])
def test_presets_are_valid_go_on_learning_and_have_a_benchmark_row(algorithm):
    rows = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "learning.py"))["read_rows"]()
    budgets = {row.env: row.steps for row in rows if row.algorithm == algorithm.name and not row.arguments}
    presets = presets_of(algorithm.name)
    assert budgets
    for env, budget in budgets.items():
        settings = algorithm.settings_class(**presets[env])
        assert settings.total_steps <= budget
        assert float(str(settings.learning_rate).removeprefix("linear:").split(",")[:2][-1]) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"learning_rate": "sine:1,0"}, "linear:START,END"),
        ({"learning_rate": lambda progress: 1}, "learning_rate"),
        ({"hidden": 64}, "hidden"),
        ({"hidden": (64, 0)}, "hidden"),
        ({"hidden": (10**7, 10**7)}, "memory"),
        ({"activation": "tan"}, "did you mean 'tanh'"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
        ({"normalize_observations": "no"}, "True or False"),
        ({"log_info": "success"}, "engine='gymnasium'"),
    ],
)
def test_bad_settings_are_named(small_agent, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_agent("CartPole-v1", **settings)


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        small_es().settings.seed = 3


def test_an_env_object_is_one_env_and_stays_open():
    env = Counter()
    with pytest.raises(ValueError, match="factory"):
        fastrl.PPO(env, num_envs=2)
    with fastrl.PPO(env) as agent:
        assert agent.settings.num_envs == 1
    assert not env.closed


def test_envs_from_a_factory_are_closed(small_agent):
    made = []
    with small_agent(lambda: made.append(Counter()) or made[-1]):
        assert [env.closed for env in made] == [False, False]
    assert all(env.closed for env in made)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_info_at_the_end_of_an_episode_is_logged(small_agent, mode):
    env = Counter if mode is None else SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    metrics = iterate(small_agent(env, log_info=["success", "absent"]), 1).history[-1]
    assert metrics["info/success"] == 1
    assert np.isnan(metrics["info/absent"])


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_nan_stops_training_and_leaves_the_last_good_checkpoint(small_agent, field, tmp_path):
    envs = iter([Counter(), Faulty(field, after=70)])
    agent = small_agent(lambda: next(envs), checkpoint_seconds=0)
    with pytest.raises(fastrl.NonFiniteError, match=f"env 1 returned a NaN or infinite {field}"):
        agent.learn(out=tmp_path)
    good = iterate(small_agent(Counter), len(agent.history))
    assert good.steps == agent.steps > 0
    for policy in (agent.policy, fastrl.load_policy(tmp_path)):
        np.testing.assert_array_equal(policy.weights, good.policy.weights)
        np.testing.assert_array_equal(policy.observation_mean, good.policy.observation_mean)


def test_exploding_weights_are_discarded(small_agent, tmp_path):
    agent = small_agent("CartPole-v1", learning_rate=1e39)
    before = agent.policy.weights
    with pytest.raises(fastrl.NonFiniteError, match="learning_rate"):
        agent.learn(out=tmp_path)
    np.testing.assert_array_equal(agent.policy.weights, before)
    np.testing.assert_array_equal(fastrl.load(tmp_path).policy.weights, before)


def test_one_algorithm_can_start_from_anothers_policy(tmp_path):
    policy = iterate(small_es("Pendulum-v1"), 2).policy
    policy.save(tmp_path / "policy.h5")
    agent = fastrl.PPO("Pendulum-v1", initial_policy=tmp_path / "policy.h5")
    observations = np.random.default_rng(0).normal(size=(20, 3))
    np.testing.assert_allclose(agent.policy.act(observations), policy.act(observations), atol=1e-4)
    with pytest.raises(ValueError, match="observation space"):
        small_es("CartPole-v1", initial_policy=policy)


def test_memory_stays_flat(small_agent):
    def work(iterations):
        iterate(agent, iterations)
        for _ in range(10 * iterations):
            agent.policy.act([0, 0, 0, 0])
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # It holds up to 4,096 names.
        return tracemalloc.get_traced_memory()[0]

    agent = small_agent("CartPole-v1")
    work(1)
    tracemalloc.start()
    try:
        before = work(50)
        assert work(100) - before < 100 * 500  # The history takes about 130 bytes an iteration; a batch, 4,000.
    finally:
        tracemalloc.stop()

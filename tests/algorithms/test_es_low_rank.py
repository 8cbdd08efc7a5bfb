"""ES with noise_rank."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base import seeds
from tests.rollouts.test_low_rank import multiplied_out
from tests.training.support import assert_same_run, iterate, small_es

OBSERVATION = np.array([1.0, -2.0, 0.5])
PRICES = np.array([2.0, -1.0])
# A linear policy's return has this gradient everywhere: that of its matrix, then that of its bias.
GRADIENT = np.append(np.outer(OBSERVATION, PRICES), PRICES)
PLAIN = {"hidden": (), "normalize_observations": False, "optimizer": "sgd", "momentum": 0, "weight_decay": 0}


def _reset(state, obs, rng):
    for i in range(len(obs)):
        obs[i] = OBSERVATION[i]


def _step(state, action, obs, rng):
    return PRICES[0] * action[0] + PRICES[1] * action[1], True


def first_step(**settings):
    sizes = {"observation_space": spaces.Box(-2, 2, (3,)), "action_space": spaces.Box(-np.inf, np.inf, (2,))}
    market = fastrl.CompiledEnv(_reset, _step, initial_state=[0], max_episode_steps=1, **sizes)
    agent = small_es(market, return_transform="standardized", learning_rate=1, **PLAIN, **settings)
    before = agent.policy.weights
    return iterate(agent, 1).policy.weights - before


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_step_follows_its_formula(engine):
    table = fastrl.NoiseTable(100_000)
    offsets = table.sample_offsets(seeds.generator(0, "generation", 0), 8, 12)
    noise = np.array([multiplied_out(table.get(offset, 12), (3, 2), 2) for offset in offsets])
    gains = 0.1 * noise @ GRADIENT
    expected = gains / np.sqrt(np.mean(gains**2)) @ noise / len(gains)
    np.testing.assert_allclose(first_step(noise_rank=2, population=16, engine=engine), expected, atol=1e-5)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_large_population_steps_along_the_true_gradient(rank):
    step = first_step(noise_rank=rank, population=40_000)
    np.testing.assert_allclose(step, GRADIENT / np.linalg.norm(GRADIENT), atol=0.04)


def test_threads_and_a_resume_change_nothing(tmp_path):
    settings = {"env": "Pendulum-v1", "noise_rank": 2, "population": 22, "hidden": (40, 9)}
    iterate(small_es(threads=1, **settings), 2).save(tmp_path / "es.h5")
    resumed = iterate(fastrl.load(tmp_path / "es.h5", threads=3), 2)
    assert resumed.settings.noise_rank == 2
    assert_same_run(resumed, iterate(small_es(threads=3, **settings), 4))


def test_workers_change_nothing():
    settings = {"noise_rank": 1, "engine": "gymnasium", "num_envs": 4}
    with small_es(workers=2, **settings) as agent:
        assert_same_run(iterate(agent, 2), iterate(small_es(**settings), 2))


def test_it_balances_a_pole():
    agent = fastrl.ES("CartPole-v1", noise_rank=1, seed=0, noise_table_size=100_000).learn(500_000)
    assert fastrl.evaluate(agent.policy, "CartPole-v1", episodes=10).mean > 450


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "noise_rank"), (10**5, "numbers of noise_rank"), (2**61, "noise_rank")]
)
def test_bad_ranks(rank, message):
    with pytest.raises(ValueError, match=message):
        small_es(noise_rank=rank)

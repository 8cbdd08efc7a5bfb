import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base import seeds
from tests.toy_envs import Counter, Match, aim
from tests.training.support import assert_same_run, iterate, small_es


class Bandit(gymnasium.Env):
    """One step. The observation is 1, so a linear policy's action is the sum of its two weights."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay(float(action[0])), True, False, {}


def bandit_es(pay, **settings):
    return small_es(Bandit(pay), num_envs=1, hidden=(), normalize_observations=False, **settings)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_steps_follow_the_formula(optimizer):
    sigma, rate, decay = 0.3, 0.1, 0.05
    settings = {"sigma": sigma, "learning_rate": rate, "weight_decay": decay, "seed": 4, "noise_table_seed": 9}
    agent = bandit_es(lambda action: -((action - 0.3) ** 2), optimizer=optimizer, **settings)
    table, theta, m, v = fastrl.NoiseTable(100_000, seed=9), agent.policy.weights.astype(float), 0, 0
    for t in range(1, 6):
        offsets = table.sample_offsets(seeds.generator(4, "generation", t - 1), 4, 2)
        noise = np.array([table.get(offset, 2) for offset in offsets])
        returns = -(((theta + sigma * np.stack([noise, -noise])).sum(axis=2) - 0.3) ** 2)
        ranks = returns.ravel().argsort().argsort().reshape(2, 4) / 7 - 0.5
        slope = decay * theta - (ranks[0] - ranks[1]) @ noise / 8
        m, v = 0.9 * m + 0.1 * slope, 0.999 * v + 0.001 * slope**2
        theta = theta - rate * (m if optimizer == "sgd" else np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (v**0.5 + 1e-8))
        np.testing.assert_allclose(iterate(agent, 1).policy.weights, theta, atol=1e-6)
        assert agent.history[-1]["return_std"] == pytest.approx(returns.std(), rel=1e-4)
    assert (agent.steps, agent.updates) == (40, 5)


def test_an_increasing_transform_of_the_returns_changes_nothing():
    plain, transformed = (iterate(bandit_es(pay), 3).policy.weights for pay in (float, lambda a: 9 * np.exp(a) - 100))
    np.testing.assert_array_equal(plain, transformed)
    assert plain.sum() > 0.05


def test_equal_returns_leave_only_the_weight_decay():
    agent = bandit_es(lambda action: 1.0, optimizer="sgd", learning_rate=1.0, weight_decay=0.5)
    before = agent.policy.weights
    np.testing.assert_allclose(iterate(agent, 1).policy.weights, 0.95 * before, rtol=1e-6)
    assert agent.history[-1]["gradient_norm"] == 0


def test_the_best_return_is_raw():
    pay = iter([1, 2, 3, 9, 4, 5])
    agent = iterate(bandit_es(lambda action: next(pay), population=2), 3)
    assert [row["max_episode_return"] for row in agent.history] == [2, 9, 9]


def test_a_pair_meets_the_same_episode():
    agent = iterate(small_es("Pendulum-v1", sigma=1e-30), 1)
    assert agent.history[-1]["return_std"] > 10
    assert agent.history[-1]["gradient_norm"] == 0


def test_observation_statistics():
    policy = iterate(small_es(lambda: Counter(length=3)), 2).policy
    np.testing.assert_allclose([policy.observation_mean[0], policy.observation_std[0] ** 2], [1, 2 / 3], rtol=1e-3)
    floored = iterate(small_es(lambda: Counter(length=1), min_observation_std=0.25), 1).policy
    assert floored.observation_std.tolist() == [0.25]
    for settings in ({"normalize_observations": False}, {"observation_stats_rate": 0}):
        policy = iterate(small_es(Counter, **settings), 1).policy
        assert (policy.observation_mean[0], policy.observation_std[0]) == (0, 1)


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_episodes_can_be_cut(engine):
    assert iterate(small_es("Pendulum-v1", engine=engine, max_episode_steps=7), 1).steps == 8 * 7


def test_threads_change_nothing():
    one, two = (iterate(small_es("Pendulum-v1", population=64, threads=threads), 4) for threads in (1, 2))
    two.run.change_settings(threads=1)
    assert_same_run(one, two)


def test_the_table_has_its_own_seed():
    weights = [iterate(small_es(**s), 1).policy.weights.tobytes() for s in ({}, {"seed": 1}, {"noise_table_seed": 1})]
    assert len(set(weights)) == 3
    assert fastrl.ES.settings_class().noise_table_size == 25_000_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population": 7}, "even"),
        ({"population": 0}, "at least 2"),
        ({"population": 10**14}, "memory"),
        ({"noise_table_size": 10}, "must exceed"),
        ({"noise_table_size": 10**14}, "memory"),
        ({"sigma": 0}, "sigma"),
        ({"sigma": "linear:0.1,0"}, "sigma"),
        ({"optimizer": "adamw"}, "did you mean 'adam'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        small_es(**settings)


@pytest.mark.parametrize("head", ["scaled", "continuous", "uniform:9", "custom:-1,-0.5,0,0.5,1"])
def test_every_head_learns_to_aim(head):
    agent = fastrl.ES(aim(), action_head=head, hidden=(16,), noise_table_size=100_000).learn(200_000)
    assert fastrl.evaluate(agent.policy, aim()).mean / 8 > -0.6


def test_learns_to_match_in_python():
    agent = fastrl.ES(Match, hidden=(), noise_table_size=100_000).learn(2000)
    assert agent.policy.act([-1, 0, 1]).tolist() == [-1, 0, 1]


def test_the_defaults_balance_a_pole():
    agent = fastrl.ES("CartPole-v1", preset=False, noise_table_size=1_000_000).learn(2_000_000)
    assert fastrl.evaluate(agent.policy, "CartPole-v1").mean > 450  # Chance: 22.

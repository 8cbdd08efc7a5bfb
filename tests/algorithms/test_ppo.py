import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl.arrays import RewardScaler
from fastrl.graphs import reference as tensorflow_scans
from fastrl.graphs import runner
from tests.references import kernels as reference
from tests.toy_envs import Counter, Match, Sampler, aim
from tests.training.support import iterate, small_ppo


def values(agent, observations):
    """For an agent with SMALL's network and no observation statistics."""
    flat = agent.state_dict()["learner"]["value_weights"].astype(float)
    return reference.forward(flat, (observations.shape[1], 8, 1), "tanh", observations)[:, 0]


class Recorder(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **arguments):
        self.shown, info = self.env.reset(**arguments)
        return self.shown, info

    def step(self, action):
        result = self.env.step(action)
        self.rows.append((self.shown, action, *result[:4]))
        self.shown = result[0]
        return result


@pytest.mark.parametrize("actions", [spaces.Box(-np.inf, np.inf, (2,)), spaces.MultiDiscrete([2, 3])])
def test_two_epochs_follow_the_finite_differences_of_the_papers_loss(actions):
    """Adam's first moment gives away each gradient. In the second epoch, ratios are clipped."""
    settings = {"num_envs": 1, "rollout_steps": 20, "gamma": 0.9, "gae_lambda": 0.8, "learning_rate": 0.05}
    settings |= {"clip_range": 0.05, "entropy_coef": 0.1, "value_coef": 0.7, "max_grad_norm": None}
    settings |= {"normalize_observations": False, "normalize_rewards": False}
    env = Recorder(Sampler(spaces.Box(-1, 1, (2,)), actions))
    agent, once = (small_ppo(e, epochs=n, **settings) for e, n in ((env, 2), (Sampler(*spaces_of(env)), 1)))
    size, start, first_values = len(agent.policy.weights), all_weights(agent), small_ppo(env, **settings)
    iterate(agent, 1), iterate(once, 1)
    x, taken, successors, rewards, _, truncated = (np.array(column, float) for column in zip(*env.rows, strict=True))
    advantages = rewards + 0.9 * values(first_values, successors) - values(first_values, x)
    for t in reversed(range(19)):
        advantages[t] += 0.9 * 0.8 * (1 - truncated[t]) * advantages[t + 1]
    returns, advantages = advantages + values(first_values, x), (advantages - advantages.mean()) / advantages.std()

    def log_prob_and_entropy(flat):
        if isinstance(actions, spaces.Box):
            log_std, mean = flat[size - 2 : size], reference.forward(flat, (2, 8, 2), "tanh", x)
            return reference.gaussian_log_prob(mean, log_std, taken), log_std.sum()
        scores = reference.forward(flat, (2, 8, 5), "tanh", x)
        logs = np.hstack([reference.log_softmax(scores[:, :2]), reference.log_softmax(scores[:, 2:])])
        return reference.choice_log_prob(scores, [2, 3], taken), -(np.exp(logs) * logs).sum(axis=1).mean()

    def loss(flat):
        log_prob, entropy = log_prob_and_entropy(flat)
        ratio = np.exp(log_prob - log_prob_and_entropy(start)[0])
        surrogate = np.minimum(ratio * advantages, ratio.clip(0.95, 1.05) * advantages).mean()
        errors = reference.forward(flat[size:], (2, 8, 1), "tanh", x)[:, 0] - returns
        return -surrogate + 0.7 * np.mean(errors**2) - 0.1 * entropy

    def gradient(flat):
        return np.array([(loss(flat + h) - loss(flat - h)) / 2e-6 for h in 1e-6 * np.eye(len(flat))])

    first, second = (each.state_dict()["learner"]["adam"][0] for each in (once, agent))
    np.testing.assert_allclose(10 * first, gradient(start), atol=1e-4)
    np.testing.assert_allclose(10 * (second - 0.9 * first), gradient(all_weights(once)), atol=1e-4)
    assert 0 < agent.history[-1]["clip_fraction"] < 0.5


def spaces_of(env):
    return env.observation_space, env.action_space


def all_weights(agent):
    return np.concatenate([agent.policy.weights, agent.state_dict()["learner"]["value_weights"]], dtype=float)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(("ending", "expected"), [("terminated", 1), ("both", 1), ("truncated", 2)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(mode, ending, expected):
    def make():
        constant = gymnasium.wrappers.TransformObservation
        return constant(Counter(1, ending), np.ones_like, None)

    env = make if mode is None else SyncVectorEnv([make] * 2, autoreset_mode=mode)
    agent = small_ppo(env, gamma=0.5, learning_rate=0.02, normalize_observations=False, normalize_rewards=False)
    assert values(iterate(agent, 30), np.ones((1, 1)))[0] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_placeholder_rows_count_nowhere(mode):
    envs = SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    agent = iterate(small_ppo(envs, gamma=0.5), 3)  # 96 calls: a multiple of an episode's 2 or 3.
    assert agent.steps == sum(envs.get_attr("steps_taken"))
    assert (agent.history[-1]["episode_return"], agent.history[-1]["episodes"]) == (2, agent.steps / 2)
    np.testing.assert_allclose([agent.policy.observation_mean[0], agent.policy.observation_std[0]], 0.5, rtol=1e-3)
    scaler = RewardScaler(1, gamma=0.5)  # Its running return is 1, 1.5, 1, 1.5, ...
    ends = np.arange(agent.steps)[:, None] % 2 == 1
    scaler(np.ones(ends.shape), ends, np.zeros_like(ends))
    seen, expected = agent.state_dict()["parts"]["reward_scaler"]["stats"], scaler.state_dict()["stats"]
    assert seen["mean"] == pytest.approx(1.25, abs=1e-3)
    assert all(seen[name] == pytest.approx(expected[name]) for name in expected)


def test_other_seeds_rates_and_numbers_of_valid_rows_compile_nothing_new(monkeypatch):
    from fastrl.graphs.library import tf

    iterate(small_ppo(Counter), 1)
    monkeypatch.setattr(type(tf.function(print)), "get_concrete_function", None)
    agent = iterate(small_ppo(SyncVectorEnv([lambda: Counter(4)] * 2), seed=1, learning_rate="linear:0.1,0.01"), 4)
    assert len(set(np.diff([row["steps"] for row in agent.history]))) > 1
    with pytest.raises(TypeError, match="not callable"):
        iterate(small_ppo(Counter, hidden=(3, 1, 4)), 1)


def test_xlas_scheduler_changes_no_result_and_leaves_no_flags_behind(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    serial = iterate(small_ppo(), 2).policy.weights
    monkeypatch.setattr(tensorflow_scans, "_SERIAL_WORK", 0)
    monkeypatch.setattr(runner, "_tensorflow_scan", functools.cache(tensorflow_scans.TensorFlowScan))
    assert np.array_equal(iterate(small_ppo(), 2).policy.weights, serial)
    assert "XLA_FLAGS" not in os.environ


def test_the_update_sees_observations_as_the_rollout_did():
    history = iterate(small_ppo("Pendulum-v1", learning_rate=1e-20), 3).history
    assert max(abs(row["approx_kl"]) + row["clip_fraction"] for row in history) < 1e-6


def test_counters_and_metrics():
    agent = small_ppo().learn(65)
    assert (agent.steps, agent.updates, len(agent.history)) == (128, 8, 2)
    own = {"policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm", "explained_variance"}
    assert own <= agent.history[-1].keys()
    assert agent.history[0]["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_learns_to_match_with_offsets():
    agent = iterate(small_ppo(Match, learning_rate=0.02), 15)
    assert agent.policy.act([-1, 0, 1]).tolist() == [-1, 0, 1]


def test_learns_to_aim():
    agent = iterate(small_ppo(aim(), learning_rate="linear:0.02,0.002", total_steps=8000, gamma=0.0), 125)
    assert fastrl.evaluate(agent.policy, aim()).mean / 8 > -0.3


def test_the_defaults_balance_a_pole():
    agent = fastrl.PPO("CartPole-v1", preset=False).learn(50_000)
    assert fastrl.evaluate(agent.policy, "CartPole-v1").mean > 300  # Chance: 22.


def test_workers_start_after_tensorflow_and_change_nothing():
    local = iterate(small_ppo(engine="gymnasium"), 2)
    with small_ppo(engine="gymnasium", workers=2) as spread:
        np.testing.assert_array_equal(iterate(spread, 2).policy.weights, local.policy.weights)

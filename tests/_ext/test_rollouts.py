"""The fused rollouts against NumPy, and the batch that every engine must give."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given

import fastrl
from fastrl._base.buffers import frozen
from fastrl._ext.rollout import Population
from fastrl._ext.streams import Random
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from tests._ext.test_forward import activations, generators, hidden_sizes, randomised
from tests.references import kernels as reference
from tests.toy_envs import Counter, Sampler


def collect(env, num_envs, steps, rng, threads=1, env_kwargs=None, **architecture):
    engine = open_engine(EnvSource(env, env_kwargs), num_envs, 0, threads)
    policy = randomised(fastrl.Policy(*engine.spaces, **architecture), rng)
    return policy, engine.collect(actor_of(policy), steps)[0]


def test_streams_are_splitmix64():
    rng = Random(np.array([1234567], np.uint64))
    draws = [rng.uniform() for _ in range(100)]
    assert draws[0] == (6457827717110365317 >> 11) * 2.0**-53  # The generator's published first output.
    assert draws == reference.splitmix_units(1234567, 100).tolist()


@given(hidden=hidden_sizes, activation=activations, rng=generators)
def test_population_of_perturbed_policies(hidden, activation, rng):
    engine = open_engine(EnvSource("Pendulum-v1"), 1, 0, 1, max_episode_steps=6)
    actor = actor_of(randomised(fastrl.Policy(*engine.spaces, hidden=hidden, activation=activation), rng))
    size = len(actor.weights)
    noise = frozen(rng.normal(size=size + 50), np.float32)
    offsets, sigmas = np.array([50, 50, 0, 7, 7]), np.array([0.05, -0.05, 0.02, 0, 0.03], np.float32)
    streams, observed = rng.bit_generator.random_raw((5, 2)), np.array([1, 1, 0, 1, 1], bool)
    outcomes, _ = engine.play(actor, Population(actor.weights, noise, offsets, sigmas, streams, observed), False)

    members = actor.weights + sigmas[:, None] * noise[offsets[:, None] + np.arange(size)]
    returns, seen = reference.play_pendulum(members, (3, *hidden, 1), activation, streams[:, 0], 6)
    np.testing.assert_allclose(outcomes.returns, returns, rtol=1e-4, atol=1e-4)
    assert outcomes.lengths.tolist() == [6] * 5
    np.testing.assert_allclose(outcomes.means, seen.mean(axis=1)[observed], atol=1e-4)
    np.testing.assert_allclose(outcomes.squared_deviations, 6 * seen.var(axis=1)[observed], atol=1e-3)


@given(hidden=hidden_sizes, activation=activations, rng=generators)
def test_shared_gaussian_policy(hidden, activation, rng):
    architecture = {"hidden": hidden, "activation": activation, "initial_log_std": 0, "action_head": "scaled"}
    policy, batch = collect("Pendulum-v1", 3, 12, rng, env_kwargs={"max_episode_steps": 5}, **architecture)
    x, samples = batch.observations.reshape(-1, 3).astype(float), batch.samples.reshape(-1, 1)
    mean = reference.forward(policy.weights, (3, *hidden, 1), activation, x)
    # Of the sample before it is scaled and clipped.
    log_probs = reference.gaussian_log_prob(mean, policy.named_weights["log_std"], samples)
    np.testing.assert_allclose(batch.log_probs.ravel(), log_probs, atol=2e-3)
    angle, speed, rewards = reference.pendulum_step(np.arctan2(x[:, 1], x[:, 0]), x[:, 2], 2 * samples[:, 0])
    np.testing.assert_allclose(batch.rewards.ravel(), rewards, atol=1e-5)
    successors = reference.pendulum_observe(angle, speed)
    np.testing.assert_allclose(batch.next_observations.reshape(-1, 3), successors, atol=1e-5)

    ages = np.arange(12) % 5
    assert (ages == batch.episode_steps.T).all()
    assert ((ages == 4) == batch.truncated.T).all()
    assert batch.valid.all()
    assert not batch.terminated.any()
    np.testing.assert_allclose(batch.episode_returns[9], batch.rewards[5:10].sum(axis=0))
    goes_on = (batch.observations[1:] == batch.next_observations[:-1]).all(axis=2)
    np.testing.assert_array_equal(goes_on, ~batch.truncated[:-1])


@given(hidden=hidden_sizes, activation=activations, rng=generators)
def test_shared_binned_policy(hidden, activation, rng):
    policy, batch = collect("Pendulum-v1", 2, 8, rng, hidden=hidden, activation=activation, action_head="uniform:9")
    x, samples = batch.observations.reshape(-1, 3).astype(float), batch.samples.reshape(-1, 1)
    outputs = reference.forward(policy.weights, (3, *hidden, 9), activation, x)
    np.testing.assert_allclose(batch.log_probs.ravel(), reference.choice_log_prob(outputs, [9], samples), atol=1e-4)
    rewards = reference.pendulum_step(np.arctan2(x[:, 1], x[:, 0]), x[:, 2], samples[:, 0] / 2 - 2)[2]
    np.testing.assert_allclose(batch.rewards.ravel(), rewards, atol=1e-5)


def test_samples_are_columns_whatever_the_offsets():
    actions = spaces.MultiDiscrete([2, 3], start=[-4, 10])
    policy, batch = collect(lambda: Sampler(spaces.Box(0, 1, (2,)), actions), 2, 20, np.random.default_rng(0))
    np.testing.assert_array_equal(batch.rewards, batch.samples.sum(axis=2) + 6)
    outputs = reference.forward(policy.weights, (2, 64, 64, 5), "tanh", batch.observations.reshape(-1, 2))
    expected = reference.choice_log_prob(outputs, [2, 3], batch.samples.reshape(-1, 2))
    np.testing.assert_allclose(batch.log_probs.ravel(), expected, atol=1e-5)


def test_a_batch_depends_on_neither_threads_nor_its_neighbours():
    def batch(num_envs, threads):
        return collect("CartPole-v1", num_envs, 400, np.random.default_rng(0), threads)[1]

    alone = batch(7, 1)
    assert alone.terminated.any()
    np.testing.assert_equal(batch(7, 3), alone)
    np.testing.assert_array_equal(batch(2, 1).observations, alone.observations[:, :2])


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_reset_mode_stores_true_transitions(mode, ending):
    def make():
        return Counter(ending=ending, reward=np.array([1.0]))

    env = make if mode is None else SyncVectorEnv([make] * 2, autoreset_mode=mode)
    _, batch = collect(env, 2, 6 if mode == AutoresetMode.NEXT_STEP else 4, np.random.default_rng(0))
    assert batch.rewards.shape == batch.valid.shape
    for i, valid in enumerate(batch.valid.T):
        pairs = np.concatenate([batch.observations[valid, i], batch.next_observations[valid, i]], axis=1)
        assert pairs.tolist() == [[0, 1], [1, 2], [0, 1], [1, 2]]
        assert batch.terminated[valid, i].tolist() == [False, ending != "truncated"] * 2
        assert batch.truncated[valid, i].tolist() == [False, ending != "terminated"] * 2
        assert batch.episode_steps[valid, i].tolist() == [0, 1, 0, 1]
        assert batch.episode_returns[valid, i].tolist() == [1, 2, 1, 2]


def test_vector_envs_that_share_metadata_keep_their_own_modes():
    same_step = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    next_step = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.NEXT_STEP)
    same_step.metadata = next_step.metadata  # As through Gymnasium 1.3.
    assert collect(gymnasium.vector.VectorWrapper(same_step), 1, 6, np.random.default_rng(0))[1].valid.sum() == 6
    assert collect(next_step, 1, 6, np.random.default_rng(0))[1].valid.sum() == 4


def test_a_reward_of_two_numbers_is_refused():
    with pytest.raises(ValueError, match=r"reward must be one number.*\(2,\)"):
        collect(lambda: Counter(reward=np.ones(2)), 2, 1, np.random.default_rng(0))


def test_bytes_are_stored_as_bytes_and_widened_before_arithmetic():
    pixels = spaces.Box(0, 255, (2, 2), np.uint8)
    policy, batch = collect(lambda: Sampler(pixels, spaces.Box(-1e9, 1e9, (1,))), 2, 3, np.random.default_rng(0))
    assert batch.observations.dtype == np.uint8
    policy = policy.with_observation_stats(np.full(4, 128), np.full(4, 64))
    x = batch.observations.reshape(-1, 4)
    expected = reference.forward(policy.weights, (4, 64, 64, 1), "tanh", (x - 128.0) / 64)
    np.testing.assert_allclose(policy.act(x.reshape(-1, 2, 2)), expected, atol=1e-5)

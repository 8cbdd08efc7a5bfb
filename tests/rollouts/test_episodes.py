"""Whole episodes as padded batches, and the baselines on them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl._base import seeds
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.populations import unperturbed
from tests.toy_envs import Counter


def record(env, horizon, episodes=7, num_envs=3, info_keys=(), **source):
    engine = open_engine(EnvSource(env, **source), num_envs, 0, 1, info_keys)
    policy = fastrl.Policy(*engine.spaces, hidden=(4,))
    population = unperturbed(actor_of(policy), seeds.streams(np.random.default_rng(0), episodes, 2))
    batch, info = engine.record(actor_of(policy), population, horizon)
    return policy, batch, info, engine.play(actor_of(policy), population, True)[0]


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_each_column_is_one_episode_padded_or_cut(engine):
    policy, batch, _, played = record("CartPole-v1", 20, engine=engine)
    lengths, steps = np.minimum(played.lengths, 20), np.arange(20)[:, None]
    assert played.lengths.min() < 20 < played.lengths.max()
    np.testing.assert_array_equal(batch.valid, steps < lengths)
    np.testing.assert_array_equal(batch.terminated, steps == played.lengths - 1)
    np.testing.assert_array_equal(batch.terminated | batch.truncated, steps == lengths - 1)
    np.testing.assert_array_equal(batch.episode_steps, steps * batch.valid)
    np.testing.assert_array_equal(batch.episode_returns, (steps + 1) * batch.valid)
    np.testing.assert_array_equal(
        batch.observations[1:][batch.valid[1:]], batch.next_observations[:-1][batch.valid[1:]]
    )
    expected = policy.query(batch.observations, "log_prob", action=batch.samples[..., 0])["log_prob"]
    np.testing.assert_allclose(batch.log_probs, expected * batch.valid, atol=1e-6)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_environments_give_whole_episodes_in_every_mode(mode):
    envs = SyncVectorEnv([lambda n=n: Counter(n) for n in (3, 1)], autoreset_mode=mode)
    _, batch, info, _ = record(envs, 4, episodes=3, num_envs=2, info_keys=["success"])
    assert batch.next_observations[..., 0].T.tolist() == [[1, 2, 3, 0], [1, 0, 0, 0], [1, 2, 3, 0]]
    assert batch.rewards.sum(axis=0).tolist() == [3, 1, 3]
    assert info.tolist() == [[1]] * 3


def test_the_horizon_is_the_tighter_limit():
    def horizon(env, **arguments):
        return fastrl.REPS(env, preset=False, **arguments).horizon

    assert horizon("CartPole-v1") == horizon("CartPole-v1", engine="gymnasium", max_episode_steps=900) == 500
    assert horizon("CartPole-v1", engine="gymnasium", env_kwargs={"max_episode_steps": 30}) == 30
    assert (horizon(Counter), horizon(Counter, max_episode_steps=7)) == (1000, 7)
    assert horizon(gymnasium.make("CartPole-v1"), max_episode_steps=40) == 40

import numpy as np

import fastrl
from fastrl.policies.policy import actor_of
from fastrl.updates.tables import Table
from tests.rollouts.test_episodes import record


def test_the_linear_baseline_fits_its_features_and_ignores_padding():
    def truth(observations, steps):
        return 3 * np.clip(observations[..., 0], -10, 10) ** 2 - observations[..., 1] + 5 * (steps / 100) ** 3 + 2

    policy, batch, *_ = record("CartPole-v1", 20, episodes=30)
    stretch = np.float32([300, 1, 1, 1])
    batch = batch._replace(
        observations=batch.observations * stretch, next_observations=batch.next_observations * stretch
    )
    assert np.abs(batch.observations).max() > 10
    returns = truth(batch.observations, batch.episode_steps)
    batch.observations[~batch.valid] = returns[~batch.valid] = np.nan
    baseline = fastrl.PPO("CartPole-v1", baseline="linear").baseline
    actor = actor_of(policy)
    baseline.fit(batch, Table(batch.observations, actor.scaling, batch.valid, {"returns": returns}))
    values, goes_on = baseline.values(actor, batch), batch.valid & ~batch.terminated
    np.testing.assert_allclose(values.now[batch.valid], returns[batch.valid], atol=1e-2)
    successors = truth(batch.next_observations, batch.episode_steps + 1)
    np.testing.assert_allclose(values.next[goes_on], successors[goes_on], atol=1e-2)

"""The Hessian-aided correction, on a decision process small enough to list every episode."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.policies.policy import actor_of
from fastrl.rollouts.records import new_batch
from fastrl.updates import tables
from tests.references import networks as reference
from tests.toy_envs import Sampler

GAMMA, HORIZON = 0.8, 3
REWARDS = np.array([[1.0, -0.5], [0.3, 2.0]])  # by state and action; action 1 in state 1 ends the episode
MOVES = np.array([[[1, 0], [0.4, 0.6]], [[1, 0], [0, 1]]])


def all_episodes(state=0, age=0):
    """(the environment's share of the probability, [(state, action), ...])"""
    for action in range(2):
        if (state, action) == (1, 1) or age + 1 == HORIZON:
            yield 1.0, [(state, action)]
            continue
        for following in np.flatnonzero(MOVES[state, action]):
            for chance, rest in all_episodes(following, age + 1):
                yield MOVES[state, action, following] * chance, [(state, action), *rest]


EPISODES = list(all_episodes())
RETURNS = np.array([sum(GAMMA**t * REWARDS[step] for t, step in enumerate(steps)) for _, steps in EPISODES])


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(tables, "EPISODE_PIECE_ROWS", 2)  # So that episodes span pieces.
    env = Sampler(spaces.Discrete(2), spaces.Discrete(2))
    agent = fastrl.HAPG(env, hidden=(3,), gamma=GAMMA, normalize_rewards=False, normalize_observations=False)
    agent.baseline.weights = np.random.default_rng(0).normal(size=8)  # Any baseline must do.
    return agent


def chances(agent, flat):
    spec = actor_of(agent.policy).spec
    policy = np.exp(reference.log_softmaxes(reference.forward(spec, flat, np.eye(2))[0], [2])[0])
    return np.array([chance * np.prod([policy[step] for step in steps]) for chance, steps in EPISODES])


def true_gradient(agent, flat):
    return reference.gradient(lambda x: chances(agent, x) @ RETURNS, flat)


def table_of(agent, *episodes):
    batch = new_batch(actor_of(agent.policy), HORIZON, len(episodes), np.float32, padded=True)
    for column, (_, steps) in enumerate(episodes):
        for t, (state, action) in enumerate(steps):
            batch.observations[t, column, state], batch.samples[t, column] = 1, action
            batch.rewards[t, column], batch.episode_steps[t, column] = REWARDS[state, action], t
            batch.valid[t, column], batch.terminated[t, column] = True, t == len(steps) - 1
    batch.observations[~batch.valid] = np.nan
    return agent._advantages(batch)[0]


def test_the_first_gradient_is_unbiased(agent):
    flat = np.random.default_rng(1).normal(size=len(agent.policy.weights)).astype(np.float32)
    assert chances(agent, flat).sum() == pytest.approx(1)
    estimates = [agent.learner.gradient(table_of(agent, episode), flat)[0] for episode in EPISODES]
    np.testing.assert_allclose(chances(agent, flat) @ estimates, true_gradient(agent, flat), atol=1e-5)


def test_the_correction_is_unbiased(agent):
    rng, each_table = np.random.default_rng(2), [table_of(agent, episode) for episode in EPISODES]
    before, step = (rng.normal(0, scale, len(agent.policy.weights)).astype(np.float32) for scale in (1, 0.4))
    nodes, shares = np.polynomial.legendre.leggauss(8)
    mean = 0
    for blend, share in zip((nodes + 1) / 2, shares / 2, strict=True):
        changes = [agent.learner.gradient_change(table, before, step, np.float32([blend])) for table in each_table]
        mean += share * chances(agent, before + blend * step) @ changes
    expected = true_gradient(agent, before + step) - true_gradient(agent, before)
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(mean, expected, atol=1e-5)


def test_a_batch_gives_the_mean_of_its_episodes_each_at_its_own_blend(agent):
    rng, episodes = np.random.default_rng(3), list(itertools.islice(reversed(EPISODES), 3))
    assert len({len(steps) for _, steps in episodes}) > 1
    (before, step), blends = rng.normal(size=(2, len(agent.policy.weights))).astype("f"), rng.random(3, np.float32)
    alone = [
        agent.learner.gradient_change(table_of(agent, each), before, step, blends[[i]])
        for i, each in enumerate(episodes)
    ]
    together = agent.learner.gradient_change(table_of(agent, *episodes), before, step, blends)
    np.testing.assert_allclose(together, np.mean(alone, axis=0), atol=1e-5)

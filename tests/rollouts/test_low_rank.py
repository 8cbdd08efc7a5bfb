"""Low-rank noise, against NumPy on the matrices multiplied out."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._base.buffers import frozen
from fastrl._ext.rollout import Population
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.low_rank import LowRank
from tests._ext.test_forward import activations, generators, hidden_sizes, randomised, unbounded
from tests.references import kernels as reference

ranks = st.integers(1, 3)


def multiplied_out(noise, sizes, rank):
    parts = []
    for inputs, outputs in itertools.pairwise(sizes):
        a, b, bias, noise = np.split(noise, np.cumsum([rank * inputs, rank * outputs, outputs]))
        parts += [(a.reshape(rank, inputs).T @ b.reshape(rank, outputs)).ravel() / np.sqrt(rank), bias]
    return np.concatenate(parts)


def test_a_worked_example():
    low_rank = LowRank(actor_of(fastrl.Policy(unbounded(2), unbounded(2), hidden=())), 1)
    assert low_rank.slice_size == 6
    assert low_rank.perturbation(frozen([9, 1, 2, 3, 4, 5, 6], np.float32), 1).tolist() == [3, 4, 6, 8, 5, 6]


@given(hidden=hidden_sizes, rank=ranks, rng=generators)
def test_weighted_sum(hidden, rank, rng):
    low_rank = LowRank(actor_of(fastrl.Policy(unbounded(19), unbounded(2), hidden=hidden)), rank)
    noise = frozen(rng.normal(size=low_rank.slice_size + 9), np.float32)
    offsets = np.array([9, 0, 4, 4])
    weights = rng.normal(size=4)
    expected = weights @ [multiplied_out(noise[offset:], (19, *hidden, 2), rank) for offset in offsets]
    np.testing.assert_allclose(low_rank.weighted_sum(noise, offsets, weights), expected, rtol=1e-5, atol=1e-5)


@given(hidden=hidden_sizes, activation=activations, rank=ranks, rng=generators)
def test_members_play_as_their_matrices_would(hidden, activation, rank, rng):
    engine = open_engine(EnvSource("Pendulum-v1"), 1, 0, 1, max_episode_steps=6)
    actor = actor_of(randomised(fastrl.Policy(*engine.spaces, hidden=hidden, activation=activation), rng))
    sizes = (3, *hidden, 1)
    noise = frozen(rng.normal(size=LowRank(actor, rank).slice_size + 50), np.float32)
    offsets = np.array([50, 50, 0, 7, 7, 9, 3])
    sigmas = np.float32([0.05, -0.05, 0.02, 0, 0.03, 0.04, -0.01])
    streams = rng.bit_generator.random_raw((7, 2))
    population = Population(actor.weights, noise, offsets, sigmas, streams, np.zeros(7, bool), rank=rank)
    members = actor.weights + sigmas[:, None] * [multiplied_out(noise[offset:], sizes, rank) for offset in offsets]
    expected, _ = reference.play_pendulum(members, sizes, activation, streams[:, 0], 6)
    np.testing.assert_allclose(engine.play(actor, population, False)[0].returns, expected, rtol=1e-4, atol=1e-4)


def test_gymnasium_plays_the_matrices_multiplied_out():
    rng = np.random.default_rng(0)
    engine = open_engine(EnvSource("Pendulum-v1", None, "gymnasium"), 2, 0, 1, max_episode_steps=6)
    actor = actor_of(randomised(fastrl.Policy(*engine.spaces, hidden=(20,)), rng))
    noise = frozen(rng.normal(size=200), np.float32)
    streams = rng.bit_generator.random_raw((1, 2)).repeat(3, axis=0)
    sigmas = np.float32([0.1, -0.1, 0.2])
    factored = Population(actor.weights, noise, np.full(3, 5), sigmas, streams, np.zeros(3, bool), rank=2)
    whole = frozen(multiplied_out(noise[5:], (3, 20, 1), 2), np.float32)
    expected = engine.play(actor, factored._replace(noise=whole, offsets=np.zeros(3, int), rank=0), False)[0].returns
    assert len(set(expected)) == 3
    np.testing.assert_allclose(engine.play(actor, factored, False)[0].returns, expected, rtol=1e-5)


@pytest.mark.parametrize("arguments", [{"layer_norm": True}, {"recurrent": "gru"}, {"initial_log_std": 0}])
def test_other_networks_are_refused(arguments):
    with pytest.raises(ValueError, match="low-rank noise needs"):
        LowRank(actor_of(fastrl.Policy(unbounded(2), unbounded(1), **arguments)), 1)

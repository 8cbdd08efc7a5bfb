"""The features, the dual and the policy fit of REPS."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._ext import features
from fastrl.algorithms.reps import Dual, WeightedLikelihood, divergence_from_uniform, temperature_for, weights_at
from tests.references import networks as reference
from tests.rollouts.test_episodes import record
from tests.toy_envs import Counter
from tests.updates import support


def numpy_features(basis, observations, steps):
    o, u = observations.astype(float).clip(basis.low, basis.high), steps * basis.time_scale
    return np.column_stack([o, o**2, u, u**2, u**3, u**0, np.sin(o @ basis.waves[:, :-1].T + basis.waves[:, -1])])


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4), size=st.integers(1, 3), waves=st.integers(0, 3))
def test_feature_differences(lengths, size, waves):
    rng = np.random.default_rng(0)
    basis = features.Basis(
        np.full(size, -1.0), np.r_[np.inf, np.ones(size - 1)], 0.2, rng.normal(size=(waves, size + 1))
    )
    paths = [rng.normal(0, 2, (length + 1, size)).astype(np.float32) for length in lengths]
    now, later = np.concatenate([path[:-1] for path in paths]), np.concatenate([path[1:] for path in paths])
    steps, discounts = np.concatenate([np.arange(n) for n in lengths]), rng.random(sum(lengths))
    expected = discounts[:, None] * numpy_features(basis, later, steps + 1) - numpy_features(basis, now, steps)
    found = np.full_like(expected, np.nan)
    features.feature_differences(basis, now, later, steps, discounts, np.zeros(found.shape[1]), found)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("ending", "gamma", "last", "absorbed"),
    [
        ("truncated", 1, [-1, -1, -1 / 4, -1 / 16, -1 / 64, -1], 0),
        ("terminated", 1, [-1, -1, -1 / 4, -1 / 16, -1 / 64, -1], 2),
        ("truncated", 0.5, [0, 1, 0, 0, 0, -0.5], 0),
        ("terminated", 0.5, [-1, -1, 0, 0, 0, -1], 0.75),
    ],
)
def test_features_after_the_last_step(ending, gamma, last, absorbed):
    agent = fastrl.REPS(Counter(2, ending), gamma=gamma, fourier_features=0, max_episode_steps=4)
    dual = agent.weighing.dual(record(Counter(2, ending), 4, episodes=1, num_envs=1)[1])
    assert (dual.differences[-1].tolist(), dual.absorbed) == (last, absorbed)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_weights_for_large_errors(offset):
    errors = np.array([0.0, 1000.0]) + offset
    assert weights_at(errors, temperature_for(errors, 0.1)) / 2 == pytest.approx([0.28, 0.72], abs=0.005)


@pytest.mark.parametrize(("errors", "expected"), [([7.0, 7.0, 7.0], [1, 1, 1]), ([0.0, 1.0], [0, 2])])
def test_weights_where_the_bound_cannot_be_reached(errors, expected):
    temperature = temperature_for(np.array(errors), 5.0)
    assert 0 < temperature < np.inf
    assert weights_at(np.array(errors), temperature).tolist() == expected


@given(scale=st.sampled_from([1e-6, 1, 1e9]), max_kl=st.floats(1e-4, 2), seed=st.integers(0, 99))
def test_weights_meet_the_bound(scale, max_kl, seed):
    errors = np.random.default_rng(seed).normal(0, scale, 50)
    assert divergence_from_uniform(weights_at(errors, temperature_for(errors, max_kl))) == pytest.approx(max_kl)


def random_dual(absorbed=0.0, l2=0.0):
    rng = np.random.default_rng(0)
    differences = rng.normal(0.3, 1, (200, 4)) * [1, 1e3, 1e-3, 0]
    return Dual(rng.normal(size=200) + differences[:, 0], differences, absorbed, 0.5, l2)


@pytest.mark.parametrize(("absorbed", "l2"), [(0, 0), (30, 0.1)])
def test_the_dual_and_its_gradient(absorbed, l2):
    dual, point = random_dual(absorbed, l2), np.array([0.7, 0.2, 1e-3, -50, 3])

    def expected(point):
        t, flows = point[0], np.pad(dual.differences @ point[1:], (0, absorbed))
        errors = np.pad(dual.rewards, (0, absorbed)) + flows
        return 0.5 * t + t * np.log(np.exp(errors / t).mean()) - flows.mean() + l2 * (t**2 + t**-2)

    assert dual(point)[0] == pytest.approx(expected(point))
    np.testing.assert_allclose(dual(point)[1], reference.gradient(expected, point, 1e-7), rtol=1e-5, atol=1e-7)


def test_at_the_optimum_the_weights_meet_the_bound_and_keep_the_flow():
    dual = random_dual()
    solution = dual.solve(np.array([15, 0.5, 0.5, 0.5, 0.5]), 50)
    weights = weights_at(dual.errors(solution[1:]), solution[0])
    assert divergence_from_uniform(weights) == pytest.approx(0.5, abs=1e-3)
    assert (np.abs((weights - 1) @ dual.differences / 200) <= 1e-3 * dual.differences.std(axis=0)).all()
    assert np.isfinite(dual(np.array([1e-12, 1, 1, 1, 1]))[1]).all()


@pytest.mark.parametrize("name", ["masked", "lstm"])
def test_the_weighted_fit_and_its_gradient(name, eager):
    rng, model = np.random.default_rng(0), support.MODELS[name]
    flat = support.random_weights(model.size, rng)
    table = support.random_table(model, flat, rng)
    table = table.with_columns(importance=rng.random(table.valid.shape))

    def expected(flat):
        log_prob = support.distribution(model, flat, table).log_prob(table.columns["actions"])
        squares = [np.mean(part**2) for part in model.spec.named(flat).values()]
        return 0.3 * np.mean(squares) - support.mean(table.columns["importance"] * log_prob, table)

    ruined = support.with_ruined_padding(table)
    gradient = support.gradient_of(WeightedLikelihood(model), ruined, flat, 0.3)
    assert gradient.loss == pytest.approx(expected(flat), rel=1e-5)
    np.testing.assert_allclose(gradient.vector, reference.gradient(expected, flat), atol=2e-5)

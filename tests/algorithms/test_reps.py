"""The features, the dual and the policy fit of REPS."""

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._ext import features
from fastrl.algorithms.reps import Dual, WeightedLikelihood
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


def solved(rewards, max_kl):
    """One state, so that the features say nothing."""
    return Dual(np.array(rewards, float), np.full((len(rewards), 1), -0.02), 0, max_kl, 0).solve(50)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_weights_for_large_errors(offset):
    assert solved(np.array([0, 1000]) + offset, 0.1).weights / 2 == pytest.approx([0.28, 0.72], abs=0.005)


@pytest.mark.parametrize(("rewards", "weights", "kl"), [([7, 7, 7], [1, 1, 1], 0), ([0, 1], [0, 2], np.log(2))])
def test_a_bound_that_cannot_be_reached_is_reported_as_slack(rewards, weights, kl):
    solution = solved(rewards, 5.0)
    assert 0 < solution.temperature < np.inf
    assert (solution.weights.tolist(), solution.kl) == (pytest.approx(weights), pytest.approx(kl))


def test_rewards_that_the_features_explain_leave_the_weights_alone():
    differences = np.random.default_rng(0).normal(size=(50, 3))
    solution = Dual(1 + differences @ [3, -2, 1], differences, 0, 0.1, 0).solve(50)
    np.testing.assert_allclose(solution.weights, 1, atol=1e-6)
    np.testing.assert_allclose(solution.coefficients, [-3, 2, -1], atol=1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
@pytest.mark.parametrize("temperature", [0.4, 3])
def test_the_closed_form_of_a_small_mdp(temperature, scale):
    """At the start, stop for 0.5 and be absorbed for a step, or go on to a state whose two actions pay 0 and 2.

    What enters a state must leave it. So, with Z the mean of exp(reward / t) at the second state, going on has the
    weight sqrt(Z), and stopping the weight sqrt(exp(0.5 / t)).
    """
    last = np.exp(np.array([0, 2]) / temperature)
    first = np.sqrt([np.exp(0.5 / temperature), last.mean()])
    stop, go = first / first.mean()
    # Four episodes: two stop, and two go on and take one action each.
    weights = np.array([stop, stop, go, go, *(go * last / last.mean())])
    everything = np.append(weights, [stop, stop])
    max_kl = np.mean(everything * np.log(everything))
    rewards = np.array([0.5, 0.5, 0, 0, 0, 2]) * scale
    differences = np.array([[-1, 0], [-1, 0], [-1, 1], [-1, 1], [0, -1], [0, -1]], float)
    solution = Dual(rewards, differences, 2, max_kl, 0).solve(50)
    np.testing.assert_allclose(solution.weights, weights, rtol=1e-3)
    assert (solution.temperature / scale, solution.kl) == pytest.approx((temperature, max_kl), rel=1e-3)


@pytest.mark.parametrize(("absorbed", "l2"), [(0, 0), (30, 0), (30, 0.1)])
def test_the_solution_is_the_duals_minimum(absorbed, l2):
    rng = np.random.default_rng(0)
    units = np.array([1, 1e3, 1e-3, 1])
    differences = rng.normal(0.3, 1, (200, 4)) * units * [1, 1, 1, 0]
    dual = Dual(rng.normal(size=200) + differences[:, 0], differences, absorbed, 0.5, l2)

    def expected(point):
        t = point[0]
        flows = np.pad(differences @ (point[1:] / units), (0, absorbed))
        errors = np.pad(dual.rewards, (0, absorbed)) + flows
        return 0.5 * t + t * np.log(np.exp(errors / t).mean()) - flows.mean() + l2 * (t**2 + t**-2)

    solution = dual.solve(50)
    point = np.append(solution.temperature, solution.coefficients * units)
    assert dual(solution.temperature, solution.coefficients) == pytest.approx(expected(point))
    np.testing.assert_allclose(reference.gradient(expected, point, 1e-6), 0, atol=2e-4)
    assert solution.flow_error < 1e-5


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


def test_the_dual_is_solved_on_one_blas_thread(monkeypatch):
    solve, counts = Dual.solve, set()

    def counting(dual, iterations):
        solution = solve(dual, iterations)
        counts.update(each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas")
        return solution

    monkeypatch.setattr(Dual, "solve", counting)
    with threadpoolctl.threadpool_limits(2):
        fastrl.REPS("CartPole-v1", min_steps=200, hidden=(4,)).learn(1)
    assert counts == {1}

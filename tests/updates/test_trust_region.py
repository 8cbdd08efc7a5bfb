"""Fisher products, conjugate gradients, the line search and the penalised form."""

import dataclasses
import types

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.trpo import PenalizedLearner, PenalizedLoss, PenaltyScalars, SurrogateLoss
from fastrl.updates.lbfgs import lbfgs
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import Coefficients, EntropyBonus
from fastrl.updates.trust_region import TrustRegion
from tests.references import networks as reference
from tests.updates import support
from tests.updates.support import MODELS, mean

pytestmark = pytest.mark.usefixtures("eager")
SCALARS = Coefficients(entropy_coef=0.0)


class Problem:
    def __init__(self, name="gaussian", seed=0):
        self.rng, self.model = np.random.default_rng(seed), MODELS[name]
        self.flat = support.random_weights(self.model.size, self.rng)
        self.table = support.random_table(self.model, self.flat, self.rng)
        self.loss = SurrogateLoss(PolicyAndValue(self.model), EntropyBonus())
        self.region = TrustRegion(support.RUNNER, self.loss, 0.01, 3, 0.01, 15, 0.8)

    def kl(self, flat):
        old, new = (support.distribution(self.model, each, self.table) for each in (self.flat, flat))
        return mean(old.kl(new), self.table)

    def gain(self, flat):
        columns = self.table.columns
        log_prob = support.distribution(self.model, flat, self.table).log_prob(columns["actions"])
        return mean(np.exp(log_prob - columns["log_probs"]) * columns["advantages"], self.table)

    def fisher_times(self, vector, step=1e-4):
        ahead, behind = (reference.gradient(self.kl, self.flat + sign * step * vector, 1e-5) for sign in (1.0, -1.0))
        return (ahead - behind) / (2 * step)

    def step(self, max_kl=0.01, gradient=None, **settings):
        if gradient is None:
            gradient = support.gradient_of(self.loss, self.table, self.flat, SCALARS).vector
        region = dataclasses.replace(self.region, max_kl=max_kl, **settings)
        return region.step(self.table, self.flat, gradient, SCALARS)

    def penalized_step(self, penalty, max_kl):
        run = fastrl.TRPO("CartPole-v1", preset=False, max_kl=max_kl, lbfgs_iterations=2).run
        trainee = types.SimpleNamespace(weights=self.flat, updates=0)
        metrics = PenalizedLearner(run, trainee, None, self.loss, penalty).learn(self.table)
        return trainee.weights, metrics


@pytest.mark.parametrize("name", MODELS)
def test_fisher_product_is_the_hessian_of_the_kl(name):
    problem = Problem(name)
    vector, table = support.random_weights(problem.model.size, problem.rng), support.with_ruined_padding(problem.table)
    product = problem.region.fisher_product(table, problem.flat, vector)
    np.testing.assert_allclose(product, problem.fisher_times(vector.astype(float)), atol=2e-5, rtol=1e-4)


def solve(matrix, target):
    region = dataclasses.replace(Problem().region, max_kl=0.5, cg_iterations=20, cg_damping=0)
    return region.full_step(lambda x: np.float32(matrix) @ x, np.float32(target))


def test_conjugate_gradients_solve_a_linear_system():
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(6, 6)), rng.normal(size=6)
    matrix = root @ root.T + np.eye(6)
    x = np.linalg.solve(matrix, target)
    np.testing.assert_allclose(solve(matrix, target), x / np.sqrt(x @ matrix @ x), atol=1e-4)


@pytest.mark.parametrize("matrix", [-np.eye(2), np.zeros((2, 2))])
def test_conjugate_gradients_stop_without_positive_curvature(matrix):
    assert solve(matrix, [1, 2]) is None


def test_a_small_step_is_the_scaled_natural_gradient():
    problem = Problem()
    fisher = np.array([problem.fisher_times(unit) for unit in np.eye(problem.model.size)]) + np.eye(problem.model.size)
    direction = np.linalg.solve(fisher, reference.gradient(problem.gain, problem.flat))
    moved, metrics = problem.step(1e-4, cg_iterations=12, cg_damping=1.0)
    expected = direction * np.sqrt(2e-4 / (direction @ fisher @ direction))
    np.testing.assert_allclose(moved - problem.flat, expected, atol=1e-5)
    assert (metrics["step_skipped"], metrics["backtracks"]) == (0, 0)


def test_every_accepted_step_gains_and_keeps_its_bound():
    backtracks = 0
    for seed, name in enumerate(MODELS):
        problem, bound = Problem(name, seed), [0.01, 1.0][seed % 2 == 0]
        moved, metrics = problem.step(bound, cg_damping=1e-5, backtrack_ratio=0.5)
        assert not metrics["step_skipped"]
        assert 0 < problem.kl(moved) <= bound
        assert problem.gain(moved) > problem.gain(problem.flat)
        assert metrics["mean_kl"] == pytest.approx(problem.kl(moved), rel=1e-3)
        backtracks += metrics["backtracks"]
    assert backtracks


@pytest.mark.parametrize("cause", ["zero gradient", "no curvature", "no gain"])
def test_a_hopeless_step_is_skipped_and_reported(cause):
    problem, gradient = Problem("masked"), None
    if cause == "zero gradient":
        problem.table = problem.table.with_columns(advantages=np.zeros(problem.table.valid.shape))
    elif cause == "no curvature":
        only = np.array([True, False, True, False, False]) & np.ones((*problem.table.valid.shape, 1), bool)
        problem.table = problem.table.with_columns(masks=only, actions=0 * problem.table.columns["actions"])
        gradient = np.ones_like(problem.flat)
    else:
        gradient = reference.gradient(problem.gain, problem.flat).astype(np.float32)  # The loss's is the opposite.
    moved, metrics = problem.step(1e-4, gradient, cg_damping=0, line_search_steps=3)
    np.testing.assert_array_equal(moved, problem.flat)
    assert (metrics["step_skipped"], metrics["mean_kl"], metrics["largest_kl"]) == (1, 0, 0)
    assert metrics["backtracks"] == (3 if cause == "no gain" else 0)


def test_penalized_gradient():
    problem = Problem("masked")
    table, moved = problem.table, problem.flat + support.random_weights(problem.model.size, problem.rng)
    scalars = PenaltyScalars(problem.flat, 3.0, SCALARS)
    slope = support.gradient_of(PenalizedLoss(problem.loss), table, moved, scalars).vector
    np.testing.assert_allclose(
        slope, reference.gradient(lambda x: 3 * problem.kl(x) - problem.gain(x), moved), atol=1e-5
    )


@pytest.mark.parametrize(("first", "rises"), [(1.0, True), (64.0, False)])
def test_the_penalty_adapts_until_the_bound_holds(first, rises):
    problem = Problem("masked")
    moved, metrics = problem.penalized_step(first, 0.005)
    assert 0.0005 < problem.kl(moved) <= 0.005
    assert problem.gain(moved) > problem.gain(problem.flat)
    assert (metrics["kl_penalty"] > first) == rises
    assert metrics["kl_penalty"] != first


def test_a_penalized_step_without_a_gradient_is_skipped():
    problem = Problem("gaussian")
    problem.table = problem.table.with_columns(advantages=np.zeros(problem.table.valid.shape))
    moved, metrics = problem.penalized_step(1.0, 0.01)
    np.testing.assert_array_equal(moved, problem.flat)
    assert metrics["step_skipped"] == 1


def test_lbfgs_backs_away_from_overflow():
    def bowl(x):
        return (np.inf, x * np.nan) if x[0] > 0.5 else (float((x[0] - 0.3) ** 2), 2 * (x - 0.3))

    assert lbfgs(bowl, np.zeros(1, np.float32), 20)[0] == pytest.approx(0.3, abs=1e-4)

"""The natural-gradient step within a bound on the KL divergence (Schulman et al. 2015, appendix C)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.loops import unrolled_loops
from fastrl.graphs.runner import Runner, State
from fastrl.graphs.seam import Outputs, Step
from fastrl.storage.history import Metrics
from fastrl.updates.divergence import Divergence, kl_outputs
from fastrl.updates.models import Stochastic
from fastrl.updates.policy_gradient import PolicyLoss
from fastrl.updates.tables import Minibatch, Table, has_convolutions, total

# Conjugate gradients stop once the squared residual has shrunk by this factor.
_CONVERGED = np.float32(1e-10)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return tf.reduce_sum(a * b)


@dataclasses.dataclass(frozen=True)
class AddFisherProduct:
    """Adds a piece's part of the Hessian of the mean KL, times a vector.

    The KL's gradient is zero at the old weights, so this is exactly J' M J v, with J the Jacobian of the
    distribution's parameters and M their Fisher matrix. That takes half the work of differentiating the KL twice.
    """

    model: Stochastic

    def __call__(
        self, so_far: Tensor, batch: Minibatch, scalars: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weights, vector = scalars
        # XLA would compile a loop's second derivative anew at every call.
        with tf.GradientTape(persistent=True) as tape, unrolled_loops():
            tape.watch(weights)
            bounded, *_ = self.model.distributions(weights, batch).values()
            parameters = bounded.parameters()
        # J' u is linear in u, so its derivative by u gives J v, whatever u holds.
        probes = tf.nest.map_structure(tf.ones_like, parameters)
        with tf.GradientTape() as transposing:
            transposing.watch(probes)
            pulled = tape.gradient(parameters, weights, output_gradients=probes)
        changes = transposing.gradient(pulled, probes, output_gradients=vector)
        weighted = bounded.fisher(changes, batch.shares)
        return so_far + tape.gradient(parameters, weights, output_gradients=weighted), {}


class Solver(NamedTuple):
    """The state of conjugate gradients on F x = target."""

    x: Tensor
    residual: Tensor
    direction: Tensor
    size: Tensor  # the residual's square


@dataclasses.dataclass(frozen=True)
class _StartSolver:
    def __call__(self, empty: Solver, gradient: Tensor) -> tuple[Solver, dict[str, Tensor]]:
        # The step does not depend on the gradient's size, which could overflow or vanish in the squares.
        target = tf.math.divide_no_nan(gradient, tf.reduce_max(tf.abs(gradient)))
        return Solver(empty.x, target, target, _dot(target, target)), {}


@dataclasses.dataclass(frozen=True)
class _ConjugateGradientStep:
    def __call__(self, solver: Solver, scalars: tuple[Tensor, Tensor]) -> tuple[Solver, dict[str, Tensor]]:
        product, damping = scalars
        image = product + damping * solver.direction
        curvature = _dot(solver.direction, image)
        length = tf.where(curvature > 0, solver.size / curvature, 0.0)
        residual = solver.residual - length * image
        size = _dot(residual, residual)
        direction = residual + size / solver.size * solver.direction
        return Solver(solver.x + length * solver.direction, residual, direction, size), {"curvature": curvature}


@dataclasses.dataclass(frozen=True)
class _ScaleToBound:
    """sqrt(2 max_kl / x'Fx) x, at which the KL's quadratic estimate meets the bound."""

    def __call__(self, x: Tensor, scalars: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        target, residual, max_kl = scalars
        curvature = _dot(x, target - residual)
        return x * tf.sqrt(2 * max_kl / curvature), {"curvature": curvature}


@dataclasses.dataclass(frozen=True)
class _Backtrack:
    def __call__(self, weights: Tensor, scalars: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        full_step, ratio, tries = scalars
        return weights - ratio**tries * full_step, {}


@dataclasses.dataclass(frozen=True)
class _Compare:
    loss: PolicyLoss

    def __call__(
        self, state: None, batch: Minibatch, scalars: tuple[Tensor, Tensor, object]
    ) -> tuple[None, dict[str, Tensor]]:
        old, new, loss_scalars = scalars
        gain = self.loss(old, batch, loss_scalars).total - self.loss(new, batch, loss_scalars).total
        return None, {"gain": gain, **kl_outputs(self.loss.model, old, new, batch)[1]}


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    runner: Runner
    loss: PolicyLoss
    max_kl: float
    cg_iterations: int
    cg_damping: float
    line_search_steps: int
    backtrack_ratio: float

    def _call(self, function: Step, state: State, scalars: object) -> tuple[State, Outputs]:
        return self.runner.call(function, state, scalars, xla=not has_convolutions(self.loss))

    def fisher_product(self, table: Table, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        step = AddFisherProduct(self.loss.model)
        return table.scan(self.runner, step, np.zeros_like(weights), table.whole, (weights, vector))[0]

    def full_step(self, product: Callable[[np.ndarray], np.ndarray], gradient: np.ndarray) -> np.ndarray | None:
        """The natural gradient by conjugate gradients, scaled to the bound. None without positive curvature."""
        zeros = np.zeros_like(gradient)
        first, _ = self._call(_StartSolver(), Solver(zeros, zeros, zeros, 0.0), gradient)
        solver = first
        for _ in range(self.cg_iterations):
            if not solver.size > _CONVERGED * first.size:
                break
            solver, outputs = self._call(_ConjugateGradientStep(), solver, (product(solver.direction), self.cg_damping))
            if not outputs["curvature"] > 0:
                break
        step, outputs = self._call(_ScaleToBound(), solver.x, (first.residual, solver.residual, self.max_kl))
        return step if outputs["curvature"] > 0 else None

    def _compare(self, table: Table, old: np.ndarray, new: np.ndarray, scalars: object) -> tuple[float, Divergence]:
        """By how much the loss falls, and how far the distributions move."""
        _, outputs = table.scan(self.runner, _Compare(self.loss), None, table.whole, (old, new, scalars))
        return float(total(outputs["gain"])), Divergence.of(outputs)

    def step(
        self, table: Table, weights: np.ndarray, gradient: np.ndarray, scalars: object
    ) -> tuple[np.ndarray, Metrics]:
        """The longest of the shrinking steps against `gradient` that lowers the loss and keeps the bound.

        Failing that, the weights as they are.
        """
        full_step = self.full_step(lambda vector: self.fisher_product(table, weights, vector), gradient)
        tries = 0 if full_step is None else self.line_search_steps
        for refused in range(tries):
            moved, _ = self._call(_Backtrack(), weights, (full_step, self.backtrack_ratio, refused))
            gain, divergence = self._compare(table, weights, moved, scalars)
            if gain > 0 and divergence.kl <= np.float32(self.max_kl):
                return moved, divergence.metrics | {"step_skipped": 0.0, "backtracks": float(refused)}
        unmoved = dict.fromkeys(self._compare(table, weights, weights, scalars)[1].metrics, 0.0)
        return weights, unmoved | {"step_skipped": 1.0, "backtracks": float(tries)}

"""Programs for `Table.run` that measure or bound how far a policy moves, by KL(old || new)."""

from collections.abc import Callable
from typing import Any, Protocol

from fastrl.graphs.descent import batch_slope
from fastrl.graphs.networks import Tensor
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Objective, Pieces, Rows

# Conjugate gradients stop once the squared residual has shrunk by this factor.
_CONVERGED = 1e-10


class Bounded(Objective, Protocol):
    @property
    def parts(self) -> tuple[str, ...]:
        """A prefix for the metrics of each distribution that the weights decide."""

    def distributions(self, flat: Tensor, rows: Rows) -> list[Any]:
        """The parts, for each row. The bound is on the sum of their mean KLs."""


def _summary(objective: Bounded, old: Tensor, flat: Tensor, rows: Rows) -> list[Tensor]:
    pairs = zip(objective.distributions(old, rows), objective.distributions(flat, rows), strict=True)
    each = tf.stack([before.kl(after) for before, after in pairs])
    return [tf.reduce_sum(each * rows["weights"], axis=1), tf.reduce_max(each * tf.sign(rows["weights"]), axis=1)]


def divergence(objective: Bounded, pieces: Pieces, old: Tensor, flat: Tensor) -> list[Tensor]:
    """The mean and the largest KL of each part."""
    return pieces.total(lambda rows: _summary(objective, old, flat, rows), [len(objective.parts)] * 2, maxima=1)


def penalized_slope(objective: Bounded, pieces: Pieces, old: Tensor, flat: Tensor) -> list[Tensor]:
    """The gradient of loss + penalty * KL; the loss followed by its figures; then as `divergence`."""

    def part(rows: Rows) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(flat)
            loss, figures = objective.loss(flat, rows, pieces.knobs)
            means, largest = _summary(objective, old, flat, rows)
            penalized = loss + pieces.knobs["penalty"] * tf.reduce_sum(means)
        return [tape.gradient(penalized, flat), tf.stack([loss, *figures]), means, largest]

    return pieces.total(part, [flat.shape[0], 1 + len(objective.figures), *[len(objective.parts)] * 2], maxima=1)


def fisher_product(objective: Bounded, pieces: Pieces, flat: Tensor, vector: Tensor) -> list[Tensor]:
    """The Hessian of the mean KL at `flat`, times `vector`.

    The KL's gradient is zero there, so this is exactly J' M J v, with J the Jacobian of the distributions'
    parameters and M their Fisher matrix. That takes half the work of differentiating the KL twice.
    """

    def part(rows: Rows) -> list[Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(flat)
            parts = objective.distributions(flat, rows | {"unrolled": True})
            parameters = [each.parameters() for each in parts]
        # J' u is linear in u, so its derivative by u gives J v, whatever u holds.
        probes = tf.nest.map_structure(tf.ones_like, parameters)
        with tf.GradientTape() as transposing:
            transposing.watch(probes)
            pulled = tape.gradient(parameters, flat, output_gradients=probes)
        changes = transposing.gradient(pulled, probes, output_gradients=vector)
        weighted = [each.fisher(change, rows["weights"]) for each, change in zip(parts, changes, strict=True)]
        return [tape.gradient(parameters, flat, output_gradients=weighted)]

    return pieces.total(part, [flat.shape[0]])


def dot(a: Tensor, b: Tensor) -> Tensor:
    return tf.reduce_sum(a * b)


def conjugate_gradients(product: Callable[[Tensor], Tensor], target: Tensor, iterations: Tensor) -> list[Tensor]:
    """x with product(x) near `target`, and x . product(x). It stops at a direction without positive curvature."""
    first = dot(target, target)

    def step(i: Tensor, x: Tensor, residual: Tensor, direction: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        image = product(direction)
        curvature = dot(direction, image)
        length = tf.where(curvature > 0, size / curvature, 0.0)
        residual -= length * image
        left = dot(residual, residual)
        following = tf.where(curvature > 0, i + 1, iterations)
        return following, x + length * direction, residual, residual + left / size * direction, left

    start = tf.constant(0.0), tf.zeros_like(target), target, target, first
    _, x, residual, _, _ = tf.while_loop(
        lambda i, *rest: (i < iterations) & (rest[-1] > _CONVERGED * first), step, start
    )
    return [x, dot(x, target - residual)]


def step_along(objective: Bounded, pieces: Pieces, flat: Tensor, gradient: Tensor) -> list[Tensor]:
    """The longest of the shrinking natural-gradient steps that lowers the loss and keeps the bound.

    Returns the weights, [whether the step was skipped, the steps refused], and then as `divergence`.
    """
    knobs, parts = pieces.knobs, len(objective.parts)

    def damped(vector: Tensor) -> Tensor:
        return fisher_product(objective, pieces, flat, vector)[0] + knobs["cg_damping"] * vector

    # The step does not depend on the gradient's size, which could overflow or vanish in the squares.
    unit = tf.math.divide_no_nan(gradient, tf.reduce_max(tf.abs(gradient)))
    direction, curvature = conjugate_gradients(damped, unit, knobs["cg_iterations"])
    full = direction * tf.sqrt(2 * knobs["max_kl"] / curvature)

    def attempt(tries: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        moved = flat - knobs["backtrack_ratio"] ** tries * full

        def part(rows: Rows) -> list[Tensor]:
            gain = objective.loss(flat, rows, knobs)[0] - objective.loss(moved, rows, knobs)[0]
            return [gain[None], *_summary(objective, flat, moved, rows)]

        gain, means, largest = pieces.total(part, [1, parts, parts], maxima=1)
        return tries + 1, (gain[0] > 0) & (tf.reduce_sum(means) <= knobs["max_kl"]), moved, means, largest

    def searching(tries: Tensor, accepted: Tensor, *_: Tensor) -> Tensor:
        return (curvature > 0) & ~accepted & (tries < knobs["line_search_steps"])

    start = tf.constant(0.0), tf.constant(False), flat, tf.zeros(parts), tf.zeros(parts)
    tries, accepted, moved, *kl = tf.while_loop(searching, attempt, start)
    taken = tf.cast(accepted, tf.float32)
    outcome = tf.stack([1 - taken, tries - taken])
    return [tf.where(accepted, moved, flat), outcome, *(tf.where(accepted, each, 0.0) for each in kl)]


def natural_step(objective: Bounded, pieces: Pieces, flat: Tensor) -> list[Tensor]:
    """The objective's figures and its gradient's norm, then `step_along` that gradient."""
    gradient, figures = batch_slope(objective, pieces, flat)
    return [tf.concat([figures[1:], [tf.norm(gradient)]], axis=0), *step_along(objective, pieces, flat, gradient)]

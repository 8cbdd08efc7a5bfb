"""First-order programs for `Table.run`, and the Adam that runs them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from fastrl.graphs.networks import Tensor
from fastrl.graphs.optimizers import BETA1, BETA2, adam, clip_norm
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Objective, Pieces, Rows, Table
from fastrl.storage.history import Metrics

ADAM_EPSILON = 1e-5


def slope(objective: Objective, flat: Tensor, rows: Rows, knobs: Knobs) -> list[Tensor]:
    """The gradient, and the loss followed by the objective's figures."""
    with tf.GradientTape() as tape:
        tape.watch(flat)
        loss, figures = objective.loss(flat, rows, knobs)
    return [tape.gradient(loss, flat), tf.stack([loss, *figures])]


def batch_slope(objective: Objective, pieces: Pieces, flat: Tensor) -> list[Tensor]:
    """`slope` over the whole table."""
    sizes = [flat.shape[0], 1 + len(objective.figures)]
    return pieces.total(lambda rows: slope(objective, flat, rows, pieces.knobs), sizes)


def _adam_step(state: list[Tensor], gradient: Tensor, figures: Tensor, number: Tensor, knobs: Knobs) -> list[Tensor]:
    gradient, norm = clip_norm(gradient, knobs["max_grad_norm"])
    flat, mean, square = state
    step, betas = knobs["updates_before"] + number, (knobs.get("beta1", BETA1), knobs.get("beta2", BETA2))
    stepped = adam(flat, mean, square, gradient, step, knobs["learning_rate"], ADAM_EPSILON, betas)
    return [*stepped, tf.concat([figures[1:], [norm]], axis=0)]


def adam_on_rows(objective: Objective, rows: Rows, number: Tensor, state: list[Tensor], knobs: Knobs) -> list[Tensor]:
    """The flat vector and both moments after this call's step of that number, and the figures."""
    gradient, figures = slope(objective, state[0], rows, knobs)
    return _adam_step(state, gradient, figures, number, knobs)


def over_minibatches(pieces: Pieces, descend: Callable[..., list[Tensor]], state: Tensor, figures: int) -> list[Tensor]:
    """Repeats descend(rows, number, state) -> [*state, figures]. Returns the last state and the mean figures."""

    def step(piece: Tensor, state: list[Tensor], totals: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        *state, own = descend(pieces.minibatch(piece), tf.cast(piece + 1, tf.float32), state)
        return piece + 1, state, totals + own

    start = tf.constant(0), tf.unstack(state), tf.zeros(figures)
    _, stepped, totals = tf.while_loop(lambda piece, *_: piece < pieces.count, step, start)
    return [tf.stack(stepped), totals / tf.cast(pieces.count, tf.float32)]


def minibatch_adam(objective: Objective, pieces: Pieces, state: Tensor) -> list[Tensor]:
    """An Adam step for each piece. `state` has three rows: the flat vector and both moments.

    Returns the new state, and the means of the objective's figures and of the gradient's norm.
    """
    descend = functools.partial(adam_on_rows, objective, knobs=pieces.knobs)
    return over_minibatches(pieces, descend, state, len(objective.figures) + 1)


def batch_adam(objective: Objective, pieces: Pieces, state: Tensor) -> list[Tensor]:
    """As `minibatch_adam`, but one step on the whole table."""
    gradient, figures = batch_slope(objective, pieces, state[0])
    *stepped, figures = _adam_step(tf.unstack(state), gradient, figures, 1.0, pieces.knobs)
    return [tf.stack(stepped), figures]


def named(objective: Objective, figures: np.ndarray) -> Metrics:
    return dict(zip((*objective.figures, "gradient_norm"), figures.tolist(), strict=True))


@dataclasses.dataclass
class Adam:
    moments: np.ndarray
    updates: int
    rate: float
    max_grad_norm: float | None

    @property
    def knobs(self) -> dict[str, float]:
        limit = self.max_grad_norm or math.inf
        return {"learning_rate": self.rate, "max_grad_norm": limit, "updates_before": self.updates}

    def descend(
        self, objective: Objective, table: Table, flat: np.ndarray, knobs: Knobs, minibatches: np.ndarray | None = None
    ) -> tuple[np.ndarray, Metrics]:
        """A step for each minibatch, or else one on the whole table."""
        program = batch_adam if minibatches is None else minibatch_adam
        order = table.in_order() if minibatches is None else minibatches
        state, figures = table.run(program, objective, order, {**knobs, **self.knobs}, np.vstack([flat, self.moments]))
        self.moments = state[1:]
        self.updates += 1 if minibatches is None else int((order[:, 0, 0] >= 0).sum())
        return state[0], named(objective, figures)

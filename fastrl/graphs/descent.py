"""First-order programs for `Table.run`."""

from fastrl.graphs.networks import Tensor
from fastrl.graphs.optimizers import adam, clip_norm
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Objective, Pieces, Rows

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
    stepped = adam(flat, mean, square, gradient, knobs["updates_before"] + number, knobs["learning_rate"], ADAM_EPSILON)
    return [*stepped, tf.concat([figures[1:], [norm]], axis=0)]


def minibatch_adam(objective: Objective, pieces: Pieces, state: Tensor) -> list[Tensor]:
    """An Adam step for each piece. `state` has three rows: the flat vector and both moments.

    Returns the new state, and the means of the objective's figures and of the gradient's norm.
    """

    @pieces.heavy
    def descend(piece: Tensor, state: list[Tensor]) -> list[Tensor]:
        gradient, figures = slope(objective, state[0], pieces.minibatch(piece), pieces.knobs)
        return _adam_step(state, gradient, figures, tf.cast(piece + 1, tf.float32), pieces.knobs)

    def step(piece: Tensor, state: list[Tensor], totals: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        *state, figures = descend(piece, state)
        return piece + 1, state, totals + figures

    start = tf.constant(0), tf.unstack(state), tf.zeros(len(objective.figures) + 1)
    _, stepped, totals = tf.while_loop(lambda piece, *_: piece < pieces.count, step, start)
    return [tf.stack(stepped), totals / tf.cast(pieces.count, tf.float32)]


def batch_adam(objective: Objective, pieces: Pieces, state: Tensor) -> list[Tensor]:
    """As `minibatch_adam`, but one step on the whole table."""
    gradient, figures = batch_slope(objective, pieces, state[0])
    *stepped, figures = _adam_step(tf.unstack(state), gradient, figures, 1.0, pieces.knobs)
    return [tf.stack(stepped), figures]

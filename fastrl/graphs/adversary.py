"""Observations moved to where the policy's objective is worse."""

from fastrl.graphs.networks import Tensor
from fastrl.graphs.npo import Surrogate
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Pieces, Rows


def adversarial_gradient(objective: Surrogate, flat: Tensor, rows: Rows, inputs: Tensor, knobs: Knobs) -> Tensor:
    """For each row, that of log p(stored action | s) (return - V(s)) + penalty |s - its own inputs|^2 at s = inputs."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        actions, values = objective.predict(flat, rows | {"inputs": inputs})
        gain = tf.reduce_sum(actions.log_prob(rows["samples"]) * (rows["returns"] - values))
    return tape.gradient(gain, inputs) + 2 * knobs["penalty"] * (inputs - rows["inputs"])


def perturb(objective: Surrogate, pieces: Pieces, flat: Tensor) -> list[Tensor]:
    """(pieces, rows, inputs + 1): each row's scaled inputs after the descent, and their value.

    A row stops on its own, once the mean size of its gradient is below the tolerance.
    """
    knobs = pieces.knobs

    def descend(piece: Tensor, inputs: Tensor) -> list[Tensor]:
        gradient = adversarial_gradient(objective, flat, pieces.steps(piece), inputs, knobs)
        moves = tf.reduce_mean(tf.abs(gradient), axis=1, keepdims=True) >= knobs["tolerance"]
        moved = tf.clip_by_value(inputs - knobs["step_size"] * gradient, -knobs["limit"], knobs["limit"])
        return [tf.where(moves, moved, inputs), tf.reduce_any(moves)]

    def with_values(piece: Tensor, inputs: Tensor) -> Tensor:
        values = objective.predict(flat, pieces.steps(piece) | {"inputs": inputs})[1]
        return tf.concat([inputs, values[:, None]], axis=1)

    def one(piece: Tensor) -> Tensor:
        _, inputs, _ = tf.while_loop(
            lambda done, _, moving: moving & (done < knobs["iterations"]),
            lambda done, inputs, _: (done + 1, *descend(piece, inputs)),
            (tf.constant(0.0), pieces.steps(piece)["inputs"], tf.constant(True)),
        )
        return with_values(piece, inputs)

    # A piece that is all padding has no row to read, so the last real one stands in for it.
    real = tf.minimum(tf.range(pieces.height), pieces.count - 1)
    return [tf.map_fn(one, real, fn_output_signature=tf.float32)]

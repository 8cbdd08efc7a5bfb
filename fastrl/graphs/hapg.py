"""The Hessian-aided estimate of how the policy gradient changes along a step."""

from fastrl.graphs.networks import Tensor
from fastrl.graphs.npo import PolicyObjective
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Pieces


def gradient_change(
    objective: PolicyObjective, pieces: Pieces, before: Tensor, step: Tensor, blends: Tensor, ends: Tensor
) -> list[Tensor]:
    """The mean over episodes of (grad l . step) grad F + Hessian(F) step, each at before + blend * step.

    F = sum(A log p) and l = sum(log p) over the episode. Episode e has the pieces ends[e - 1]:ends[e].
    """
    zeros = tf.zeros_like(step)

    def add_episode(episode: Tensor, first: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        flat = before + blends[episode] * step

        def add_piece(piece: Tensor, score: Tensor, gradient: Tensor, curved: Tensor) -> tuple[Tensor, ...]:
            rows = pieces.steps(piece)
            coefficients = rows["advantages"] * rows["weights"]
            with tf.GradientTape() as outer:
                outer.watch([flat, coefficients])
                with tf.GradientTape() as inner:
                    inner.watch(flat)
                    log_probs = objective.policy.actions(flat, rows)[0].log_prob(rows["samples"])
                slope = inner.gradient(log_probs, flat, output_gradients=coefficients)
            # The slope is linear in the coefficients, so the same pass yields each row's grad log p . step.
            product, changes = outer.gradient(slope, [flat, coefficients], output_gradients=step)
            return piece + 1, score + tf.reduce_sum(changes * rows["weights"]), gradient + slope, curved + product

        start = first, tf.constant(0.0), zeros, zeros
        last, score, gradient, curved = tf.while_loop(lambda piece, *_: piece < ends[episode], add_piece, start)
        return episode + 1, last, total + score * gradient + curved

    count = blends.shape[0]
    total = tf.while_loop(lambda episode, *_: episode < count, add_episode, (tf.constant(0), tf.constant(0), zeros))[2]
    return [total / count]

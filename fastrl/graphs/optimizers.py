"""First-order steps on a flat vector."""

from fastrl.graphs.networks import Tensor
from fastrl.graphs.runtime import tf

BETA1, BETA2 = 0.9, 0.999


def clip_norm(gradient: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient scaled down to at most that norm, and its norm before."""
    norm = tf.sqrt(tf.reduce_sum(tf.square(gradient)))
    return gradient * tf.minimum(1.0, limit / (norm + 1e-6)), norm


def adam(
    weights: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, step: Tensor, rate: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Step number `step`, counted from 1. Returns the new weights and both moments."""
    mean = BETA1 * mean + (1 - BETA1) * gradient
    square = BETA2 * square + (1 - BETA2) * tf.square(gradient)
    corrected = rate * tf.sqrt(1 - tf.pow(BETA2, step)) / (1 - tf.pow(BETA1, step))
    return weights - corrected * mean / (tf.sqrt(square) + epsilon), mean, square

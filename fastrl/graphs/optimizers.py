"""First-order steps on a flat vector."""

from fastrl.graphs.networks import Tensor
from fastrl.graphs.runtime import tf

BETA1, BETA2 = 0.9, 0.999


def clip_norm(gradient: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient scaled down to at most that norm, and its norm before."""
    norm = tf.sqrt(tf.reduce_sum(tf.square(gradient)))
    return gradient * tf.minimum(1.0, limit / (norm + 1e-6)), norm


def adam(
    weights: Tensor,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    step: Tensor,
    rate: Tensor,
    epsilon: float,
    betas: tuple[Tensor, Tensor] = (BETA1, BETA2),
) -> tuple[Tensor, Tensor, Tensor]:
    """Step number `step`, counted from 1. Returns the new weights and both moments."""
    beta1, beta2 = betas
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * tf.square(gradient)
    corrected = rate * tf.sqrt(1 - tf.pow(beta2, step)) / (1 - tf.pow(beta1, step))
    return weights - corrected * mean / (tf.sqrt(square) + epsilon), mean, square

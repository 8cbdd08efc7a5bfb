"""Adam (Kingma and Ba 2015, arXiv 1412.6980) and RAdam (Liu et al. 2020, arXiv 1908.03265) on a flat vector."""

import math
from typing import NamedTuple

import numpy as np

from fastrl._base.schedules import Numbers
from fastrl.graphs.library import Tensor, tf

BETAS = (0.9, 0.999)


class AdamScalars(NamedTuple):
    learning_rate: Numbers
    max_grad_norm: float | None = None
    betas: tuple[float, float] | None = None  # None means BETAS


def norm_of(gradient: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(gradient)))


class AdamState(NamedTuple):
    """Weights, and the moving means of their gradient and of its square. They are arrays or, in a step, tensors."""

    weights: Tensor
    mean: Tensor
    square: Tensor

    @classmethod
    def start(cls, weights: np.ndarray) -> "AdamState":
        return cls(weights.copy(), np.zeros_like(weights), np.zeros_like(weights))

    def _moments_after(self, gradient: Tensor, scalars: AdamScalars) -> tuple[Tensor, Tensor]:
        if scalars.max_grad_norm is not None:
            gradient *= tf.minimum(1.0, scalars.max_grad_norm / (norm_of(gradient) + 1e-6))
        beta1, beta2 = scalars.betas or BETAS
        mean = beta1 * self.mean + (1 - beta1) * gradient
        return mean, beta2 * self.square + (1 - beta2) * tf.square(gradient)

    def step(self, gradient: Tensor, number: Tensor, scalars: AdamScalars, epsilon: float) -> "AdamState":
        """The state after the update with that number, counted from 1."""
        mean, square = self._moments_after(gradient, scalars)
        beta1, beta2 = scalars.betas or BETAS
        step_size = scalars.learning_rate * tf.sqrt(1 - tf.pow(beta2, number)) / (1 - tf.pow(beta1, number))
        return AdamState(self.weights - step_size * mean / (tf.sqrt(square) + epsilon), mean, square)

    def rectified_step(self, gradient: Tensor, number: Tensor, scalars: AdamScalars, epsilon: float) -> "AdamState":
        """As `step` with BETAS, by RAdam: it trusts the mean square only once enough gradients have gone into it."""
        mean, square = self._moments_after(gradient, scalars._replace(betas=None))
        beta1, beta2 = BETAS
        filled = -tf.math.expm1(number * math.log(beta2))  # 1 - beta2^number, without its loss of digits
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * number * (1 - filled) / filled
        usable = tf.maximum(length, 5.0)
        trust = tf.sqrt((usable - 4) * (usable - 2) * longest / ((longest - 4) * (longest - 2) * usable))
        scale = tf.where(length > 5, trust / (tf.sqrt(square / filled) + epsilon), 1.0)
        step_size = scalars.learning_rate / (1 - tf.pow(beta1, number))
        return AdamState(self.weights - step_size * scale * mean, mean, square)

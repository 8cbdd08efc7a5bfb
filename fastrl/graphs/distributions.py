"""Likelihood and entropy of the kernel's samples."""

import math

from fastrl.graphs.networks import Tensor, Weights
from fastrl.graphs.runtime import tf

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def log_prob(self, samples: Tensor) -> Tensor:
        noise = (samples - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(noise) + self.log_std + _HALF_LOG_TAU, axis=-1)

    def entropy(self) -> Tensor:
        return tf.reduce_sum(tf.broadcast_to(self.log_std + 0.5 + _HALF_LOG_TAU, self.mean.shape), axis=-1)


class Choices:
    """Independent categorical choices, among counts[i] consecutive outputs each."""

    def __init__(self, outputs: Tensor, counts: tuple[int, ...]) -> None:
        self.width = max(counts)
        if min(counts) < self.width:
            # Padding to a rectangle keeps the graph one size however many choices there are.
            columns = [i * self.width + j for i, count in enumerate(counts) for j in range(count)]
            sources = dict(zip(columns, range(len(columns)), strict=True))
            spread = [sources.get(column, len(columns)) for column in range(len(counts) * self.width)]
            outputs = tf.gather(tf.pad(outputs, [[0, 0], [0, 1]], constant_values=-1e30), spread, axis=1)
        self.log_probs = tf.nn.log_softmax(tf.reshape(outputs, [-1, len(counts), self.width]))

    def log_prob(self, samples: Tensor) -> Tensor:
        chosen = tf.equal(samples[..., None], tf.range(self.width, dtype=samples.dtype))
        return tf.reduce_sum(tf.where(chosen, self.log_probs, tf.zeros_like(self.log_probs)), axis=(1, 2))

    def entropy(self) -> Tensor:
        return -tf.reduce_sum(tf.exp(self.log_probs) * self.log_probs, axis=(1, 2))


def distribution(outputs: Tensor, weights: Weights, counts: tuple[int, ...]) -> Gaussian | Choices:
    return Gaussian(outputs, weights["log_std"]) if "log_std" in weights else Choices(outputs, counts)

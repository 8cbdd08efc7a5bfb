"""Steps that train small networks, with all that real ones have: minibatches, Adam, memory and a condition."""

import dataclasses
import itertools
import math

import numpy as np

from fastrl.graphs import seam
from fastrl.graphs.library import tf
from fastrl.graphs.loops import recur
from tests.graphs.player.support import normal


def shapes_of(sizes):
    return [shape for pair in itertools.pairwise(sizes) for shape in (pair, pair[1:])]


def unflatten(flat, shapes):
    parts = tf.split(flat, [math.prod(shape) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Regression:
    """Two networks in one flat vector, and a slow copy of it that moves only on some steps."""

    sizes: tuple
    activation: str = "tanh"
    layer_norm: bool = False
    sequence_length: int = 0

    @property
    def shapes(self):
        return shapes_of(self.sizes) + [(self.sizes[-2], 2 * self.sizes[-2])] * bool(self.sequence_length)

    def remember(self, x, matrix):
        def advance(memory, inputs):
            gate, candidate = tf.split(memory @ matrix, 2, axis=1)
            return memory + tf.sigmoid(gate) * (tf.tanh(candidate + inputs) - memory)

        inputs = tf.reshape(x, [self.sequence_length, -1, x.shape[1]])
        return recur(advance, tf.zeros(inputs.shape[1:]), inputs, [])

    def predict(self, flat, x):
        weights = unflatten(flat, self.shapes)
        depth = len(self.sizes) - 2
        for layer in range(depth):
            x = tf.nn.bias_add(x @ weights[2 * layer], weights[2 * layer + 1])
            if self.layer_norm:
                x -= tf.reduce_mean(x, axis=-1, keepdims=True)
                x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True) + 1e-5)
            x = getattr(tf.nn, self.activation)(x)
        if self.sequence_length:
            x = self.remember(x, weights[-1])
        return x @ weights[2 * depth] + weights[2 * depth + 1]

    def __call__(self, state, batch, scalars):
        flat, mean, square, slow, count = state
        inputs = tf.cast(batch["inputs"], tf.float32) / 128 - 1
        with tf.GradientTape() as tape:
            tape.watch(flat)
            first, second = (self.predict(half, inputs) for half in tf.split(flat, 2))
            errors = tf.reduce_sum(tf.square(first - batch["targets"]) + tf.square(second + batch["targets"]), axis=1)
            loss = tf.reduce_mean(tf.where(batch["used"], errors, 0.0))
        gradient = tape.gradient(loss, flat)
        gradient *= tf.minimum(1.0, 0.5 / tf.norm(gradient))
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.99 * square + 0.01 * tf.square(gradient)
        flat -= scalars["rate"] / (1 - 0.9 ** (count + 1)) * mean / (tf.sqrt(square) + 1e-3)
        moved = tf.cond(batch["follows"] > 0, lambda: 0.9 * slow + 0.1 * flat, lambda: slow)
        return (flat, mean, square, moved, count + 1), {"loss": loss, "errors": errors}


def regression(step, rows, count=3, seed=0):
    rng = np.random.default_rng(seed)
    flat = np.concatenate([normal(rng, *shape).ravel() / math.sqrt(shape[0]) for shape in step.shapes * 2])
    state = flat, np.zeros_like(flat), np.zeros_like(flat), -flat, 0.0
    data = {
        "inputs": rng.integers(0, 256, (300, step.sizes[0]), np.uint8),
        "targets": normal(rng, 300, step.sizes[-1]),
        "used": rng.random(300) < 0.9,
        "follows": seam.PerStep(np.arange(count) % 2),
    }
    return seam.prepare(step, state, data, rng.integers(0, 300, (count, rows)), {"rate": 1e-3})

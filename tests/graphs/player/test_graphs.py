"""Whole graphs against TensorFlow, where the passes have something to get wrong."""

import dataclasses

import numpy as np
import pytest

from fastrl.graphs import seam
from fastrl.graphs.library import tf
from tests.graphs.player.steps import Regression, regression
from tests.graphs.player.support import assert_agrees, bits_of, in_kernel, normal

MOVES = [
    lambda x, y, w: tf.tanh(x),
    lambda x, y, w: x * tf.sigmoid(y),
    lambda x, y, w: (x - y) / 2,
    lambda x, y, w: tf.where(tf.range(x.shape[1]) < 2, x, y),
    lambda x, y, w: tf.nn.elu(x @ w + w[0]),
    lambda x, y, w: tf.matmul(x, w, transpose_b=True) + y,
    lambda x, y, w: x - tf.reduce_mean(y, axis=0),
    lambda x, y, w: x - tf.reduce_max(tf.tanh(y), axis=1, keepdims=True),
    lambda x, y, w: x * tf.tanh(tf.reduce_mean(y)),
    lambda x, y, w: tf.concat([x[:, 1:], y[:, :1]], axis=1),
    lambda x, y, w: tf.concat([y[-1:], x[:-1]], axis=0),
    lambda x, y, w: tf.reshape(tf.transpose(x), x.shape),
    lambda x, y, w: x[::-1],
    lambda x, y, w: y @ tf.matmul(tf.tanh(x), tf.tanh(y), transpose_a=True) / x.shape.num_elements(),
]


@dataclasses.dataclass(frozen=True)
class RandomGraph:
    """Its next state is any of its values, the old state's leaves among them, and some come from a condition."""

    seed: int

    def __call__(self, state, batch, scalars):
        rng = np.random.default_rng(self.seed)
        weights, *values = state
        values.append(batch)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            values.append(batch @ weights)
            for move in rng.choice(MOVES, 7):
                first, second = (values[index] for index in rng.integers(len(values), size=2))
                values.append(move(values[-1] if rng.random() < 0.5 else first, second, weights))
            loss = tf.reduce_mean(tf.tanh(values[-1]) * values[3])
        a, b, c, d = (values[index] for index in rng.integers(len(values), size=4))
        move = rng.choice(MOVES)
        chosen = tf.cond(tf.reshape(batch, [-1])[0] > 0, lambda: move(a, b, weights), lambda: state[1])
        leaves = [chosen, c] if rng.random() < 0.7 else [c, d]
        return (weights - 0.1 * tape.gradient(loss, weights), *leaves), {"loss": loss, "value": d}


def random_scan(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 17, 64, 100, 300])
    width = rng.choice([1, 3, 16, 50, 64, 70])
    state = normal(rng, width, width) / width, *normal(rng, 2, rows, width)
    data = normal(rng, 4, rows, width)
    data[:, 0, 0] = [1, -1, 1, -1]
    return seam.prepare(RandomGraph(seed), state, data, rng.permutation(4), ())


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    assert_agrees(*random_scan(seed), threads=1 + seed % 3, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("step", "rows"),
    [
        (Regression((4, 64, 64, 2)), 64),
        (Regression((17, 100, 33, 6), "relu"), 257),
        (Regression((3, 20, 1), "elu", layer_norm=True), 1),
        (Regression((5, 50, 2), sequence_length=5), 15),
    ],
)
def test_training(step, rows):
    assert_agrees(*regression(step, rows, seed=1), threads=2)


@pytest.mark.parametrize("seed", range(100, 106))
def test_threads_leave_the_bits_of_random_graphs_alone(seed):
    scan = random_scan(seed)
    assert bits_of(in_kernel(*scan, 1)) == bits_of(in_kernel(*scan, 3))

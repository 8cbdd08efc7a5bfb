"""Users' networks, whose lowered programs are translated."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Dict

import fastrl
from fastrl.export import c_statements, onnx_nodes, programs
from fastrl.graphs.player.kernel.codes import Code, Function
from tests.export.support import assert_agrees, box, pixels, random_policy


def chain(layers, x):
    x = tf.nn.elu(layers.layer_norm("norm", layers.dense("first", x, 9)))
    return layers.dense("second", x, 4)


def arithmetic(layers, observation):
    x = layers.dense("in", observation, 6)
    y = tf.reverse(x, [1]) * tf.exp(layers.weight("gate", (6,)))
    size = tf.abs(y) + 0.5
    parts = [
        *(f(x) for f in (tf.sin, tf.cos, tf.math.erf, tf.math.erfc, tf.sigmoid, tf.tanh, tf.floor, tf.round, tf.sign)),
        *(f(y) for f in (tf.nn.softplus, tf.nn.selu, tf.nn.elu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.log_softmax)),
        *(f(size) for f in (tf.sqrt, tf.math.log, tf.math.reciprocal)),
        *(f(x, y) for f in (tf.atan2, tf.maximum, tf.minimum)),
        *(tf.cast(f(x, y), tf.float32) for f in (tf.less, tf.less_equal, tf.greater, tf.greater_equal)),
        tf.atan2(tf.nn.relu(x), tf.nn.relu(y) - tf.nn.relu(x)),
        size ** tf.tanh(x),
        tf.where((x > 0) | (y < 0), 1 - x, x / size),
        (x * y + x) * (x - y) / (tf.square(x + y) + 1),
        layers.weight("token", (6,)) + tf.zeros_like(x),
    ]
    return tf.concat(parts, axis=1)


def attention(layers, observation):
    things = layers.layer_norm("norm", layers.dense("embed", layers.part("things"), 4))
    scores = tf.matmul(layers.dense("query", things, 4), things, transpose_b=True)
    mixed = tf.matmul(tf.nn.softmax(scores), things)
    own = tf.nn.relu(layers.dense("own", layers.part("own"), 40))
    parts = [
        tf.reduce_max(mixed, axis=1),
        tf.reduce_min(mixed, axis=2),
        tf.reduce_mean(mixed, axis=[1, 2])[:, None],
        tf.reshape(tf.transpose(mixed, [0, 2, 1])[:, ::2], [mixed.shape[0], -1]),
        tf.matmul(own, layers.weight("tied", (3, 40), std=0.1), transpose_b=True) / 8,
        tf.one_hot(tf.argmax(own[:, :5], axis=1), 5),
        tf.math.top_k(own[:, :5], 2).values,
        tf.cumsum(tf.gather(own, [7, 0, 1], axis=1), axis=1),
    ]
    return tf.concat(parts, axis=1)


def vision(layers, observation):
    x = tf.nn.relu(layers.conv("a", observation, 4, 3, padding="same"))
    x = tf.nn.max_pool2d(x + layers.conv("b", x, 4, 1), 3, 2, "SAME")
    x = tf.nn.avg_pool2d(layers.conv("c", x, 3, 2), 2, 1, "SAME")
    return tf.reshape(x, [x.shape[0], -1])


CASES = {
    chain: (box(3), {}),
    arithmetic: (box(3), {}),
    attention: (Dict(own=box(2), things=box(5, 3)), {}),
    vision: (pixels(2, 8, 7), {"frame_stack": 2, "recurrent": "lstm", "recurrent_size": 3}),
}


@pytest.mark.parametrize("network", CASES)
def test_a_stored_network_acts_the_same(network, tmp_path):
    observations, settings = CASES[network]
    random_policy(observations, box(3), network=network, **settings).save(tmp_path / "policy.h5")
    policy = fastrl.load_policy(tmp_path / "policy.h5")
    assert policy.activation is None
    assert_agrees(policy, tmp_path, steps=2)


def test_both_writers_know_every_function_of_the_kernel():
    computing = [code for code in Code if not Code.STORE <= code <= Code.MAX_INTO and code not in programs._FORMULAS]
    assert {each.name.lower() for each in (*computing, *Function)} <= c_statements.FUNCTIONS.keys()
    assert c_statements.FUNCTIONS.keys() == onnx_nodes.FUNCTIONS


def test_random_numbers_are_refused(tmp_path):
    def noisy(layers, x):
        seed = tf.cast(layers.weight("seed", (2,)), tf.int32)
        return x + tf.random.stateless_uniform([3], seed)

    policy = fastrl.Policy(box(3), box(1), network=noisy)
    assert np.isfinite(policy.act(np.zeros(3)))
    with pytest.raises(ValueError, match="stateless_uniform"):
        policy.export(tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())

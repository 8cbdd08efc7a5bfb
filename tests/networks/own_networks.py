"""Networks as users write them."""

import inspect

import numpy as np

from fastrl.graphs.library import tf

FREQUENCIES = np.random.default_rng(0).standard_normal((5, 9)).astype(np.float32)


def plain(layers, observation):
    x = tf.tanh(layers.dense("l0", observation, 64))
    return tf.tanh(layers.dense("l1", x, 64))


def mixed_chain(layers, observation):
    x = tf.nn.relu(layers.layer_norm("norm", layers.dense("a", observation, 33)))
    x = tf.nn.elu(layers.dense("b", layers.dense("narrow", x, 3), 70))
    return tf.nn.leaky_relu(layers.dense("out", x, 5))


def residual(layers, observation):
    x = layers.dense("in", observation, 16)
    return x + layers.dense("skip", tf.nn.relu(x), 16) * layers.weight("gate", (16,), init=1.0)


def fourier(layers, observation):
    phases = tf.matmul(observation, FREQUENCIES)
    x = layers.layer_norm("norm", tf.concat([tf.sin(phases), tf.cos(phases), observation], axis=1))
    return tf.nn.silu(layers.dense("a", x, 70)) * tf.nn.gelu(layers.dense("a", -x, 70, reuse=True))


def attention(layers, observation):
    tokens = tf.tanh(layers.dense("embed", observation[:, :, None], 6)) + layers.weight("places", (5, 6), std=0.5)
    scores = tf.matmul(layers.dense("query", tokens, 4), layers.dense("key", tokens, 4), transpose_b=True)
    return tf.reduce_max(tf.matmul(tf.nn.softmax(scores), tokens), axis=1)


def weightless(layers, observation):
    return tf.concat([observation, tf.square(observation[:, ::-1])], axis=1)


def convolutional(layers, image):
    x = tf.nn.relu(layers.conv("first", image, 5, 3, padding="same"))
    x = tf.nn.max_pool2d(x, 3, 2, "SAME")
    x = tf.nn.avg_pool2d(x + layers.conv("second", x, 5, 2, padding="same"), 2, 1, "SAME")
    x = tf.nn.relu(layers.conv("third", x, 4, 2, 2))
    return tf.tanh(layers.dense("flat", tf.reshape(x, [x.shape[0], -1]), 8))


def blames(error, function):
    """Whether the message names the function's line that is marked "# here"."""
    lines, first = inspect.getsourcelines(function)
    (index,) = (i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return f"{function.__code__.co_filename}, line {first + index}: {lines[index].strip()}" in str(error)

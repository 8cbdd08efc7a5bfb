"""The kernel's networks as differentiable graphs."""

import math
from typing import Any, NamedTuple

from fastrl._ext.network import LEAK, NORM_EPSILON
from fastrl.graphs.runtime import tf
from fastrl.networks.encoder import Encoder
from fastrl.networks.spec import NetworkSpec

Tensor = Any
Weights = dict[str, Tensor]

_ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu, "elu": tf.nn.elu, "lrelu": lambda x: tf.nn.leaky_relu(x, LEAK)}
# ReLU has no slope at 0, so without this, zero inputs and zero biases would leave every unit dead for good.
_NUDGE = 1e-30


def unflatten(spec: NetworkSpec, flat: Tensor) -> Weights:
    parts = tf.split(flat, [math.prod(shape) for shape in spec.shapes.values()])
    return {name: tf.reshape(part, shape) for (name, shape), part in zip(spec.shapes.items(), parts, strict=True)}


def scale_inputs(observations: Tensor, shift: Tensor, scale: Tensor, clip: Tensor) -> Tensor:
    return tf.clip_by_value((tf.cast(observations, tf.float32) - shift) * scale, -clip, clip)


class Past(NamedTuple):
    """For rows that are interleaved sequences, time first: where each sequence's memory comes from."""

    starts: Tensor  # (time, sequences), above 0 where a row does not follow the one before; the first never does
    memories: Tensor  # (rows, memory size), read at those rows
    # Writes the steps out one by one. XLA compiles a loop's second derivative anew at every call.
    unrolled: bool = False


def _affine(weights: Weights, name: str, x: Tensor) -> Tensor:
    return tf.matmul(x, weights[f"{name}/w"]) + weights[f"{name}/b"]


def _activate(spec: NetworkSpec, x: Tensor, bias: Tensor) -> Tensor:
    """In the form that oneDNN fuses with the product before it."""
    return _ACTIVATIONS[spec.activation](tf.nn.bias_add(x, bias + _NUDGE if spec.activation == "relu" else bias))


def _dense(spec: NetworkSpec, weights: Weights, name: str, x: Tensor) -> Tensor:
    if not spec.layer_norm:
        return _activate(spec, tf.matmul(x, weights[f"{name}/w"]), weights[f"{name}/b"])
    x = _affine(weights, name, x)
    x -= tf.reduce_mean(x, axis=-1, keepdims=True)
    x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True) + NORM_EPSILON)
    return _activate(spec, x * weights[f"{name}/gain"], weights[f"{name}/shift"])


def _encode(spec: NetworkSpec, encoder: Encoder, weights: Weights, pixels: Tensor) -> Tensor:
    x = tf.reshape(pixels, [-1, *encoder.shapes[0]])
    for i, (_, _, stride) in enumerate(encoder.convolutions):
        x = _activate(spec, tf.nn.conv2d(x, weights[f"conv{i}/w"], stride, "VALID"), weights[f"conv{i}/b"])
    return tf.reshape(x, [-1, math.prod(encoder.shapes[-1])])


def _gru(weights: Weights, x: Tensor, memory: Tensor) -> Tensor:
    x, h = tf.split(x, 3, axis=1), tf.split(_affine(weights, "gru_state", memory), 3, axis=1)
    candidate = tf.tanh(x[2] + tf.sigmoid(x[0] + h[0]) * h[2])
    return candidate + tf.sigmoid(x[1] + h[1]) * (memory - candidate)


def _lstm(weights: Weights, x: Tensor, memory: Tensor) -> Tensor:
    h, c = tf.split(memory, 2, axis=1)
    admit, keep, candidate, show = tf.split(x + _affine(weights, "lstm_state", h), 4, axis=1)
    c = tf.sigmoid(keep) * c + tf.sigmoid(admit) * tf.tanh(candidate)
    return tf.concat([tf.sigmoid(show) * tf.tanh(c), c], axis=1)


def _unroll(spec: NetworkSpec, weights: Weights, x: Tensor, past: Past) -> Tensor:
    (length, width), cell = past.starts.shape, _gru if spec.recurrent == "gru" else _lstm
    inputs = tf.reshape(_affine(weights, f"{spec.recurrent}_input", x), [length, width, -1])
    stored = tf.reshape(past.memories, [length, width, spec.memory_size])
    if past.unrolled:
        states = [stored[0]]
        for step, starts, memories in zip(*map(tf.unstack, (inputs, past.starts, stored)), strict=True):
            states.append(cell(weights, step, tf.where(starts[:, None] > 0, memories, states[-1])))
        return tf.concat(states[1:], axis=0)[:, : spec.recurrent_size]
    # A TensorArray's gradient takes one slice at a step, where that of indexing would add up whole arrays.
    steps = tf.TensorArray(x.dtype, length, element_shape=inputs.shape[1:]).unstack(inputs)

    def advance(t: Tensor, memory: Tensor, results: Any) -> tuple[Tensor, Tensor, Any]:
        restarts, restored = tf.stop_gradient(past.starts[t][:, None]) > 0, tf.stop_gradient(stored[t])
        memory = cell(weights, steps.read(t), tf.where(restarts, restored, memory))
        return t + 1, memory, results.write(t, memory)

    start = tf.constant(0), stored[0], tf.TensorArray(x.dtype, length, element_shape=stored.shape[1:])
    results = tf.while_loop(lambda t, *_: t < length, advance, start, maximum_iterations=length)[2]
    return tf.reshape(results.stack(), [length * width, spec.memory_size])[:, : spec.recurrent_size]


def forward(spec: NetworkSpec, weights: Weights, x: Tensor, past: Past | None = None) -> Tensor:
    """The outputs for rows of scaled inputs. A recurrent network needs their `past`."""
    join_after, others = None, None
    if encoder := spec.encoder:
        join_after, others = encoder.join_after, x[:, encoder.pixels :]
        x = _encode(spec, encoder, weights, x[:, : encoder.pixels])
    for depth in range(len(spec.hidden) + 1):
        if depth == join_after:
            x = tf.concat([x, others], axis=1)
        if depth < len(spec.hidden):
            x = _dense(spec, weights, f"l{depth}", x)
    if spec.recurrent:
        assert past is not None
        x = _unroll(spec, weights, x, past)
    return _affine(weights, "out", x)

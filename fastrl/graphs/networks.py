"""The kernel's networks as differentiable graphs."""

import math
from typing import Any

from fastrl._ext.network import LEAK, NORM_EPSILON
from fastrl.graphs.runtime import tf
from fastrl.policies.network import NetworkSpec

Tensor = Any
Weights = dict[str, Tensor]

_ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu, "elu": tf.nn.elu, "lrelu": lambda x: tf.nn.leaky_relu(x, LEAK)}


def unflatten(spec: NetworkSpec, flat: Tensor) -> Weights:
    parts = tf.split(flat, [math.prod(shape) for shape in spec.shapes.values()])
    return {name: tf.reshape(part, shape) for (name, shape), part in zip(spec.shapes.items(), parts, strict=True)}


def scale_inputs(observations: Tensor, shift: Tensor, scale: Tensor, clip: Tensor) -> Tensor:
    return tf.clip_by_value((tf.cast(observations, tf.float32) - shift) * scale, -clip, clip)


def forward(spec: NetworkSpec, weights: Weights, x: Tensor) -> Tensor:
    for name in spec.layer_names:
        x = tf.matmul(x, weights[f"{name}/w"]) + weights[f"{name}/b"]
        if f"{name}/gain" in weights:
            x -= tf.reduce_mean(x, axis=-1, keepdims=True)
            x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True) + NORM_EPSILON)
            x = x * weights[f"{name}/gain"] + weights[f"{name}/shift"]
        if name != "out":
            x = _ACTIVATIONS[spec.activation](x)
    return x

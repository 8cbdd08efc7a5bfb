"""The kernel's networks as differentiable graphs."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastrl._ext.dense import LEAK
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.loops import recur
from fastrl.networks.encoder import Encoder, Stage
from fastrl.networks.layers import NUDGE, standardised
from fastrl.networks.pairs import PairNetwork
from fastrl.networks.spec import InputScaling, NetworkSpec

Weights = dict[str, Tensor]

_ACTIVATIONS = {
    "tanh": lambda x: tf.tanh(x),
    "relu": lambda x: tf.nn.relu(x),
    "elu": lambda x: tf.nn.elu(x),
    "lrelu": lambda x: tf.nn.leaky_relu(x, LEAK),
}


def unflatten(spec: NetworkSpec, flat: Tensor) -> Weights:
    parts = tf.split(flat, [math.prod(shape) for shape in spec.shapes.values()])
    return {name: tf.reshape(part, shape) for (name, shape), part in zip(spec.shapes.items(), parts, strict=True)}


def scale_inputs(observations: Tensor, scaling: InputScaling) -> Tensor:
    shift, scale, clip = scaling
    return tf.clip_by_value((tf.cast(observations, tf.float32) - shift) * scale, -clip, clip)


class Past(NamedTuple):
    """For rows that are interleaved sequences, time first: where each sequence's memory comes from."""

    starts: Tensor  # (time, sequences), above 0 where a row does not follow the one before; the first never does
    memories: Tensor  # (rows, memory size), read at those rows
    burn_in: int = 0  # The first that many times only advance the memory: they have no outputs and no gradient.


def _product(x: Tensor | tuple[Tensor, ...], matrix: Tensor) -> Tensor:
    """A tuple stands for its parts side by side. Keeping them apart spares the gradients of those that need none."""
    if not isinstance(x, tuple):
        return tf.matmul(x, matrix)
    blocks = tf.split(matrix, [part.shape[1] for part in x])
    return tf.add_n([tf.matmul(part, block) for part, block in zip(x, blocks, strict=True)])


def _affine(weights: Weights, name: str, x: Tensor) -> Tensor:
    return _product(x, weights[f"{name}/w"]) + weights[f"{name}/b"]


def _activate(spec: NetworkSpec, x: Tensor, bias: Tensor) -> Tensor:
    """In the form that oneDNN fuses with the product before it."""
    return _ACTIVATIONS[spec.activation](tf.nn.bias_add(x, bias + NUDGE if spec.activation == "relu" else bias))


def _normalised(spec: NetworkSpec, weights: Weights, name: str, x: Tensor) -> Tensor:
    return _activate(spec, standardised(x) * weights[f"{name}/gain"], weights[f"{name}/shift"])


def _dense(spec: NetworkSpec, weights: Weights, name: str, x: Tensor) -> Tensor:
    if not spec.layer_norm:
        return _activate(spec, _product(x, weights[f"{name}/w"]), weights[f"{name}/b"])
    return _normalised(spec, weights, name, _affine(weights, name, x))


def _convolve(spec: NetworkSpec, weights: Weights, stage: Stage, normalised: bool, x: Tensor) -> Tensor:
    name = stage.name
    x = tf.reshape(x, [-1, *stage.inputs])
    if stage.padded != stage.inputs:
        x = tf.pad(x, [(0, 0), *stage.margins, (0, 0)])
    x = tf.nn.conv2d(x, weights[f"{name}/w"], stage.stride, "VALID")
    if not normalised:
        return _activate(spec, x, weights[f"{name}/b"])
    # TensorFlow broadcasts much faster over two axes than over four.
    places = tf.reshape(tf.nn.bias_add(x, weights[f"{name}/b"]), [-1, stage.filters])
    return _normalised(spec, weights, name, places)


def _encode(spec: NetworkSpec, encoder: Encoder, weights: Weights, pixels: Tensor) -> Tensor:
    if not encoder.convolutions:
        return pixels
    images = tf.split(pixels, list(map(math.prod, encoder.images)), axis=1) if encoder.images[1:] else [pixels]
    features = []
    for x, tower in zip(images, encoder.towers, strict=True):
        for stage in tower:
            x = _convolve(spec, weights, stage, encoder.normalised, x)
        features.append(tf.reshape(x, [-1, math.prod(tower[-1].outputs)]))
    return tf.concat(features, axis=1)


def _gru(weights: Weights, x: Tensor, memory: Tensor) -> Tensor:
    x_reset, x_update, x_candidate = tf.split(x, 3, axis=1)
    h_reset, h_update, h_candidate = tf.split(_affine(weights, "gru_state", memory), 3, axis=1)
    candidate = tf.tanh(x_candidate + tf.sigmoid(x_reset + h_reset) * h_candidate)
    return candidate + tf.sigmoid(x_update + h_update) * (memory - candidate)


def _lstm(weights: Weights, x: Tensor, memory: Tensor) -> Tensor:
    h, c = tf.split(memory, 2, axis=1)
    admit, keep, candidate, show = tf.split(x + _affine(weights, "lstm_state", h), 4, axis=1)
    c = tf.sigmoid(keep) * c + tf.sigmoid(admit) * tf.tanh(candidate)
    return tf.concat([tf.sigmoid(show) * tf.tanh(c), c], axis=1)


def _recur(spec: NetworkSpec, weights: Weights, x: Tensor, past: Past) -> Tensor:
    length, width = past.starts.shape
    cell = _gru if spec.recurrent == "gru" else _lstm
    inputs = tf.reshape(_affine(weights, f"{spec.recurrent}_input", x), [length, width, -1])
    stored = tf.reshape(past.memories, [length, width, spec.memory_size])

    def advance(memory: Tensor, x: Tensor, starts: Tensor, stored: Tensor) -> Tensor:
        return cell(weights, x, tf.where(starts[:, None] > 0, stored, memory))

    first = stored[0]
    starts = past.starts
    if burn_in := past.burn_in:
        first = tf.stop_gradient(recur(advance, first, inputs[:burn_in], (starts[:burn_in], stored[:burn_in]))[-width:])
        inputs, starts, stored = (each[burn_in:] for each in (inputs, starts, stored))
    return recur(advance, first, inputs, (starts, stored))[:, : spec.recurrent_size]


def features(spec: NetworkSpec, weights: Weights, x: Tensor, past: Past | None = None) -> Tensor:
    """What the output layer reads, for rows of scaled inputs. A recurrent network needs their `past`."""
    if spec.spans:
        x = tf.concat([x[:, start:stop] for start, stop in spec.spans], axis=1)
    join_after = others = None
    if torso := spec.torso:
        assert torso.source, "an agent asks for the function of a stored network"
        if torso.inputs < spec.seen:
            join_after = 0
            others = x[:, torso.inputs :]
            x = x[:, : torso.inputs]
        x = torso.source.graph(weights, x)
    elif encoder := spec.encoder:
        join_after = encoder.join_after
        others = x[:, encoder.pixels :]
        x = _encode(spec, encoder, weights, x[:, : encoder.pixels])
    for depth in range(len(spec.hidden) + 1):
        if depth == join_after:
            x = tf.concat([x, others], axis=1)
        if depth < len(spec.hidden):
            x = _dense(spec, weights, spec.hidden_name(depth), x)
    if spec.recurrent:
        assert past is not None
        x = _recur(spec, weights, x, past)
    return x


def forward(spec: NetworkSpec, weights: Weights, x: Tensor, past: Past | None = None) -> Tensor:
    """The outputs for such rows. A network of dense layers alone also takes them as a tuple of blocks of columns."""
    return _affine(weights, "out", features(spec, weights, x, past))


def pair_scores(network: PairNetwork, weights: Tensor, x: Tensor, dropout: Callable[[Tensor], Tensor]) -> Tensor:
    """A score for each row of an observation and an action. `dropout` is applied to every hidden layer."""

    def layers(spec: NetworkSpec, own: Tensor, x: Tensor, ends_hidden: bool) -> Tensor:
        named = unflatten(spec, own)
        dense = spec.layer_names
        if encoder := spec.encoder:
            x = tf.concat([_encode(spec, encoder, named, x[:, : encoder.pixels]), x[:, encoder.pixels :]], axis=1)
            dense = dense[len(encoder.stages) :]
        for name in dense:
            x = _affine(named, name, x)
            if ends_hidden or name != "out":
                x = dropout(tf.maximum(x, 0.0))
        return x

    *own, joint = tf.split(weights, network.sizes)
    if any(network.branches):
        halves = zip(network.branches, own, tf.split(x, network.inputs, axis=1), strict=True)
        x = tf.concat([layers(branch, part, half, True) if branch else half for branch, part, half in halves], axis=1)
    return layers(network.joint, joint, x, False)[:, 0]

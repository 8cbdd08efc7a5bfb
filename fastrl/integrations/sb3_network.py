"""Imported layers as the network of a Policy: built-in layers where those can express them, and else a function."""

import itertools
import math

import numpy as np

from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor, tf
from fastrl.integrations.sb3_layers import (
    Activation,
    Branch,
    ClippedMean,
    Convolution,
    Dense,
    Flatten,
    Layer,
    clipping,
    refusal,
)
from fastrl.integrations.sb3_observations import Observations, Part
from fastrl.networks.layers import Layers
from fastrl.policies.readings import Reading


def _has_convolutions(branch: Branch) -> bool:
    return any(isinstance(layer, Convolution) for layer in branch.layers)


def _rearranged(layers: list[Layer], order: np.ndarray, shape: tuple[int, ...]) -> tuple[list[Layer], np.ndarray]:
    """The layers for inputs of that `shape`, of which ours lie at `order` in the model's. Also the outputs' order.

    PyTorch keeps the channels of an image first, and fastrl last, so the rows of the next dense layer move.
    """
    moved: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Flatten):
            shape = (len(order),)
            continue
        if isinstance(layer, Convolution):
            size = len(layer.matrix)
            shape = len(layer.bias), *((side + 2 * layer.padding - size) // layer.stride + 1 for side in shape[1:])
            order = np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()
        elif isinstance(layer, Dense | ClippedMean):
            if len(shape) > 1:
                raise refusal(f"a Linear layer on inputs of the shape {shape}, which no Flatten precedes")
            kept = order + len(layer.bias) if isinstance(layer, ClippedMean) else order[:0]
            layer = layer._replace(matrix=layer.matrix[order])
            order = np.concatenate([np.arange(len(layer.bias)), kept])
            shape = (len(order),)
        moved.append(layer)
    return moved, order


def _applied(layers: Layers, name: str, chain: list[Layer], x: Tensor) -> Tensor:
    names = (f"{name}{index}" for index in itertools.count())
    for layer in chain:
        if isinstance(layer, Activation):
            x = layer.function(x)
        elif isinstance(layer, Convolution):
            margin = layer.padding, layer.padding
            x = tf.pad(x, [(0, 0), margin, margin, (0, 0)]) if layer.padding else x
            x = layers.conv(next(names), x, len(layer.bias), len(layer.matrix), layer.stride)
        elif isinstance(layer, Dense):
            x = layers.dense(next(names), _flat(x), len(layer.bias))
        elif isinstance(layer, ClippedMean):
            mean = layers.dense(next(names), x, len(layer.bias))
            x = tf.concat([tf.clip_by_value(mean, -layer.limit, layer.limit), x], axis=1)
    return _flat(x)


def _flat(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, math.prod(x.shape[1:])])


class Network:
    """The `branches`, the `joint` layers that follow them, and the output layer, for the environment's observations."""

    def __init__(self, observations: Observations, branches: list[Branch], joint: list[Layer], output: Dense) -> None:
        parts = observations.parts
        self._parts = parts
        self._images = [key for key in parts if any(each.key == key and _has_convolutions(each) for each in branches)]
        for branch in (each for each in branches if each.key in self._images):
            if parts[branch.key].statistics:
                raise refusal(
                    "convolutions on images that VecNormalize scales, since that gives each pixel its own mean"
                )
            if not _has_convolutions(branch):
                raise refusal(f"a features extractor that reads {branch.key!r} both with and without convolutions")
        # A policy's inputs start with its images.
        self._keys = sorted(parts, key=lambda key: key not in self._images)

        # A policy clips all its inputs or none. Where that would be wrong, the network clips those that need it.
        clip = observations.clip
        clips_all = all(part.statistics or part.stays_within(clip) for part in parts.values())
        self.clip = clip if clips_all and math.isfinite(clip) else None
        arranged = []
        start = 0
        for key, layers in branches:
            part = parts[key]
            first: list[Layer] = [clipping(-clip, clip)] if part.statistics and not clips_all else []
            layers, order = _rearranged(first + layers, part.order, part.model_shape)
            arranged.append((Branch(key, layers), start + order))
            start += len(order)
        arranged.sort(key=lambda pair: self._keys.index(pair[0].key))
        self._branches = [branch for branch, _ in arranged]
        order = np.concatenate([order for _, order in arranged])
        *self._joint, self._output = _rearranged([*joint, output], order, order.shape)[0]

    @property
    def _hidden_layers(self) -> list[Layer]:
        return [*(layer for branch in self._branches for layer in branch.layers), *self._joint]

    @property
    def inputs(self) -> list[Part]:
        return [self._parts[key] for key in self._keys]

    @property
    def weights(self) -> list[np.ndarray]:
        """In the order of a policy's flat vector."""
        layers = [*self._hidden_layers, self._output]
        weighted = [layer for layer in layers if not isinstance(layer, Activation | Flatten)]
        return [array.ravel() for layer in weighted for array in (layer.matrix, layer.bias)]

    def function(self, layers: Layers, observation: Tensor) -> Tensor:
        """As the setting `network` takes it."""
        features = [
            _applied(layers, f"branch{index}_", chain, layers.part("observation" if key is None else key))
            for index, (key, chain) in enumerate(self._branches)
        ]
        return _applied(layers, "hidden", self._joint, tf.concat(features, axis=1))

    def _built_in(self) -> Tree | None:
        """These have one activation after every layer, and only one image may pass layers before the rest joins it."""
        first, *others = self._branches
        if [branch.key for branch in self._branches] != self._keys or any(branch.layers for branch in others):
            return None
        if others and first.layers and not self._images:
            return None
        layers = self._hidden_layers
        convolutions = [layer for layer in layers[::2] if isinstance(layer, Convolution)]
        hidden = [layer for layer in layers[::2] if isinstance(layer, Dense)]
        names = [layer.built_in for layer in layers[1::2] if isinstance(layer, Activation) and layer.built_in]
        pairs = len(layers) / 2
        if len(convolutions) + len(hidden) != pairs or len(names) != pairs or len(set(names)) > 1:
            return None
        if len(first.layers) % 2:  # Its last activation would reach the other parts too.
            return None
        return {
            "hidden": tuple(len(layer.bias) for layer in hidden),
            "activation": names[0] if names else "tanh",
            "convolutions": [(len(c.bias), len(c.matrix), c.stride, c.padding) for c in convolutions] or None,
            "join_after": len(first.layers) // 2 - len(convolutions) if others else 0,
        }

    def arguments(self) -> Tree:
        """Those of a Policy."""
        places = list(self._parts)
        images = [self._parts[key] for key in self._images]
        readings = [Reading(places.index(part.key), part.channels_first, (part.divisor,)) for part in images]
        return {"images": readings, **(self._built_in() or {"network": self.function})}

"""The forward pass of a network, as a graph."""

import math

import numpy as np

from fastrl._ext.dense import LEAK, NORM_EPSILON
from fastrl.export.graph import Convolution, Tensor, apply, clip, constant, flat, join, reduce
from fastrl.export.programs import played
from fastrl.networks.encoder import Encoder, Stage
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.networks.torso import Torso


def scaled(inputs: Tensor, scaling: InputScaling) -> Tensor:
    centred = inputs - constant(scaling.shift, "observation mean")
    return clip(centred * constant(scaling.scale, "1 / observation std"), -scaling.clip, scaling.clip)


def _activated(activation: str | None, x: Tensor) -> Tensor:
    if activation == "lrelu":
        return apply("maximum", x, x * LEAK)
    return apply(activation, x) if activation else x


def _mean(x: Tensor) -> Tensor:
    return reduce("sum", x) / x.shape[-1]


def _standardised(x: Tensor) -> Tensor:
    centred = x - _mean(x)
    return centred / apply("sqrt", _mean(centred * centred) + NORM_EPSILON)


class Network:
    """A spec with its weights."""

    def __init__(self, spec: NetworkSpec, weights: np.ndarray) -> None:
        self._spec = spec
        self._arrays = spec.named(weights)
        for name, array in self._arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"cannot export a policy whose weights {name!r} are NaN or infinite")

    def __call__(self, inputs: Tensor, memory: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """From scaled inputs: the outputs, and the parts of any next memory."""
        x = self._hidden(inputs[self._spec.columns])
        if not self._spec.recurrent:
            return self._affine("out", x), []
        assert memory is not None
        remembered = self._gru(x, memory) if self._spec.recurrent == "gru" else self._lstm(x, memory)
        return self._affine("out", remembered[0]), remembered

    def _weights(self, name: str) -> Tensor:
        return constant(self._arrays[name], name)

    def _affine(self, name: str, x: Tensor) -> Tensor:
        return x @ self._weights(f"{name}/w") + self._weights(f"{name}/b")

    def _finished(self, name: str, x: Tensor, normalised: bool) -> Tensor:
        if normalised:
            x = _standardised(x) * self._weights(f"{name}/gain") + self._weights(f"{name}/shift")
        return _activated(self._spec.activation, x)

    def _hidden(self, inputs: Tensor) -> Tensor:
        spec = self._spec
        x = inputs
        others = inputs[:0]
        join_after = 0
        if torso := spec.torso:
            x = self._torso(torso, inputs[: torso.inputs])
            others = inputs[torso.inputs :]
        elif encoder := spec.encoder:
            x = self._encoded(encoder, inputs[: encoder.pixels])
            others = inputs[encoder.pixels :]
            join_after = encoder.join_after
        for depth in range(len(spec.hidden) + 1):
            if depth == join_after:
                x = join([x, others])
            if depth < len(spec.hidden):
                name = spec.hidden_name(depth)
                x = self._finished(name, self._affine(name, x), spec.layer_norm)
        return x

    def _torso(self, torso: Torso, x: Tensor) -> Tensor:
        if torso.program:
            return played(torso.program, [self._weights(name) for name, _ in torso.shapes], x)
        # A chain's arrays are known by their order, since a layer norm has a name of its own.
        arrays = (self._weights(name) for name, _ in torso.shapes)
        for layer in torso.chain or ():
            x = x @ next(arrays) + next(arrays)
            if layer.normalised:
                x = _standardised(x) * next(arrays) + next(arrays)
            x = _activated(layer.activation, x)
        return x

    def _encoded(self, encoder: Encoder, pixels: Tensor) -> Tensor:
        features = []
        start = 0
        for shape, tower in zip(encoder.images, encoder.towers, strict=True):
            x = pixels[start : start + math.prod(shape)].reshape(*shape)
            start += x.size
            for stage in tower:
                x = self._finished(stage.name, self._convolved(stage, x), encoder.normalised)
            features.append(flat(x))
        return join(features)

    def _convolved(self, stage: Stage, image: Tensor) -> Tensor:
        operands = image, self._weights(f"{stage.name}/w")
        sums = Convolution(stage.outputs, operands, stage.stride, stage.margins).whole()
        return sums + self._weights(f"{stage.name}/b")

    def _gru(self, x: Tensor, memory: Tensor) -> list[Tensor]:
        x_reset, x_update, x_candidate = self._affine("gru_input", x).split(3)
        h_reset, h_update, h_candidate = self._affine("gru_state", memory).split(3)
        candidate = apply("tanh", x_candidate + apply("sigmoid", x_reset + h_reset) * h_candidate)
        return [candidate + apply("sigmoid", x_update + h_update) * (memory - candidate)]

    def _lstm(self, x: Tensor, memory: Tensor) -> list[Tensor]:
        h, c = memory.split(2)
        admit, keep, candidate, show = (self._affine("lstm_input", x) + self._affine("lstm_state", h)).split(4)
        c = apply("sigmoid", keep) * c + apply("sigmoid", admit) * apply("tanh", candidate)
        return [apply("sigmoid", show) * apply("tanh", c), c]

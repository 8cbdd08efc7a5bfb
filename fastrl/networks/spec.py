"""A network is a spec plus one flat float32 vector. The kernel and the TensorFlow graph both read that pair."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros, frozen
from fastrl._base.threads import run_on_threads, worthwhile_threads
from fastrl._ext import convolution, dense, groups
from fastrl._ext import network as kernels
from fastrl._ext.network import Trace
from fastrl.graphs.player.rows import WEIGHTS_OVERHANG
from fastrl.networks.encoder import Encoder, Stage
from fastrl.networks.torso import ACTIVATIONS as ACTIVATIONS
from fastrl.networks.torso import Torso

CELLS = {"gru": kernels.GRU, "lstm": kernels.LSTM}
_GATES = {"gru": 3, "lstm": 4}
MAX_LAYERS = 64
# The start and the stop of each of several runs of columns.
Spans = tuple[tuple[int, int], ...]
_SEATS = np.arange(groups.SEATS, dtype=np.uint32)


def check_hidden(name: str, hidden: object) -> tuple[int, ...]:
    if not isinstance(hidden, Iterable) or isinstance(hidden, str):
        raise TypeError(f"{name} must be a sequence of layer sizes such as (64, 64), got {hidden!r}")
    sizes = tuple(checks.integer(f"each size in {name}", size, 1) for size in hidden)
    if len(sizes) > MAX_LAYERS:
        raise ValueError(f"{name} must have at most {MAX_LAYERS} layers, got {len(sizes)}")
    return sizes


class InputScaling(NamedTuple):
    """A network sees clip((observation - shift) * scale, +-clip)."""

    shift: np.ndarray
    scale: np.ndarray
    clip: float

    @classmethod
    def identity(cls, size: int) -> "InputScaling":
        return cls(frozen(np.zeros(size), np.float32), frozen(np.ones(size), np.float32), math.inf)


class Layer(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of W, whose last axis is the outputs
    activated: bool = False
    normalised: bool = False


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """Layers f(x W + b), or f(gain * standardised(x W + b) + shift) with layer_norm.

    In order: a user's `torso` or any convolutions of an `encoder`, the hidden layers, any recurrent cell, and the
    output layer. The inputs that a torso does not take join its features.
    The flat vector holds W (row-major), b and any gain and shift, layer by layer, then any log_std.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    activation: str
    log_stds: int = 0
    layer_norm: bool = False
    encoder: Encoder | None = None
    recurrent: str | None = None
    recurrent_size: int = 0
    value_head: bool = False  # whether the last of the outputs is a value
    torso: Torso | None = None
    spans: Spans | None = None  # of the inputs that it sees, in that order; None means all

    def __post_init__(self) -> None:
        if self.encoder and self.encoder.join_after > len(self.hidden):
            raise ValueError(f"join_after={self.encoder.join_after} is more than the layers of {self.hidden}")
        if self.torso and self.encoder and (self.encoder.convolutions or self.encoder.join_after):
            raise ValueError("network replaces convolutions and join_after; use layers.conv inside it")
        if self.torso and self.torso.inputs > self.seen:
            raise ValueError(f"the network takes {self.torso.inputs} inputs, but an observation has {self.seen}")
        own = {"log_std", *(layer.name for layer in self.layers)}
        if taken := [name for name, _ in (self.torso.shapes if self.torso else ()) if name.partition("/")[0] in own]:
            raise ValueError(f"the network's weights {taken[0]!r:.80} have the name of a layer that follows it")
        size = max(self.size, math.prod(self._work_shape))
        checks.fits_in_memory(f"a network with hidden={self.hidden} and {self.inputs} inputs", 32 * size)

    def __getstate__(self) -> dict[str, object]:
        """Without what is cached, which may hold addresses in this process."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def seen(self) -> int:
        """How many of the inputs it sees."""
        return self.inputs if self.spans is None else sum(stop - start for start, stop in self.spans)

    @property
    def columns(self) -> np.ndarray:
        """The inputs that it sees."""
        return np.concatenate([np.arange(*span) for span in self.spans or [(0, self.inputs)]])

    @property
    def _leading(self) -> int:
        return self.torso.inputs if self.torso else self.encoder.pixels if self.encoder else 0

    @property
    def memory_size(self) -> int:
        """The length of the recurrent state: h, and for an LSTM then c."""
        return {None: 0, "gru": 1, "lstm": 2}[self.recurrent] * self.recurrent_size

    @property
    def convolutional(self) -> bool:
        return self.torso.convolutional if self.torso else bool(self.encoder and self.encoder.convolutions)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """Those after any torso."""
        layers = []
        encoder = self.encoder
        width = 0
        join_after = 0
        if self.torso:
            width = self.torso.features
        elif encoder:
            for stage in encoder.stages:
                shape = stage.size, stage.size, stage.inputs[2], stage.filters
                layers.append(Layer(stage.name, shape, True, encoder.normalised))
            width = encoder.features
            join_after = encoder.join_after
        widths = [width, *self.hidden]
        widths[join_after] += self.seen - self._leading
        for i, size in enumerate(self.hidden):
            layers.append(Layer(self.hidden_name(i), (widths[i], size), True, self.layer_norm))
        width = widths[-1]
        if cell := self.recurrent:
            gates = _GATES[cell] * self.recurrent_size
            inputs = width
            width = self.recurrent_size
            layers += [Layer(f"{cell}_input", (inputs, gates)), Layer(f"{cell}_state", (width, gates))]
        return [*layers, Layer("out", (width, self.outputs))]

    def hidden_name(self, index: int) -> str:
        return f"joint{index}" if self.torso else f"l{index}"

    @property
    def layer_names(self) -> list[str]:
        """With those of any torso."""
        return [*(self.torso.layer_names if self.torso else ()), *(layer.name for layer in self.layers)]

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = dict(self.torso.shapes if self.torso else ())
        for name, shape, _, normalised in self.layers:
            shapes |= {f"{name}/w": shape, f"{name}/b": shape[-1:]}
            if normalised:
                shapes |= {f"{name}/gain": shape[-1:], f"{name}/shift": shape[-1:]}
        return shapes | ({"log_std": (self.log_stds,)} if self.log_stds else {})

    @functools.cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @functools.cached_property
    def multiplications(self) -> int:
        """Roughly, in one forward pass."""
        if self.torso and self.torso.program:
            return self.size - self.torso.size + self.torso.program.operations
        stages = zip(self._stages, self.layers, strict=False)
        return self.size + sum(math.prod(stage.outputs[:2]) * math.prod(layer.shape) for stage, layer in stages)

    @property
    def _stages(self) -> list[Stage]:
        return self.encoder.stages if self.encoder else []

    @functools.cached_property
    def _widest(self) -> int:
        maps = (math.prod(shape) for stage in self._stages for shape in (stage.padded, stage.outputs))
        return max(*maps, self._leading, *(size for layer in self._kernel_layers for size in layer[:2]))

    @property
    def _kernel_layers(self) -> list[tuple[int, int, int, bool]]:
        function = {True: ACTIVATIONS[self.activation], False: dense.LINEAR}
        own = [(math.prod(shape[:-1]), shape[-1], function[active], norm) for _, shape, active, norm in self.layers]
        return [*(self.torso.kernel_layers if self.torso else ()), *own]

    @functools.cached_property
    def _layers(self) -> np.ndarray:
        if self.torso and self.torso.program:
            size = self.torso.size
            return dense.layer_table(self._kernel_layers, size, dense.padded(size + WEIGHTS_OVERHANG))
        return dense.layer_table(self._kernel_layers)

    @property
    def _has_extras(self) -> bool:
        torso = self.torso
        is_more_than_a_chain = torso and (torso.program or torso.inputs < self.seen)
        return bool(self.encoder or self.recurrent or self.spans or is_more_than_a_chain)

    @functools.cached_property
    def _extras(self) -> kernels.Extras | None:
        if not self._has_extras:
            return None
        encoder = self.encoder
        torso = self.torso
        rows = encoder.kernel_table() if encoder else []
        return kernels.Extras(
            columns=self.columns if self.spans else np.zeros(0, np.int64),
            leading=self._leading,
            program=torso.program.table() if torso and torso.program else np.zeros(0, np.int64),
            convolutions=np.array(rows, np.int64).reshape(-1, convolution.CONVOLUTION_COLUMNS),
            join=len(torso.chain or ()) if torso else len(rows) + (encoder.join_after if encoder else 0),
            cell=CELLS[self.recurrent] if self.recurrent else kernels.NO_CELL,
        )

    def named(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the flat vector."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float, log_std: float = 0.0, orthogonal: bool = False
    ) -> np.ndarray:
        """Gaussian columns of norm 1, or `orthogonal` matrices with a gain of sqrt(2) before an activation.

        The last layer has `output_gain`, and 1 for any value. Biases are 0, and 1 in an LSTM's forget gate.
        """
        flat = np.zeros(self.size, np.float32)
        parts = self.named(flat)
        if self.torso and self.torso.source:
            for (name, shape), (value, std, factor) in zip(self.torso.shapes, self.torso.source.starts, strict=True):
                if factor is None:
                    parts[name][...] = value + std * rng.standard_normal(shape) if std else value
                else:
                    size = math.prod(shape[:-1]), shape[-1]
                    gain = factor * (math.sqrt(2) if orthogonal else 1.0)
                    parts[name][:] = _random_matrix(rng, size, gain, orthogonal).reshape(shape)
        for name, shape, activated, normalised in self.layers:
            matrix = parts[f"{name}/w"].reshape(-1, shape[-1])
            if name == "out" and self.value_head:
                value = matrix[:, -1:]
                matrix = matrix[:, :-1]
                value[:] = _random_matrix(rng, value.shape, 1.0, orthogonal)
            gain = output_gain if name == "out" else math.sqrt(2) if orthogonal and activated else 1.0
            matrix[:] = _random_matrix(rng, matrix.shape, gain, orthogonal)
            if normalised:
                parts[f"{name}/gain"][:] = 1.0
        if self.recurrent == "lstm":
            parts["lstm_input/b"][self.recurrent_size : 2 * self.recurrent_size] = 1.0
        if self.log_stds:
            parts["log_std"][:] = log_std
        return flat

    def for_kernel(self, scaling: InputScaling) -> kernels.Network:
        return kernels.Network(self._layers, *scaling, self._extras)

    @functools.cached_property
    def _work_shape(self) -> tuple[int, int]:
        if not self._has_extras:
            return 2, dense.padded(self._widest)
        # Pixels and gates start anywhere, so their vectors can reach beyond the padded end.
        width = dense.padded(self._widest) + dense.LANES
        arena_size = self.torso.program.arena_size if self.torso and self.torso.program else 0
        return kernels.ARENA + math.ceil(arena_size / width), width

    def new_work(self) -> np.ndarray:
        return aligned_zeros(self._work_shape, np.float32)

    def new_group_work(self) -> np.ndarray:
        """For rows that take the forward pass together."""
        return aligned_zeros((groups.SEATS, *self._work_shape), np.float32)

    def new_packed(self, rows: int) -> np.ndarray:
        length = dense.padded(int(self._layers[-1, dense.PACKED_START]) + self.log_stds)
        checks.fits_in_memory(f"{rows} copies of the network", 4 * rows * length)
        return aligned_zeros((rows, length), np.float32)

    def pack(self, flat: np.ndarray, into: np.ndarray, noise: np.ndarray | None = None, sigma: float = 0) -> None:
        """Lay out flat + sigma * noise for the kernel. Both are read-only float32 vectors."""
        dense.pack_weights(self._layers, flat, flat if noise is None else noise, np.float32(sigma), into)

    def predict(self, flat: np.ndarray, scaling: InputScaling, rows: np.ndarray, threads: int) -> np.ndarray:
        """The outputs for (n, inputs) rows, each without a past."""
        return self.trace(flat, scaling, rows, threads).outputs

    def trace(
        self,
        flat: np.ndarray,
        scaling: InputScaling,
        rows: np.ndarray,
        threads: int,
        memories: np.ndarray | None = None,
        follows: np.ndarray | None = None,
        hidden: bool = False,
    ) -> Trace:
        """A pass over (n, inputs) rows. Each starts from its row of `memories`, unless it `follows` the one before."""
        packed = self.new_packed(1)
        count = len(rows)
        self.pack(frozen(flat, np.float32), packed[0])
        widths = self.outputs, self.layers[-1].shape[0] * hidden, self.memory_size, self.memory_size
        trace = Trace(*(np.zeros((count, width), np.float32) for width in widths))
        if memories is not None:
            trace.memories[:] = memories
        parts = worthwhile_threads(threads, count, count * self.multiplications)
        chained = np.zeros(count, bool) if follows is None else follows
        network = self.for_kernel(scaling)
        ends = [count * part // parts for part in range(parts + 1)]
        if follows is not None:  # A chain of rows stays on one thread.
            starts = np.append(np.flatnonzero(~follows), count)
            ends[1:] = starts[starts.searchsorted(ends[1:])]

        def run(thread: int) -> None:
            share = slice(ends[thread], ends[thread + 1])
            part = Trace(*(array[share] for array in trace))
            if self._extras is None:
                groups.trace_dense_rows(network, packed, rows[share], self.new_group_work(), _SEATS, part)
            else:
                kernels.trace_rows(network, packed[0], rows[share], chained[share], self.new_work(), part)

        run_on_threads(run, parts)
        return trace


def act_alike(first: Torso | None, second: Torso | None) -> bool:
    """Whether they are one function of the same weights. Programs may differ between versions, so both are tried."""
    if first is None or second is None:
        return first is second
    if (first.inputs, first.features, first.shapes) != (second.inputs, second.features, second.shapes):
        return False
    specs = [NetworkSpec(torso.inputs, (), 1, "tanh", torso=torso) for torso in (first, second)]
    rng = np.random.default_rng(0)
    spreads = [np.full(shape, math.prod(shape[:-1]) ** -0.5) for shape in specs[0].shapes.values()]
    weights = rng.standard_normal(specs[0].size) * np.concatenate(spreads, axis=None)
    rows = rng.standard_normal((16, first.inputs), np.float32)
    scaling = InputScaling.identity(first.inputs)
    ours, theirs = (spec.trace(weights, scaling, rows, 1, hidden=True).hidden for spec in specs)
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)


def _random_matrix(rng: np.random.Generator, shape: tuple[int, ...], gain: float, orthogonal: bool) -> np.ndarray:
    draws = rng.standard_normal(shape)
    if not orthogonal:
        return draws * gain / np.linalg.norm(draws, axis=0)
    wide = shape[0] < shape[1]
    basis, triangle = np.linalg.qr(draws.T if wide else draws)
    basis *= gain * np.sign(np.diag(triangle))  # Otherwise the signs are not uniform.
    return basis.T if wide else basis

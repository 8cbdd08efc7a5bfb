"""A network is a spec plus one flat float32 vector. The kernel and the TensorFlow graph both read that pair."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros, frozen
from fastrl._base.threads import run_on_threads, worthwhile_threads
from fastrl._ext import network as kernels

ACTIVATIONS = {"tanh": kernels.TANH, "relu": kernels.RELU, "elu": kernels.ELU, "lrelu": kernels.LEAKY_RELU}
MAX_LAYERS = 64


def check_hidden(name: str, hidden: Any) -> tuple[int, ...]:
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


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """Layers f(x W + b), or f(gain * standardised(x W + b) + shift) with layer_norm.

    The flat vector holds W (row-major), b and any gain and shift, layer by layer, then any log_std.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    activation: str
    log_stds: int = 0
    layer_norm: bool = False

    def __post_init__(self) -> None:
        checks.fits_in_memory(f"a network with hidden={self.hidden} and {self.inputs} inputs", 32 * self.size)

    @property
    def layer_names(self) -> list[str]:
        return [*(f"l{i}" for i in range(len(self.hidden))), "out"]

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = (self.inputs, *self.hidden, self.outputs)
        shapes: dict[str, tuple[int, ...]] = {}
        for name, inputs, outputs in zip(self.layer_names, sizes, sizes[1:], strict=False):
            shapes |= {f"{name}/w": (inputs, outputs), f"{name}/b": (outputs,)}
            if self.layer_norm and name != "out":
                shapes |= {f"{name}/gain": (outputs,), f"{name}/shift": (outputs,)}
        return shapes | ({"log_std": (self.log_stds,)} if self.log_stds else {})

    @functools.cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @functools.cached_property
    def _layers(self) -> np.ndarray:
        return kernels.layer_table(
            [self.inputs, *self.hidden, self.outputs], ACTIVATIONS[self.activation], self.layer_norm
        )

    def named(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the flat vector."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def initial_weights(self, rng: np.random.Generator, output_gain: float, log_std: float = 0.0) -> np.ndarray:
        """Gaussian columns of norm 1, and of norm `output_gain` in the last layer; zero biases."""
        flat = np.zeros(self.size, np.float32)
        for name, part in self.named(flat).items():
            if name.endswith("/w"):
                draws = rng.standard_normal(part.shape)
                part[:] = draws * (output_gain if name == "out/w" else 1.0) / np.linalg.norm(draws, axis=0)
            elif name.endswith("/gain"):
                part[:] = 1.0
            elif name == "log_std":
                part[:] = log_std
        return flat

    def for_kernel(self, scaling: InputScaling) -> kernels.Network:
        return kernels.Network(self._layers, *scaling)

    def new_work(self) -> np.ndarray:
        return aligned_zeros((2, kernels.padded(max(self.inputs, self.outputs, *self.hidden))), np.float32)

    def new_packed(self, rows: int) -> np.ndarray:
        length = kernels.padded(int(self._layers[-1, kernels.PACKED_START]) + self.log_stds)
        checks.fits_in_memory(f"{rows} copies of the network", 4 * rows * length)
        return aligned_zeros((rows, length), np.float32)

    def pack(self, flat: np.ndarray, into: np.ndarray, noise: np.ndarray | None = None, sigma: float = 0) -> None:
        """Lay out flat + sigma * noise for the kernel. Both are read-only float32 vectors."""
        kernels.pack_weights(self._layers, flat, flat if noise is None else noise, np.float32(sigma), into)

    def predict(self, flat: np.ndarray, scaling: InputScaling, rows: np.ndarray, threads: int) -> np.ndarray:
        """The outputs for (n, inputs) rows."""
        packed = self.new_packed(1)[0]
        self.pack(frozen(flat, np.float32), packed)
        outputs = np.empty((len(rows), self.outputs), np.float32)
        count = worthwhile_threads(threads, len(rows), len(rows) * self.size)

        def run(thread: int) -> None:
            share = slice(len(rows) * thread // count, len(rows) * (thread + 1) // count)
            kernels.forward_rows(self.for_kernel(scaling), packed, rows[share], self.new_work(), outputs[share])

        run_on_threads(run, count)
        return outputs

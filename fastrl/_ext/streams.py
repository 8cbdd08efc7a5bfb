"""Random streams for kernels: SplitMix64, whose whole state is one uint64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from fastrl._ext.jit import inlined


@inlined
def unit(stream: np.ndarray) -> float:
    """Uniform in [0, 1). Advances stream[0]."""
    stream[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = stream[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@inlined
def gaussian(stream: np.ndarray) -> float:
    """Standard normal, by Marsaglia's polar method."""
    while True:
        x = 2.0 * unit(stream) - 1.0
        y = 2.0 * unit(stream) - 1.0
        radius = x * x + y * y
        if 0.0 < radius < 1.0:
            return x * math.sqrt(-2.0 * math.log(radius) / radius)


class Random(NamedTuple):
    """The `rng` that a compiled environment's functions receive."""

    stream: np.ndarray

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * unit(self.stream)

    def normal(self, mean: float = 0.0, std: float = 1.0) -> float:
        return mean + std * gaussian(self.stream)

    def integers(self, low: int, high: int) -> int:
        """One of low, ..., high - 1."""
        if high <= low:
            raise ValueError("rng.integers(low, high) needs low < high")
        return low + int((high - low) * unit(self.stream))


def _expose(method: Callable[..., float]) -> None:
    def select(self: types.BaseNamedTuple, *_: types.Type, **__: types.Type) -> Callable[..., float] | None:
        return method if self.instance_class is Random else None

    select.__wrapped__ = method  # type: ignore[attr-defined]  # Numba compares the two signatures.
    overload_method(types.BaseNamedTuple, method.__name__, jit_options={"forceinline": True})(select)


for _method in (Random.uniform, Random.normal, Random.integers):
    _expose(_method)

"""Rounding at random, and factoring."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs

__all__ = ["closest_factors", "probabilistic_round"]


def probabilistic_round(rng: np.random.Generator, x: ArrayLike) -> np.ndarray:
    """int64 values, rounded up with probability x - floor(x), so that their mean is x."""
    rng = _inputs.generator(rng)
    x = _inputs.numeric("x", x)
    real = _inputs.floats("x", x, dtype=np.float64)
    if (too_large := np.abs(real) >= 2.0**63).any():
        raise ValueError(f"x must fit int64, got {_inputs.first_of(x, too_large)}")
    if x.dtype.kind != "f":
        return x.astype(np.int64)
    floor = np.floor(real)
    return floor.astype(np.int64) + (rng.random(x.shape) < real - floor)


def closest_factors(n: int) -> tuple[int, int]:
    """The pair of factors nearest the square root of `n`, smaller first: the squarest grid of n cells."""
    n = checks.integer("n", n, 1, 10**14)
    smaller = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    return smaller, n // smaller

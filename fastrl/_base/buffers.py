"""Memory for kernels."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros on cache lines of their own: vector loads do not straddle two, and threads do not share one."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def frozen(array: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """A contiguous, read-only copy."""
    copy = np.array(array, dtype, order="C")
    copy.flags.writeable = False
    return copy

"""Paths in their three forms: end to end with lengths, padded to (paths, time), or marked by end flags.

These functions only move data, so they keep its dtype and let any value through.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import paths as kernels
from fastrl.arrays import _inputs


def split_paths(flat: ArrayLike, lengths: ArrayLike) -> list[np.ndarray]:
    """One view of `flat` for each path."""
    flat = _inputs.with_rows("flat", flat)
    return kernels.split(flat, _inputs.lengths_of(lengths, len(flat)))


def split_padded(padded: ArrayLike, lengths: ArrayLike) -> list[np.ndarray]:
    """One view of each row of `padded`, without its padding."""
    padded, lengths = _padded_with_lengths(padded, lengths)
    return [padded[row, :length] for row, length in enumerate(lengths.tolist())]


def path_lengths(ends: ArrayLike) -> np.ndarray:
    """The lengths of the paths that (T,) or (T, N) flags mark, env by env, unfinished ones included."""
    by_env = _end_flags(ends).T.copy()
    by_env[..., -1:] = True
    return np.diff(np.flatnonzero(by_env), prepend=-1)


def split_at_ends(x: ArrayLike, ends: ArrayLike) -> list[np.ndarray]:
    """Views of `x` cut after each flagged step, in the order of `path_lengths`."""
    x = _inputs.numeric("x", x)
    ends = _end_flags(ends, x)
    if not ends.size:
        return []
    if ends.ndim == 1:
        return kernels.split(x, path_lengths(ends))
    return [path for env in range(x.shape[1]) for path in kernels.split(x[:, env], path_lengths(ends[:, env]))]


def pad_paths(flat: ArrayLike, lengths: ArrayLike, *, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """(paths, length, ...) with trailing zeros, and the mask of real steps.

    `length` defaults to that of the longest path.
    """
    flat = _inputs.with_rows("flat", flat)
    lengths = _inputs.lengths_of(lengths, len(flat))
    longest = int(lengths.max(initial=0))
    length = longest if length is None else checks.integer("length", length, longest)
    checks.fits_in_memory(f"length {length:,}", length * (len(lengths) + 8))
    padded = _inputs.zeros("the padded batch", (len(lengths), length, *flat.shape[1:]), flat.dtype)
    flat_starts, padded_starts = _starts(lengths, length)
    kernels.copy_runs(_bytes(flat), flat_starts, _bytes(padded), padded_starts, lengths, _step_bytes(flat, 1))
    return padded, np.arange(length) < lengths[:, None]


def unpad_paths(padded: ArrayLike, valid: ArrayLike) -> np.ndarray:
    """The real steps end to end. `valid` is a (paths, time) mask, or each path's length."""
    padded = _inputs.with_rows("padded", padded, 2)
    valid = _inputs.numeric("valid", valid)
    if valid.ndim != 1:
        chosen = np.flatnonzero(_inputs.flags("valid", valid, padded.shape[:2]))
        return padded.reshape(valid.size, *padded.shape[2:]).take(chosen, axis=0)
    padded, lengths = _padded_with_lengths(padded, valid)
    flat = np.empty((lengths.sum(), *padded.shape[2:]), padded.dtype)
    flat_starts, padded_starts = _starts(lengths, padded.shape[1])
    kernels.copy_runs(_bytes(padded), padded_starts, _bytes(flat), flat_starts, lengths, _step_bytes(flat, 1))
    return flat


def history_windows(x: ArrayLike, past: int, *, stride: int = 1, ends: ArrayLike | None = None) -> np.ndarray:
    """Row t joins x[t - past * stride], ..., x[t - stride] and x[t] on the last axis.

    `x` is (T,), (T, D) or (T, N, D). Steps from before the start, or before a flag in `ends`, are zeros.
    """
    past = checks.integer("past", past, 0, 2**31)
    stride = checks.integer("stride", stride, 1)
    x = _inputs.with_rows("x", x)
    x = x[:, None] if x.ndim == 1 else x
    leading = x.shape[:-1]
    windows = _inputs.zeros(f"past {past:,}", (*leading, (past + 1) * x.shape[-1]), x.dtype)
    ends = None if ends is None else _inputs.flags("ends", ends, leading)
    if windows.size:
        ends = (np.zeros(leading, np.bool_) if ends is None else ends).reshape(len(x), -1)
        ages = np.zeros(ends.shape[1], np.int64)
        kernels.history_windows(_bytes(x), ends, _step_bytes(x, -1), past, stride, ages, _bytes(windows))
    return windows


def _end_flags(ends: ArrayLike, x: np.ndarray | None = None) -> np.ndarray:
    ends = _inputs.flags("ends", ends)
    if ends.ndim not in (1, 2):
        raise ValueError(f"ends must have shape (T,) or (T, N), got {ends.shape}")
    if x is not None and x.shape[: ends.ndim] != ends.shape:
        raise ValueError(f"x must have a shape that starts with that of ends, {ends.shape}, got {x.shape}")
    return ends


def _padded_with_lengths(padded: ArrayLike, lengths: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    padded = _inputs.with_rows("padded", padded, 2)
    lengths = _inputs.numeric("lengths", lengths, padded.shape[:1])
    return padded, _inputs.integers("lengths", lengths, 0, padded.shape[1])


def _starts(lengths: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each path's first step in the flat form and in the padded form."""
    return np.cumsum(lengths) - lengths, np.arange(len(lengths), dtype=np.int64) * length


def _step_bytes(array: np.ndarray, first_axis: int) -> int:
    return math.prod(array.shape[first_axis:]) * array.itemsize


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)

"""Encoding, padding, tiling and reshaping."""

import math
import reprlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs

__all__ = ["adjust_shape", "flatten_leading", "one_hot", "pad_axis", "tile_concatenate", "to_onehot"]


def one_hot(indices: ArrayLike, width: int | None = None) -> np.ndarray:
    """float32 with a new last axis of `width`, by default the largest index plus 1."""
    if width is None:
        width = int(_inputs.integers("indices", indices).max(initial=-1)) + 1
    width = checks.integer("width", width)
    indices = _inputs.integers("indices", indices, 0, width - 1)
    encoded = _inputs.zeros(f"width {width:,}", (indices.size, width), np.float32)
    encoded[np.arange(indices.size), indices.ravel()] = 1
    return encoded.reshape(*indices.shape, width)


def to_onehot(values: ArrayLike, width: int | Sequence[int] | None = None) -> np.ndarray:
    """As `one_hot`, for choices as files and batches hold them: whole numbers of any type, under any leading axes.

    A last axis of length 1 is replaced. So is one of length k if `width` lists k widths; its codes are then joined.
    """
    values = _inputs.numeric("values", values)
    with np.errstate(invalid="ignore"):
        indices = values.astype(np.int64)
    if (wrong := np.asarray(indices != values)).any():
        raise ValueError(f"values must be whole numbers, got {_inputs.first_of(values, wrong)}")
    if not np.ndim(width):  # type: ignore[arg-type]
        is_column = indices.ndim > 1 and indices.shape[-1] == 1
        return one_hot(indices[..., 0] if is_column else indices, width)  # type: ignore[arg-type]
    widths = _inputs.integers("width", width, 1, ndim=1)
    if indices.shape[-1:] != widths.shape or not widths.size:
        raise ValueError(f"width lists {len(widths)} entries, but values has the shape {indices.shape}")
    return np.concatenate([one_hot(indices[..., i], each) for i, each in enumerate(widths)], axis=-1)


def pad_axis(x: ArrayLike, length: int, *, axis: int = 0) -> np.ndarray:
    """A copy with trailing zeros that bring `axis` up to `length`."""
    x = _inputs.with_rows("x", x)
    axis = checks.integer("axis", axis, -x.ndim, x.ndim - 1)
    shape = list(x.shape)
    shape[axis] = checks.integer("length", length, x.shape[axis])
    padded = _inputs.zeros(f"length {length:,}", tuple(shape), x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def flatten_leading(x: ArrayLike) -> np.ndarray:
    """Join all axes but the last into one."""
    x = _inputs.with_rows("x", x)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def tile_concatenate(sequences: ArrayLike, codes: ArrayLike) -> np.ndarray:
    """Append (B, C) codes to each step of (B, T, D) sequences."""
    sequences = _inputs.numeric("sequences", sequences)
    codes = _inputs.numeric("codes", codes)
    if sequences.ndim != 3 or codes.ndim != 2 or len(sequences) != len(codes):
        raise ValueError(
            f"sequences must be (B, T, D) and codes (B, C), got shapes {sequences.shape} and {codes.shape}"
        )
    tiled = np.broadcast_to(codes[:, None], (*sequences.shape[:2], codes.shape[1]))
    return np.concatenate([sequences, _inputs.numeric("the tiled codes", tiled)], axis=2)


def adjust_shape(data: ArrayLike, shape: Sequence[int | None]) -> np.ndarray:
    """Reshape to `shape`, in which one None or -1 may stand for the batch axis.

    Only axes of size 1 may be added or dropped, so values never move between rows.
    """
    data = _inputs.numeric("data", data)
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a tuple of integers and at most one None, got {reprlib.repr(shape)}")
    wanted = [-1 if size is None else checks.integer("each size in shape", size, -1) for size in shape]
    if wanted.count(-1) > 1:
        raise ValueError(f"shape must have at most one free axis, got {tuple(shape)}")
    present = _without_ones(data.shape)
    for batch in (1, *present):
        candidate = [batch if size == -1 else size for size in wanted]
        if _without_ones(candidate) == present:
            return data.reshape(candidate)
    raise ValueError(f"data must have shape {tuple(shape)} apart from axes of size 1, got {data.shape}")


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]

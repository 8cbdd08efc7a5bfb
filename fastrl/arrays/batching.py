"""Choosing rows for minibatches."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs

__all__ = ["batch_count", "batch_indices", "subselect"]


def batch_count(rows: int, batch_size: int) -> int:
    """How many batches cover `rows`, the last perhaps short."""
    return -(-checks.integer("rows", rows) // checks.integer("batch_size", batch_size, 1))


def batch_indices(rng: np.random.Generator, start: int, batch_size: int, low: int, high: int) -> tuple[np.ndarray, int]:
    """Consecutive indices from `start` and below `high`, topped up uniformly from [low, high).

    Also returns where the next batch starts.
    """
    rng = _inputs.generator(rng)
    low = checks.integer("low", low)
    high = checks.integer("high", high, low + 1)
    start = checks.integer("start", start, low, high)
    batch_size = checks.integer("batch_size", batch_size, 1)
    checks.fits_in_memory(f"batch_size {batch_size:,}", 16 * batch_size)
    end = min(start + batch_size, high)
    top_up = rng.integers(low, high, batch_size - (end - start))
    return np.concatenate([np.arange(start, end), top_up]), end


def subselect(paths: Sequence[Mapping[str, Any]], key: str, indices: Sequence[ArrayLike]) -> list[dict[str, Any]]:
    """New paths in which the array under `key`, or each array of the dict there, keeps only chosen steps.

    `indices` has one list of steps for each path.
    """
    if not isinstance(paths, Sequence) or not all(isinstance(path, Mapping) for path in paths):
        raise TypeError(f"paths must be a list of dicts, got {reprlib.repr(paths)}")
    if not hasattr(indices, "__len__") or len(indices) != len(paths):
        raise ValueError(f"indices must have one entry for each of {len(paths)} paths, got {reprlib.repr(indices)}")
    return [
        {**path, key: _selected(key, path[checks.choice("key", key, map(str, path))], steps)}
        for path, steps in zip(paths, indices, strict=True)
    ]


def _selected(name: str, entry: object, steps: ArrayLike) -> object:
    if isinstance(entry, Mapping):
        return {key: _selected(f"{name}[{key!r}]", value, steps) for key, value in entry.items()}
    array = _inputs.with_rows(name, entry)
    return array[_inputs.integers(f"indices into {name}", steps, 0, len(array) - 1, ndim=1)]

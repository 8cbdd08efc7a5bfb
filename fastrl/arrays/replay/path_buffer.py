"""A memory of whole paths."""

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.paths import split_paths
from fastrl.arrays.replay.memory import Memory, Parts
from fastrl.arrays.replay.schema import Batch, Fields, parse_fields

_ARRAY_OVERHEAD = 128


class PathBuffer(Memory):
    """The newest `capacity` paths (None: all), of any lengths. `fields` gives each step's name: (shape, dtype)."""

    _KIND = "PathBuffer"
    _paths: list[list[np.ndarray]]
    _oldest: int

    def __init__(self, capacity: int | None, fields: Fields, *, seed: int = 0) -> None:
        super().__init__(capacity, parse_fields(fields), seed)
        if self._capacity:
            self._require_room(f"capacity {self._capacity:,}", self._capacity, self._capacity)
        self.clear()

    def __len__(self) -> int:
        return len(self._paths)

    def add(self, /, **path: ArrayLike) -> None:
        """Add one path: every field, with time as the leading axis."""
        columns = [column.copy() for column in self._schema.batch_columns("the path", path)]
        if not len(columns[0]):
            raise ValueError("the path must have at least one step, got none")
        with self._lock:
            if self._capacity is None or len(self._paths) < self._capacity:
                self._paths.append(columns)
            else:
                self._paths[self._oldest] = columns
                self._oldest = (self._oldest + 1) % self._capacity

    def sample(self, n: int) -> list[Batch]:
        """Copies of `n` paths, drawn uniformly with replacement."""
        n = checks.integer("n", n)
        self._require_room(f"a sample of {n:,} paths", n, n)
        with self._lock:
            size = self._require_content()
            chosen = [self._paths[(self._oldest + age) % size] for age in self._rng.integers(size, size=n)]
        self._require_room(f"a sample of {n:,} paths", n, sum(len(path[0]) for path in chosen))
        return [dict(zip(self._schema.fields, map(np.copy, path), strict=True)) for path in chosen]

    def _require_room(self, what: str, paths: int, steps: int) -> None:
        overhead = _ARRAY_OVERHEAD * len(self._schema.fields)
        checks.fits_in_memory(what, paths * overhead + steps * self._schema.row_bytes)

    def _empty(self) -> Parts:
        return {"_paths": [], "_oldest": 0}

    def _content(self) -> State:
        """All steps end to end, oldest path first."""
        paths = self._paths[self._oldest :] + self._paths[: self._oldest]
        columns = map(np.concatenate, zip(self._schema.no_items(), *paths, strict=True))
        return {
            "lengths": np.array([len(path[0]) for path in paths], np.int64),
            "steps": dict(zip(self._schema.fields, columns, strict=True)),
        }

    def _restored(self, content: State) -> Parts:
        require_keys("state's content", content, ("lengths", "steps"))
        lengths = _inputs.integers("state's lengths", content["lengths"], 1, ndim=1)
        checks.integer("state's number of paths", len(lengths), 0, self._capacity or len(lengths))
        columns = self._schema.batch_columns("state's steps", content["steps"])
        pieces = [split_paths(column, lengths) for column in columns]
        paths = [[piece.copy() for piece in path] for path in zip(*pieces, strict=True)]
        return {"_paths": paths, "_oldest": 0}

"""The metrics of every iteration so far."""

import array
from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np

from fastrl._base.treefile import Tree

Metrics = dict[str, float]
_COUNTS = ("iteration", "steps", "updates", "episodes")


class History(Sequence[Metrics]):
    """Reads as a list of dicts, but keeps only eight bytes for each number."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._values = array.array("d")

    def __len__(self) -> int:
        return len(self._values) // len(self._names) if self._names else 0

    @overload
    def __getitem__(self, index: int) -> Metrics: ...

    @overload
    def __getitem__(self, index: slice) -> list[Metrics]: ...

    def __getitem__(self, index: int | slice) -> Metrics | list[Metrics]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        width = len(self._names)
        pairs = zip(self._names, self._values[position * width : (position + 1) * width], strict=True)
        return {name: int(value) if name in _COUNTS else value for name, value in pairs}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, History):
            return len(self) == len(other) and self.continues(other)
        return list(self) == other

    def __repr__(self) -> str:
        return f"History({len(self)} iterations, the last {self[-1]})" if self else "History()"

    def append(self, metrics: Mapping[str, float]) -> None:
        if added := [name for name in metrics if name not in self._names]:
            table = np.pad(self._table(), ((0, 0), (0, len(added))), constant_values=np.nan)
            self._names = self._names + added
            self._values = array.array("d", table.tobytes())
        self._values.extend([metrics.get(name, np.nan) for name in self._names])

    def continues(self, earlier: "History") -> bool:
        """Whether `earlier` is how this history began. Timings make that unique to one run."""
        width = len(earlier._names)
        start = self._table()[: len(earlier), :width]
        return self._names[:width] == earlier._names and np.array_equal(start, earlier._table(), equal_nan=True)

    def _table(self) -> np.ndarray:
        return np.array(self._values).reshape(len(self), len(self._names))

    def to_tree(self) -> Tree:
        return {"names": list(self._names), "table": self._table()}

    @classmethod
    def from_tree(cls, tree: Tree) -> "History":
        names = [str(name) for name in tree["names"]]
        table = np.asarray(tree["table"], np.float64)
        counts = [name in _COUNTS for name in names]
        if table.ndim != 2 or table.shape[1] != len(names) or not np.isfinite(table[:, counts]).all():
            raise ValueError(f"the history's table of shape {table.shape} does not match its {len(names)} names")
        history = cls()
        history._names = names
        history._values = array.array("d", table.tobytes())
        return history

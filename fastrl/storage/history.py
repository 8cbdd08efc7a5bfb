"""The metrics of every iteration so far."""

import array
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import overload

import numpy as np

from fastrl._base.treefile import Tree

Metrics = dict[str, float]
COUNTS = frozenset(("iteration", "steps", "updates", "episodes"))
# What tells one run's rows from another's. A user may add to the other metrics later.
_IDENTITY = COUNTS | {"seconds"}


def pooled_metrics(each: Sequence[Metrics]) -> Metrics:
    """Those of several learners, as one's."""
    pools = {name: max if name == "largest_kl" else np.mean for name in (each[0] if each else ())}
    return {name: float(pool([own[name] for own in each])) for name, pool in pools.items()}


class History(Sequence[Metrics]):
    """Reads as a list of dicts, but keeps only eight bytes for each number. What a row lacks is NaN."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._values = array.array("d")

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def __len__(self) -> int:
        return len(self._values) // len(self._names) if self._names else 0

    @overload
    def __getitem__(self, index: int) -> Metrics: ...

    @overload
    def __getitem__(self, index: slice) -> list[Metrics]: ...

    def __getitem__(self, index: int | slice) -> Metrics | list[Metrics]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        width = len(self._names)
        start = range(len(self))[index] * width
        pairs = zip(self._names, self._values[start : start + width], strict=True)
        return {name: int(value) if name in COUNTS else value for name, value in pairs}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, History):
            return self._names == other._names and np.array_equal(self.table(), other.table(), equal_nan=True)
        return list(self) == other

    def __repr__(self) -> str:
        return f"History({len(self)} iterations, the last {self[-1]})" if self else "History()"

    def append(self, metrics: Mapping[str, float]) -> None:
        if list(metrics) == self._names:
            self._values.fromlist(list(metrics.values()))
        else:
            self._add_columns(metrics)
            self._values.fromlist([metrics.get(name, math.nan) for name in self._names])

    def extend(self, columns: Mapping[str, np.ndarray]) -> None:
        """Append many rows at once, given each metric's value in all of them."""
        shapes = {np.shape(column) for column in columns.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
            found = {name: np.shape(column) for name, column in columns.items()}
            raise ValueError(f"columns must be flat and equally long, got the shapes {found}")
        if not shape[0]:
            return
        self._add_columns(columns)
        rows = np.empty((*shape, len(self._names)))
        for place, name in enumerate(self._names):
            rows[:, place] = columns.get(name, math.nan)
        self._values.frombytes(rows.tobytes())

    def amend(self, metrics: Mapping[str, float]) -> None:
        """Put those into the last row."""
        self._add_columns(metrics)
        for name, value in metrics.items():
            self._values[self._names.index(name) - len(self._names)] = value

    def _add_columns(self, names: Iterable[str]) -> None:
        if added := [name for name in names if name not in self._names]:
            table = np.pad(self.table(), ((0, 0), (0, len(added))), constant_values=np.nan)
            self._names = self._names + added
            self._values = array.array("d", table.tobytes())

    def last_known(self, name: str, start: int) -> float:
        """The metric's last value from that row on, or NaN if none of them has it."""
        column = self.table(start)[:, self._names.index(name)]
        known = column[~np.isnan(column)]
        return float(known[-1]) if len(known) else math.nan

    def shared_rows(self, other: "History") -> int:
        """How many rows both began with. Timings make those unique to one run."""
        count = min(len(self), len(other))
        if not count:
            return 0
        names = [name for name in self._names if name in _IDENTITY and name in other._names]
        ours, theirs = (each.table(0, count)[:, [each._names.index(name) for name in names]] for each in (self, other))
        return int(np.logical_and.accumulate((ours == theirs).all(axis=1)).sum()) if names else 0

    def continues(self, earlier: "History") -> bool:
        """Whether `earlier` is how this history began."""
        return self.shared_rows(earlier) == len(earlier)

    def table(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of those rows, with a column for each of `names`."""
        width = len(self._names)
        rows = range(len(self))[start:stop]
        return np.frombuffer(self._values[rows.start * width : rows.stop * width]).reshape(len(rows), width)

    def to_tree(self) -> Tree:
        return {"names": self.names, "table": self.table()}

    @classmethod
    def from_tree(cls, tree: Tree) -> "History":
        names = [str(name) for name in tree["names"]]
        table = np.asarray(tree["table"], np.float64)
        counts = [name in COUNTS for name in names]
        if table.ndim != 2 or table.shape[1] != len(names) or not np.isfinite(table[:, counts]).all():
            raise ValueError(f"the history's table of shape {table.shape} does not match its {len(names)} names")
        history = cls()
        history._names = names
        history._values = array.array("d", table.tobytes())
        return history


def shared_steps(first: History, first_steps: int, second: History, second_steps: int) -> int:
    """The steps that two runs have in common. A failed iteration may have counted steps that no row shows."""
    rows = first.shared_rows(second)
    if rows == len(first) == len(second) or (rows and rows == min(len(first), len(second))):
        return min(first_steps, second_steps)
    return int(first[rows - 1]["steps"]) if rows else 0

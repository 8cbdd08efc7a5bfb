"""A ring of packed rows, drawn uniformly or by priority."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext.replay import draw_indices
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.replay import priorities
from fastrl.arrays.replay.memory import Memory, Parts
from fastrl.arrays.replay.schema import Batch, Field

_Reader = Callable[[np.ndarray, _inputs.Shape], Batch]
SAMPLE_NAMES = ("indices", "weights")
_FIRST_ROOM = 1024


class Ring(Memory):
    """The k-th row ever added lies at index k % capacity. Without a capacity, the ring grows before it is full."""

    _CONTENT: tuple[str, ...] = ("added", "rows", "priorities")
    _rows: np.ndarray
    _added: int
    _priorities: priorities.Priorities | None

    def __init__(
        self, capacity: int | None, fields: dict[str, Field], seed: int, alpha: float | None, overhead: int = 0
    ) -> None:
        super().__init__(capacity, fields, seed)
        self._alpha = None if alpha is None else checks.real("alpha", alpha, 0, 1)
        self._row_bytes = self._schema.row_bytes + overhead + (0 if alpha is None else priorities.BYTES_PER_ROW)
        self._drawn_bytes = self._row_bytes + 16  # With its random number and its index.
        self.clear()

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def _room_for(self, count: int) -> int:
        """The rows to allocate once that many were added."""
        room = self._capacity or max(_FIRST_ROOM, 1 << count.bit_length())
        what = f"capacity {room:,}" if self._capacity else f"room for {room:,} rows in a buffer without a capacity"
        checks.fits_in_memory(what, room * self._row_bytes)
        return room

    def _make_room(self, count: int) -> None:
        """For that many further rows."""
        if self._capacity is None and self._added + count >= len(self._rows):
            vars(self).update(self._restored(self._content(), count))

    def _empty(self) -> Parts:
        room = self._room_for(0)
        fresh = None if self._alpha is None else priorities.Priorities(room, self._alpha)
        return {"_rows": self._schema.new_rows(room), "_added": 0, "_priorities": fresh}

    def _count_in(self, count: int) -> None:
        added = self._added
        self._added = added + count  # First, so that no row beyond the length ever has a priority.
        if self._priorities:
            self._priorities.admit(added, count)

    def _sample(self, n: int, batches: int | None, beta: float = 0.0, read: _Reader | None = None) -> Batch:
        read = read or self._read
        count = n if type(n) is int and 0 <= n < 2**40 else checks.integer("n", n, 0, 2**40)
        shape: _inputs.Shape = (count,)
        if batches is not None:
            shape = (checks.integer("batches", batches, 1), count)
            count *= shape[0]
        if count * self._drawn_bytes > 2**26:
            checks.fits_in_memory(f"a sample of shape {shape}", count * self._drawn_bytes)
        with self._lock:
            size = self._require_content()
            if self._priorities is None:
                indices = np.empty(count, np.int64)
                draw_indices(self._rng, size, indices)
                return read(indices, shape)
            indices, weights = self._priorities.draw(self._rng, count, shape[-1], beta)
            batch = read(indices, shape)
        batch["indices"] = indices.reshape(shape)
        batch["weights"] = weights.reshape(shape)
        return batch

    def _get(self, indices: ArrayLike) -> Batch:
        with self._lock:
            indices = _inputs.integers("indices", indices, 0, len(self) - 1)
            checks.fits_in_memory("reading these indices", indices.size * self._drawn_bytes)
            return self._read(indices.reshape(-1), indices.shape)

    def _read(self, indices: np.ndarray, shape: _inputs.Shape) -> Batch:
        return self._schema.layout.gather(self._rows, indices, shape)

    def _update_priorities(self, indices: ArrayLike, values: ArrayLike) -> None:
        with self._lock:
            if self._priorities is None:
                raise ValueError("update_priorities needs a buffer made with alpha=, but alpha is None")
            self._priorities.update(indices, values, len(self))

    def _refresh_largest_priority(self) -> None:
        with self._lock:
            if self._priorities:
                self._priorities.refresh_largest(len(self))

    def _content(self) -> State:
        size = len(self)
        return {
            "added": self._added,
            "rows": self._schema.layout.gather(self._rows, np.arange(size, dtype=np.int64), (size,)),
            "priorities": self._priorities and self._priorities.state_dict(size),
        }

    def _restored(self, content: State, further: int = 0) -> Parts:
        require_keys("state's content", content, self._CONTENT)
        added = checks.integer("state's added", content["added"], 0, 2**62)
        room = self._room_for(added + further)
        size = min(added, room)
        self._schema.require_names("state's rows", content["rows"])
        rows = self._schema.new_rows(room, self._schema.columns(content["rows"], (size,)))
        restored = self._priorities and self._priorities.restored(content["priorities"], size, room)
        return {"_rows": rows, "_added": added, "_priorities": restored}


def refresh_largest_priority(ring: Ring) -> None:
    """Lowers the priority that new rows get to the largest that a row has now, or 1."""
    ring._refresh_largest_priority()

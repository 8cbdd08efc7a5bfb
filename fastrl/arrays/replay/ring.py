"""A ring of packed rows, drawn uniformly or by priority."""

import reprlib
import warnings
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext.replay import draw_indices
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.replay import priorities
from fastrl.arrays.replay.frames import FrameStore, least_bytes
from fastrl.arrays.replay.memory import Memory, Parts
from fastrl.arrays.replay.schema import Batch, Field, Schema
from fastrl.arrays.replay.stacks import Frames, describe, parse_frames

_Reader = Callable[[np.ndarray, _inputs.Shape], Batch]
SAMPLE_NAMES = ("indices", "weights")
_FIRST_ROOM = 1024
# After that many rows, their frames show what a full buffer will need.
_TELLING_ROWS = 1000


class Ring(Memory):
    """The k-th row ever added lies at index k % capacity. Without a capacity, the ring grows before it is full.

    With `frames`, rows hold the packed values of a FrameStore. The fields `with_next` also come as next_<name>.
    """

    _CONTENT: tuple[str, ...] = ("added", "rows", "priorities")
    _BATCHES: tuple[str, ...] = ("rows",)  # The entries of the content that have columns of fields.
    _rows: np.ndarray
    _added: int
    _priorities: priorities.Priorities | None
    _frames: FrameStore | None

    def __init__(
        self,
        capacity: int | None,
        fields: dict[str, Field],
        seed: int,
        alpha: float | None,
        frames: Frames | None,
        *,
        with_next: Collection[str] = (),
        overhead: int = 0,
    ) -> None:
        super().__init__(capacity, fields, seed)
        self._alpha = None if alpha is None else checks.real("alpha", alpha, 0, 1)
        self._stacks = parse_frames(frames, fields)
        self._stacked_columns = {name: name for name in self._stacks}
        self._stacked_columns |= {f"next_{name}": name for name in self._stacks if name in with_next}
        self._stored = self._as_stored(self._schema)
        overhead += 0 if alpha is None else priorities.BYTES_PER_ROW
        self._row_bytes = self._stored.row_bytes + overhead
        self._drawn_bytes = self._schema.row_bytes + overhead + 16  # With its random number and its index.
        self._has_warned = False
        self.clear()

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def _room_for(self, count: int) -> int:
        """The rows to allocate once that many were added."""
        room = self._capacity or max(_FIRST_ROOM, 1 << count.bit_length())
        what = f"capacity {room:,}" if self._capacity else f"room for {room:,} rows in a buffer without a capacity"
        checks.fits_in_memory(what, room * (self._row_bytes + least_bytes(self._stacks)))
        return room

    def _make_room(self, count: int) -> None:
        """For that many further rows."""
        if self._capacity is None and self._added + count >= len(self._rows):
            vars(self).update(self._holding(self._held(), count))

    def _new_store(self) -> FrameStore | None:
        return FrameStore(self._schema.fields, self._stacks, self._stacked_columns) if self._stacks else None

    def _as_stored(self, schema: Schema) -> Schema:
        store = self._new_store()
        return store.stored(schema) if store else schema

    def _packed(self, names: Collection[str], columns: list[np.ndarray]) -> list[np.ndarray]:
        """The columns as they are stored. The buffer must hold them before the next call, which may free frames."""
        if self._frames is None:
            return columns
        if self._frames.is_due:
            held = self._held()
            self._frames.keep_only([held[key] for key in self._BATCHES])
            self._warn_of_size(self._frames.nbytes)
        return self._frames.packed(names, columns)

    def _warn_of_size(self, frame_bytes: int) -> None:
        """The capacity was allowed for one new frame in each row, but channels may turn out to be no stack."""
        if self._has_warned or not _TELLING_ROWS <= len(self) < (self._capacity or 0):
            return
        each = self._row_bytes + frame_bytes // len(self)
        try:
            checks.fits_in_memory(f"a full buffer of {self._capacity:,} steps", len(self._rows) * each)
        except ValueError as error:
            self._has_warned = True
            remedy = "lower its capacity, which is an agent's buffer_size"
            warnings.warn(f"the steps so far take {each:,} bytes each, so {error}; {remedy}", stacklevel=4)

    def _unpacked(self, batch: Batch) -> Batch:
        return batch if self._frames is None else self._frames.unpacked(batch)

    def _empty(self) -> Parts:
        room = self._room_for(0)
        fresh = None if self._alpha is None else priorities.Priorities(room, self._alpha)
        return {"_rows": self._stored.new_rows(room), "_added": 0, "_priorities": fresh, "_frames": self._new_store()}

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
        return self._unpacked(self._stored.layout.gather(self._rows, indices, shape))

    def _update_priorities(self, indices: ArrayLike, values: ArrayLike) -> None:
        with self._lock:
            if self._priorities is None:
                raise ValueError("update_priorities needs a buffer made with alpha=, but alpha is None")
            self._priorities.update(indices, values, len(self))

    def _refresh_largest_priority(self) -> None:
        with self._lock:
            if self._priorities:
                self._priorities.refresh_largest(len(self))

    def load_state_dict(self, state: State) -> None:
        """Continue exactly where a memory with the same settings left off. That one may have had no `frames`."""
        require_keys("state", state, ("settings", "rng", "content"))
        settings = state["settings"]
        if self._stacks and isinstance(settings, Mapping) and "frames" not in settings:
            require_keys("state's content", state["content"], self._CONTENT)
            settings = {**settings, "frames": describe(self._stacks)}
            state = {**state, "settings": settings, "content": {**state["content"], "frames": None}}
        super().load_state_dict(state)

    def _settings(self) -> State:
        return super()._settings() | ({"frames": describe(self._stacks)} if self._stacks else {})

    def _content(self) -> State:
        content = self._held()
        if self._frames:
            content["frames"] = self._frames.export([content[key] for key in self._BATCHES])
        return content

    def _restored(self, content: State) -> Parts:
        store = self._new_store()
        require_keys("state's content", content, (*self._CONTENT, "frames") if store else self._CONTENT)
        if store is None:
            return self._holding(content)
        batches = {key: _copy_of(f"state's {key}", content[key]) for key in self._BATCHES}
        if content["frames"] is None:
            store.adopt(list(batches.values()))
        else:
            store.restore(content["frames"], list(batches.values()))
        return self._holding({**content, **batches}) | {"_frames": store}

    def _held(self) -> State:
        """A copy of the content, without the frames that its packed values stand for."""
        size = len(self)
        return {
            "added": self._added,
            "rows": self._stored.layout.gather(self._rows, np.arange(size, dtype=np.int64), (size,)),
            "priorities": self._priorities and self._priorities.state_dict(size),
        }

    def _holding(self, content: State, further: int = 0) -> Parts:
        """The inverse of `_held`, with room for that many `further` rows."""
        added = checks.integer("state's added", content["added"], 0, 2**62)
        room = self._room_for(added + further)
        size = min(added, room)
        self._schema.require_names("state's rows", content["rows"])
        rows = self._stored.new_rows(room, self._stored.columns(content["rows"], (size,)))
        restored = self._priorities and self._priorities.restored(content["priorities"], size, room)
        return {"_rows": rows, "_added": added, "_priorities": restored}


def _copy_of(name: str, batch: object) -> Batch:
    if not isinstance(batch, Mapping):
        raise TypeError(f"{name} must be a dict, got {reprlib.repr(batch)}")
    return dict(batch)


def refresh_largest_priority(ring: Ring) -> None:
    """Lowers the priority that new rows get to the largest that a row has now, or 1."""
    ring._refresh_largest_priority()

"""Replay over any named fields."""

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays._state import State
from fastrl.arrays.replay.ring import SAMPLE_NAMES, Ring
from fastrl.arrays.replay.schema import Batch, Fields, parse_fields
from fastrl.arrays.replay.stacks import Frames


class ReplayBuffer(Ring):
    """Keeps the newest `capacity` rows of `fields`, which is a dict of name: (shape, dtype). Threads may share it.

    With a capacity of None it keeps every row, and doubles its room as it fills. A capacity beyond the machine's
    memory is an error, and so is a value that an integer or boolean field cannot hold exactly. Samples are new,
    contiguous, writable arrays.

    `frames` maps uint8 or float32 fields that are stacks of frames to their axis of frames. Equal frames are then
    stored once. If only parts of a field are images, give a list with the `(start, shape, axis)` of each, where
    `start` counts the field's flattened values. A float32 frame of whole numbers from 0 to 255 takes a byte for each.
    Memory for frames grows as they come, and the check of the capacity assumes one new frame in each row. If rows
    bring more, and a full buffer would not fit in memory, a warning says so after about a thousand rows.
    """

    _KIND = "ReplayBuffer"

    def __init__(self, capacity: int | None, fields: Fields, *, seed: int = 0, frames: Frames | None = None) -> None:
        super().__init__(capacity, parse_fields(fields), seed, None, frames)

    def add(self, /, **batch: ArrayLike) -> None:
        """Add n rows: every field, with a leading axis of n."""
        columns = self._schema.batch_columns("the batch", batch)
        self._append(columns, len(columns[0]))

    def add_one(self, /, **row: ArrayLike) -> None:
        """Add one row: every field, in its declared shape."""
        self._schema.require_names("the row", row)
        self._append(self._schema.columns(row, ()), 1)

    def sample(self, n: int, *, batches: int | None = None) -> Batch:
        """New arrays of `n` rows drawn with replacement. With `batches`, their shape is (batches, n, ...)."""
        return self._sample(n, batches)

    def get(self, indices: ArrayLike) -> Batch:
        """Copies of chosen rows. The k-th row ever added has index k % capacity."""
        return self._get(indices)

    def _append(self, columns: list[np.ndarray], count: int) -> None:
        with self._lock:
            self._make_room(count)
            self._stored.layout.append(self._rows, self._added, self._packed(self._schema.fields, columns), count)
            self._count_in(count)


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that draws a row in proportion to its priority ** alpha, with alpha from 0 to 1.

    A new row gets the largest priority so far. Priorities take 11 bytes for each row.
    """

    _KIND = "PrioritizedReplayBuffer"

    def __init__(
        self, capacity: int | None, fields: Fields, *, alpha: float = 0.6, seed: int = 0, frames: Frames | None = None
    ) -> None:
        Ring.__init__(self, capacity, parse_fields(fields, SAMPLE_NAMES), seed, checks.real("alpha", alpha), frames)

    def sample(self, n: int, *, beta: float = 0.4, batches: int | None = None) -> Batch:
        """As `ReplayBuffer.sample`, with the further arrays "indices" and "weights".

        A row's weight is (the least probability in the buffer / the row's) ** beta, with beta from 0 to 1. A minibatch
        takes one draw from each of `n` equal parts of the total priority, so its rows come in index order.
        """
        return self._sample(n, batches, checks.real("beta", beta, 0, 1))

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """The last priority given for an index counts. Priority 0 is never drawn, unless alpha is 0."""
        self._update_priorities(indices, priorities)

    def _settings(self) -> State:
        return {**super()._settings(), "alpha": self._alpha}

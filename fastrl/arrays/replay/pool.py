"""Planes of one size, each of which is kept once."""

from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._ext.frames import Slots

# A pool grows by this share at a time, and holds as much again of planes that no row needs any more.
SLACK = 1 / 64
# Of a slot's address, hash and places in the hash table.
BYTES_PER_SLOT = 28
_LEAST_SLACK_BYTES = 2**16
_MAX_SLOTS = 2**31 - 1


class _Index(NamedTuple):
    """It is replaced as a whole, so that an interrupt never leaves half of one."""

    slots: Slots
    addresses: np.ndarray
    hashes: np.ndarray
    free: np.ndarray  # the first slots.free_count of them still are


def _indexed(plane_bytes: int, addresses: np.ndarray, hashes: np.ndarray, is_used: np.ndarray) -> _Index:
    used = np.flatnonzero(is_used).astype(np.int32)
    free = np.flatnonzero(~is_used)[::-1].astype(np.int32)  # Low slots first, so that fresh memory stays untouched.
    table = np.empty(1 << (3 * len(is_used) // 2).bit_length(), np.int32)
    return _Index(Slots(plane_bytes, addresses, hashes, table, used, free), addresses, hashes, free)


class Pool:
    """Owns the memory that a `Slots` kernel works on. It grows by further blocks, so no plane is ever moved."""

    def __init__(self, plane_bytes: int) -> None:
        self.plane_bytes = plane_bytes
        self._blocks: list[np.ndarray] = []
        self._index = _indexed(plane_bytes, np.zeros(0, np.uintp), np.zeros(0, np.uint32), np.zeros(0, bool))
        self._kept = 0

    def __len__(self) -> int:
        return len(self._index.addresses) - self.slots.free_count

    @property
    def slots(self) -> Slots:
        return self._index.slots

    @property
    def nbytes(self) -> int:
        return len(self) * (self.plane_bytes + BYTES_PER_SLOT)

    def _slack(self, count: int) -> int:
        return max(int(count * SLACK), _LEAST_SLACK_BYTES // self.plane_bytes)

    @property
    def is_due(self) -> bool:
        """Whether enough planes have come since the last `keep_only` to pay for another."""
        return len(self) > self._kept + self._slack(self._kept)

    def keep_only(self, slots: np.ndarray) -> None:
        _, addresses, hashes, _ = self._index
        is_used = np.zeros(len(addresses), bool)
        is_used[slots] = True
        self._index = _indexed(self.plane_bytes, addresses, hashes, is_used)
        self._kept = len(self)

    def make_room(self, count: int) -> None:
        """For that many new planes."""
        slots, addresses, hashes, free = self._index
        if slots.free_count >= count:
            return
        further = count + self._slack(len(addresses))
        total = checks.integer("the buffer's number of frames", len(addresses) + further, 0, _MAX_SLOTS)
        checks.fits_in_memory(f"room for {total:,} frames in the buffer", total * (self.plane_bytes + BYTES_PER_SLOT))
        block = np.empty((further, self.plane_bytes), np.uint8)
        self._blocks.append(block)
        is_used = np.arange(total) < len(addresses)
        is_used[free[: slots.free_count]] = False
        addresses = np.append(addresses, block.ctypes.data + self.plane_bytes * np.arange(further, dtype=np.uintp))
        self._index = _indexed(self.plane_bytes, addresses, np.pad(hashes, (0, further)), is_used)

    def put(self, planes: np.ndarray) -> np.ndarray:
        """The slot of each row of bytes."""
        self.make_room(len(planes))
        slots = np.empty(len(planes), np.int32)
        self.slots.put(planes, slots)
        return slots

    def read(self, slots: np.ndarray) -> np.ndarray:
        planes = np.empty((len(slots), self.plane_bytes), np.uint8)
        self.slots.read(slots, planes)
        return planes

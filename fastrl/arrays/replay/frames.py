"""Fields with images. A buffer holds their values packed: the numbers of their planes, and then what is no image.

A hash table gives equal planes equal numbers, so nothing here knows of padding, resets or who stacked the frames.
Links, priorities, windows and hindsight work on the short rows as on any others. Each time the planes have grown by a
64th, those that no row names are freed.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fastrl._base import checks
from fastrl._ext.frames import Planes
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.replay.pool import BYTES_PER_SLOT, Pool
from fastrl.arrays.replay.schema import Batch, Field, Schema
from fastrl.arrays.replay.stacks import Stack

_BYTE = np.dtype(np.uint8)
_FLOAT = np.dtype(np.float32)
_NUMBER = np.dtype(np.int32)


def _checked(name: str, column: object, field: Field) -> np.ndarray:
    """A state's column of any length."""
    name = f"state's {name}"
    return Schema({name: field}).batch_columns(name, {name: column})[0]


class _Image:
    """The planes of one stack, of which a packed value has the numbers from its byte `at` on."""

    def __init__(self, stack: Stack, dtype: np.dtype, at: int) -> None:
        groups, pixels, depth = stack.planes
        checks.fits_in_memory(f"an image of the shape {stack.shape}", 16 * groups * pixels * depth)
        self.columns = slice(stack.start * dtype.itemsize, stack.stop * dtype.itemsize)
        self.packed_columns = slice(at, at + groups * depth * _NUMBER.itemsize)
        self._shape = groups, depth
        self._has_floats = dtype == _FLOAT
        self._kernel = Planes(groups, pixels, depth, self._has_floats)
        self.narrow = Pool(pixels)
        self.wide = Pool(pixels * _FLOAT.itemsize)

    def _numbers_in(self, packed: np.ndarray) -> np.ndarray:
        """A copy, since in a packed value they need not be aligned."""
        return packed[:, self.packed_columns].copy().view(_NUMBER).reshape(len(packed), *self._shape)

    def _write(self, numbers: np.ndarray, packed: np.ndarray) -> None:
        packed[:, self.packed_columns] = numbers.reshape(len(packed), math.prod(self._shape)).view(_BYTE)

    def pack(self, values: np.ndarray, packed: np.ndarray) -> None:
        numbers = np.empty((len(values), *self._shape), _NUMBER)
        done = 0
        while done < len(values):
            self.narrow.make_room(math.prod(self._shape))
            self.wide.make_room(math.prod(self._shape) * self._has_floats)
            done = self._kernel.split(values[:, self.columns], numbers, self.narrow.slots, self.wide.slots, done)
        self._write(numbers, packed)

    def unpack(self, packed: np.ndarray, values: np.ndarray) -> None:
        self._kernel.join(self._numbers_in(packed), values[:, self.columns], self.narrow.slots, self.wide.slots)

    def keep_only(self, packed: np.ndarray) -> None:
        numbers = self._numbers_in(packed)
        self.narrow.keep_only(numbers[numbers >= 0])
        self.wide.keep_only(~numbers[numbers < 0])

    def export(self, packed: np.ndarray) -> State:
        """The planes of those values, whose numbers it changes to places among them."""
        numbers = self._numbers_in(packed)
        is_narrow = numbers >= 0
        narrow, numbers[is_narrow] = _by_first_use(numbers[is_narrow])
        wide, places = _by_first_use(~numbers[~is_narrow])
        numbers[~is_narrow] = ~places
        self._write(numbers, packed)
        return {"bytes": self.narrow.read(narrow), "floats": self.wide.read(wide).view(_FLOAT)}

    def restore(self, state: State, packed: np.ndarray) -> None:
        """The inverse of `export`."""
        require_keys("state's frames", state, ("bytes", "floats"))
        pixels = (self.narrow.plane_bytes,)
        narrow = _checked("frames", state["bytes"], Field(pixels, _BYTE))
        wide = _checked("frames", state["floats"], Field(pixels, _FLOAT)).view(_BYTE)
        lowest = -len(wide) if self._has_floats else 0
        places = _inputs.integers("state's numbers of frames", self._numbers_in(packed), lowest, len(narrow) - 1)
        # In this order, a negative place counts from the end.
        numbers = np.concatenate([self.narrow.put(narrow), ~self.wide.put(wide)[::-1]])
        self._write(numbers[places], packed)


def _by_first_use(slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct slots, and each one's place among them. This order does not show where a plane happened to lie."""
    distinct, firsts, places = np.unique(slots, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return distinct[order], np.argsort(order)[places]


class _PackedField:
    def __init__(self, field: Field, stacks: Sequence[Stack]) -> None:
        self.field = field
        self.images = []
        at = 0
        for stack in stacks:
            self.images.append(_Image(stack, field.dtype, at))
            at = self.images[-1].packed_columns.stop
        self._numbers_end = at
        self._value_bytes = math.prod(field.shape) * field.dtype.itemsize
        starts = [0, *(image.columns.stop for image in self.images)]
        stops = [*(image.columns.start for image in self.images), self._value_bytes]
        # Each run of bytes between the images, and its place in a packed value.
        self._others = []
        for start, stop in zip(starts, stops, strict=True):
            if stop > start:
                self._others.append((slice(start, stop), slice(at, at + stop - start)))
                at += stop - start
        self.width = at
        self.packed = Field((at,), _BYTE)

    def pack(self, column: np.ndarray) -> np.ndarray:
        values = column.reshape(-1).view(_BYTE).reshape(-1, self._value_bytes)
        packed = np.empty((len(values), self.width), _BYTE)
        for image in self.images:
            image.pack(values, packed)
        for columns, packed_columns in self._others:
            packed[:, packed_columns] = values[:, columns]
        return packed

    def unpack(self, column: np.ndarray) -> np.ndarray:
        packed = column.reshape(-1, self.width)
        result = np.empty(column.shape[:-1] + self.field.shape, self.field.dtype)
        values = result.reshape(-1).view(_BYTE).reshape(-1, self._value_bytes)
        for image in self.images:
            image.unpack(packed, values)
        for columns, packed_columns in self._others:
            values[:, columns] = packed[:, packed_columns]
        return result

    def restore(self, states: object, packed: np.ndarray) -> None:
        if not isinstance(states, list) or len(states) != len(self.images):
            raise ValueError(f"state's frames must have a list with an entry for each of {len(self.images)} images")
        _inputs.require_finite("state's rows", packed[:, self._numbers_end :].copy().view(self.field.dtype))
        for image, state in zip(self.images, states, strict=True):
            image.restore(state, packed)


class FrameStore:
    """The planes of a buffer's images. `names` gives the field of each column that has any, such as obs for next_obs.

    Methods that take `batches` need every batch of packed values that the buffer holds.
    """

    def __init__(
        self, fields: Mapping[str, Field], stacks: Mapping[str, Sequence[Stack]], names: Mapping[str, str]
    ) -> None:
        self._fields = {name: _PackedField(fields[name], each) for name, each in stacks.items()}
        self._columns = {column: self._fields[name] for column, name in names.items()}
        images = [image for field in self._fields.values() for image in field.images]
        self._pools = [pool for image in images for pool in (image.narrow, image.wide)]

    def stored(self, schema: Schema) -> Schema:
        """The schema of its packed values."""
        packed = {name: field.packed for name, field in self._columns.items()}
        return Schema({name: packed.get(name, field) for name, field in schema.fields.items()})

    def packed(self, names: Iterable[str], columns: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The columns are as a Schema checks them. Those with images get one leading axis."""
        pairs = zip(names, columns, strict=True)
        return [self._columns[name].pack(column) if name in self._columns else column for name, column in pairs]

    def unpacked(self, batch: Batch) -> Batch:
        return batch | {name: field.unpack(batch[name]) for name, field in self._columns.items() if name in batch}

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools)

    @property
    def is_due(self) -> bool:
        """Whether it is time for `keep_only`."""
        return any(pool.is_due for pool in self._pools)

    def _places(self, field: _PackedField, batches: Sequence[Batch]) -> Iterator[tuple[Batch, str]]:
        names = [name for name, each in self._columns.items() if each is field]
        return ((batch, name) for batch in batches for name in names if name in batch)

    def _joined(self, field: _PackedField, batches: Sequence[Batch]) -> np.ndarray:
        """A copy of all its packed values. The batches are left with views of that."""
        places = list(self._places(field, batches))
        columns = [_checked(name, batch[name], field.packed) for batch, name in places]
        joined = np.concatenate([np.zeros((0, field.width), _BYTE), *columns])
        start = 0
        for (batch, name), column in zip(places, columns, strict=True):
            batch[name] = joined[start : start + len(column)]
            start += len(column)
        return joined

    def keep_only(self, batches: Sequence[Batch]) -> None:
        """Frees the planes that none of them has."""
        for field in self._fields.values():
            packed = self._joined(field, batches)
            for image in field.images:
                image.keep_only(packed)

    def export(self, batches: Sequence[Batch]) -> State:
        """A copy of their planes, to which the batches refer from then on."""
        state = {}
        for name, field in self._fields.items():
            packed = self._joined(field, batches)
            state[name] = [image.export(packed) for image in field.images]
        return state

    def restore(self, state: State, batches: Sequence[Batch]) -> None:
        """The inverse of `export`, which trusts nothing that it is given."""
        require_keys("state's frames", state, self._fields)
        for name, field in self._fields.items():
            field.restore(state[name], self._joined(field, batches))

    def adopt(self, batches: Sequence[Batch]) -> None:
        """Packs the batches of a buffer that held its images whole."""
        for field in self._fields.values():
            for batch, name in self._places(field, batches):
                batch[name] = field.pack(_checked(name, batch[name], field.field))


def least_bytes(stacks: Mapping[str, Sequence[Stack]]) -> int:
    """That the frames of a step take, if it brings one new frame to each stack."""
    return sum(stack.frame_size + BYTES_PER_SLOT for each in stacks.values() for stack in each)

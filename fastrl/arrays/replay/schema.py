"""Named fields: checking values against them, and moving them in and out of packed rows."""

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._ext.replay import Layout
from fastrl.arrays import _inputs
from fastrl.arrays._state import require_keys

Fields = Mapping[str, tuple[int | tuple[int, ...], DTypeLike]]
Batch = dict[str, np.ndarray]


class Field(NamedTuple):
    shape: _inputs.Shape
    dtype: np.dtype


def parse_fields(fields: object, reserved: Collection[str] = ()) -> dict[str, Field]:
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields must be a dict of name: (shape, dtype), got {reprlib.repr(fields)}")
    if not fields:
        raise ValueError("fields must have at least one entry of name: (shape, dtype), got none")
    for name in fields:
        if not isinstance(name, str):
            raise TypeError(f"each name in fields must be text, got {reprlib.repr(name)}")
        if name in reserved:
            raise ValueError(f"fields must not use the name {name!r}: {', '.join(reserved)} are taken")
    return {name: _parse_field(f"fields[{name!r:.60}]", entry) for name, entry in fields.items()}


def _parse_field(name: str, entry: Any) -> Field:
    try:
        shape, declared = entry
        dtype = np.dtype(object if declared is None else declared).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be (shape, dtype), got {reprlib.repr(entry)}") from None
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must have a bool, integer or float dtype, got {reprlib.repr(declared)}")
    return Field(_inputs.shape_of(f"the shape of {name}", shape, 1), np.dtype(dtype.name))


class Schema:
    """Fields in the order in which a row holds them."""

    def __init__(self, fields: dict[str, Field]) -> None:
        widths = [math.prod(shape) * dtype.itemsize for shape, dtype in fields.values()]
        float_sizes = [dtype.itemsize * (dtype.kind == "f") for _, dtype in fields.values()]
        self.fields = fields
        self.row_bytes = sum(widths)
        checks.fits_in_memory("one row of fields", self.row_bytes)
        declared = [(name, shape, dtype) for name, (shape, dtype) in fields.items()]
        self.layout = Layout(declared, np.array(widths, np.int64), np.array(float_sizes, np.int64))

    def describe(self) -> dict[str, list[object]]:
        return {name: [list(shape), dtype.name] for name, (shape, dtype) in self.fields.items()}

    def batch_columns(self, what: str, values: Mapping[str, object]) -> list[np.ndarray]:
        """`columns` of values that hold all fields, under one leading axis of any length."""
        self.require_names(what, values)
        name, (shape, _) = next(iter(self.fields.items()))
        first = _inputs.numeric(name, values[name])
        if first.shape == (0,) and all(not _inputs.numeric(key, values[key]).size for key in values):
            return self.no_items()
        if first.shape[1:] != shape or not first.ndim:
            expected = ", ".join(map(str, ("n", *shape)))
            raise ValueError(f"{name} must be a batch of shape ({expected}), got shape {first.shape}")
        return self.columns({**values, name: first}, first.shape[:1])

    def require_names(self, what: str, values: object) -> None:
        if type(values) is not dict or values.keys() != self.fields.keys():
            require_keys(what, values, self.fields)

    def columns(
        self, values: Mapping[str, object], leading: _inputs.Shape, valid: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Each field's values, dense, finite and in its dtype. Items that are not `valid` go unchecked."""
        arrays = [
            converted(name, values[name], leading + shape, dtype, valid) for name, (shape, dtype) in self.fields.items()
        ]
        if not self.layout.all_finite(arrays, math.prod(leading)):
            for name, array in zip(self.fields, arrays, strict=True):
                require_storable(name, values[name], array, valid)
        return arrays

    def no_items(self) -> list[np.ndarray]:
        return [np.empty((0, *shape), dtype) for shape, dtype in self.fields.values()]

    def new_rows(self, capacity: int, columns: list[np.ndarray] | None = None) -> np.ndarray:
        rows = np.zeros((capacity, self.row_bytes), np.uint8)
        if columns and capacity:
            self.layout.append(rows, 0, columns, len(columns[0]))
        return rows


def converted(
    name: str, value: object, shape: _inputs.Shape, dtype: np.dtype, valid: np.ndarray | None = None
) -> np.ndarray:
    """A float dtype may round the values; for any other, a change is an error."""
    array = _inputs.numeric(name, value, shape)
    if array.dtype == dtype:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype, order="C")
    if dtype.kind != "f" and np.count_nonzero(changed := result != array):
        changed = _inputs.among_valid(changed, valid)
        if changed.any():
            raise ValueError(f"{name} must fit {dtype} exactly, got {_inputs.first_of(array, changed)}")
    return result


def require_storable(name: str, value: object, stored: np.ndarray, valid: np.ndarray | None) -> None:
    original = _inputs.numeric(name, value)
    _inputs.require_finite(name, original, valid)
    overflowed = _inputs.among_valid(~np.isfinite(stored), valid)
    if overflowed.any():
        raise NonFiniteError(f"{name} must be finite as {stored.dtype}, got {_inputs.first_of(original, overflowed)}")

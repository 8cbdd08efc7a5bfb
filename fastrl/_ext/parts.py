"""Named parts of a flat vector, as a compiled environment's functions see them: obs["goal"][0] and info["is_success"].

Names are looked up when the function is compiled, so a part costs no more than an index.
"""

import dataclasses
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Hashable

import numpy as np
from llvmlite import ir
from numba import literal_unroll, types
from numba.core.datamodel import DataModelManager
from numba.core.errors import TypingError
from numba.core.typing import Context
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, models, overload, register_model

from fastrl._ext.intrinsics import Definition, array_at

# Numba buries a complaint among its own. This marks both ends of ours.
MARK = "@@"
_INLINED = {"forceinline": True}
_Function = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Numbers:
    """An array, or with the shape () one number, which is read as an integer if it `is_whole`."""

    name: str
    start: int
    shape: tuple[int, ...]
    is_whole: bool = False


@dataclasses.dataclass(frozen=True)
class Choices:
    """Whole numbers that are kept one-hot. Entry i is first[i] + j where column edges[i] + j is set."""

    name: str
    edges: tuple[int, ...]
    firsts: tuple[int, ...]
    is_single: bool


@dataclasses.dataclass(frozen=True)
class Named:
    name: str
    parts: tuple[tuple[Hashable, "Numbers | Choices | Named"], ...]

    def missing(self, key: object) -> str:
        names = ", ".join(repr(own) for own, _ in self.parts)
        hint = ". Add the key to info_keys" if self.name == "info" else ""
        return f"{self.name} has no part {key!r}; it has {names}{hint}"


Part = Numbers | Choices | Named


class Parts:
    """The same in plain Python, where a failed call is repeated for its traceback."""

    def __init__(self, part: Named | Choices, values: np.ndarray) -> None:
        self._part = part
        self._values = values

    def _inner(self, key: Hashable) -> Part:
        part = self._part
        if isinstance(part, Named):
            return dict(part.parts)[key]
        if not (isinstance(key, int | np.integer) and 0 <= key < len(part.firsts)):
            raise IndexError(f"{part.name} has the entries 0 to {len(part.firsts) - 1}, got {key}")
        return Choices(f"{part.name}[{key}]", part.edges[key : key + 2], part.firsts[key : key + 1], True)

    def _array(self, part: Numbers) -> np.ndarray:
        return self._values[part.start : part.start + math.prod(part.shape)].reshape(part.shape)

    def __getitem__(self, key: Hashable) -> object:
        part = self._inner(key)
        if isinstance(part, Numbers) and part.is_whole:
            return int(self._values[part.start])
        if isinstance(part, Numbers):
            return self._array(part) if part.shape else self._values[part.start]
        if isinstance(part, Choices) and part.is_single:
            return part.firsts[0] + int(self._values[part.edges[0] : part.edges[1]].argmax())
        return Parts(part, self._values)

    def __setitem__(self, key: Hashable, value: object) -> None:
        part = self._inner(key)
        given = np.asarray(value)
        if isinstance(part, Numbers):
            if given.shape not in ((), part.shape, (math.prod(part.shape),)):
                raise ValueError(f"{part.name} has shape {part.shape}, but is given {given.shape}")
            self._array(part).flat[:] = given
        elif isinstance(part, Choices) and part.is_single:
            allowed = range(part.firsts[0], part.firsts[0] + part.edges[1] - part.edges[0])
            if value not in allowed:
                raise ValueError(f"{part.name} must be a whole number from {allowed[0]} to {allowed[-1]}, got {value}")
            self._values[part.edges[0] : part.edges[1]] = np.array(allowed) == value
        elif isinstance(part, Choices):
            if given.size != len(part.firsts):
                raise ValueError(f"{part.name} has {len(part.firsts)} entries, but is given {given.size}")
            for entry, choice in enumerate(given.ravel()):
                Parts(part, self._values)[entry] = choice


class PartsType(types.Type):
    """In machine code, it is the address of the whole vector."""

    def __init__(self, part: Named | Choices, dtype: type) -> None:
        self.part = part
        self.dtype = dtype
        digest = hashlib.sha256(repr((part, dtype)).encode()).hexdigest()[:12]
        super().__init__(name=f"Parts({part.name}, {digest})")


@register_model(PartsType)
class _PartsModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: PartsType) -> None:
        super().__init__(manager, kind, ir.IntType(64))


@intrinsic
def _recast(_: Context, value: types.Type, kind: types.Type) -> Definition:
    """Between an address and the Parts there."""
    return kind.instance_type(value, kind), lambda context, builder, signature, arguments: arguments[0]


@functools.cache
def viewer(part: Named, dtype: type) -> Callable[[np.ndarray], Parts]:
    """The function, for Python and for Numba, from a contiguous vector of `dtype` to its parts."""
    kind = PartsType(part, dtype)

    def view(values: np.ndarray) -> Parts:
        return Parts(part, values)

    overload(view, jit_options=_INLINED, strict=False)(lambda values: lambda values: _recast(values.ctypes.data, kind))
    return view


def _refusal(message: str) -> TypingError:
    return TypingError(f"{MARK}{message}{MARK}")


def _named(whole: Named, key: types.Type) -> Part:
    if not isinstance(key, types.Literal):
        raise _refusal(f"a part of {whole.name} must be named by a constant, as in {whole.parts[0][1].name}")
    if key.literal_value not in dict(whole.parts):
        raise _refusal(whole.missing(key.literal_value))
    return dict(whole.parts)[key.literal_value]


def _is_number(kind: types.Type) -> bool:
    return isinstance(kind, types.Integer | types.Float | types.Boolean)


def _holds_numbers(kind: types.Type) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(map(_is_number, kind))
    return isinstance(kind, types.Array | types.List) and _is_number(kind.dtype)


def _require_index(part: Choices, key: types.Type) -> None:
    if not isinstance(key, types.Integer):
        raise _refusal(f"{part.name} takes one whole number as an index, got {key}")


def _entry_reader(part: Choices, dtype: type) -> _Function:
    edges = np.array(part.edges)
    firsts = np.array(part.firsts)

    def read(parts: Parts, key: int) -> int:
        if not 0 <= key < len(firsts):
            raise IndexError
        values = array_at(_recast(parts, types.int64), edges[-1], dtype)
        chosen = 0
        for column in range(edges[key], edges[key + 1]):
            if values[column]:
                chosen = column - edges[key]
        return firsts[key] + chosen

    return read


def _entry_writer(part: Choices, dtype: type) -> _Function:
    edges = np.array(part.edges)
    firsts = np.array(part.firsts)

    def write(parts: Parts, key: int, value: float) -> None:
        if not 0 <= key < len(firsts):
            raise IndexError
        chosen = edges[key] + (np.float64(value) - firsts[key])
        if not (edges[key] <= chosen < edges[key + 1] and value == np.int64(value)):
            raise ValueError
        values = array_at(_recast(parts, types.int64), edges[-1], dtype)
        for column in range(edges[key], edges[key + 1]):
            values[column] = column == chosen

    return write


def _reader(part: Part, dtype: type) -> _Function:
    if isinstance(part, Numbers):
        shape = part.shape
        size = math.prod(shape)
        offset = part.start * np.dtype(dtype).itemsize
        if part.is_whole:
            return lambda parts, key: np.int64(array_at(_recast(parts, types.int64) + offset, 1, dtype)[0])
        if not shape:
            return lambda parts, key: array_at(_recast(parts, types.int64) + offset, 1, dtype)[0]
        if len(shape) == 1:
            return lambda parts, key: array_at(_recast(parts, types.int64) + offset, size, dtype)
        return lambda parts, key: array_at(_recast(parts, types.int64) + offset, size, dtype).reshape(shape)
    kind = PartsType(part, dtype)
    if isinstance(part, Choices) and part.is_single:
        return lambda parts, key: _recast(parts, kind)[0]
    return lambda parts, key: _recast(parts, kind)


@overload(operator.getitem, jit_options=_INLINED, prefer_literal=True, strict=False)
def _get(parts: types.Type, key: types.Type) -> _Function | None:
    if not isinstance(parts, PartsType):
        return None
    if isinstance(parts.part, Choices):
        _require_index(parts.part, key)
        return _entry_reader(parts.part, parts.dtype)
    return _reader(_named(parts.part, key), parts.dtype)


def _assign(target: object, shape: tuple[int, ...], value: object) -> None:
    """Numba's own `target[:] = value` takes a second to compile. `target` is flat, and stands for that shape."""


@overload(_assign, jit_options=_INLINED, strict=False)
def _assignment(target: types.Type, shape: types.Type, value: types.Type) -> _Function:
    def from_number(target: np.ndarray, shape: tuple[int, ...], value: float) -> None:
        for i in range(_size(shape)):
            target[i] = value

    def from_array(target: np.ndarray, shape: tuple[int, ...], value: np.ndarray) -> None:
        if value.size != _size(shape) or (value.ndim != 1 and value.shape != shape):
            raise ValueError
        for i, each in enumerate(value.flat):
            target[i] = each

    def from_list(target: np.ndarray, shape: tuple[int, ...], value: list[float]) -> None:
        if len(value) != _size(shape):
            raise ValueError
        for i in range(len(value)):
            target[i] = value[i]

    def from_mixed_tuple(target: np.ndarray, shape: tuple[int, ...], value: tuple[float, ...]) -> None:
        if len(value) != _size(shape):
            raise ValueError
        i = 0
        for each in literal_unroll(value):
            target[i] = each
            i += 1  # noqa: SIM113  # Numba unrolls only a bare tuple.

    if isinstance(value, types.Array):
        return from_array
    if isinstance(value, types.List | types.UniTuple):
        return from_list
    return from_mixed_tuple if isinstance(value, types.BaseTuple) else from_number


def _size(shape: tuple[int, ...]) -> int:
    return math.prod(shape)


@overload(_size, jit_options=_INLINED, strict=False)
def _compiled_size(shape: types.Type) -> _Function:
    def size(shape: tuple[int, ...]) -> int:
        product = 1
        for length in shape:
            product *= length
        return product

    return size


def _writer(part: Part, dtype: type, value: types.Type) -> _Function:
    if isinstance(part, Named):
        raise _refusal(f"{part.name} has parts of its own; assign to each, as in {part.parts[0][1].name} = ...")
    is_single = part.is_single if isinstance(part, Choices) else not part.shape
    takes_number = is_single or isinstance(part, Numbers)
    if not ((takes_number and _is_number(value)) or (not is_single and _holds_numbers(value))):
        wanted = "one number" if is_single else "an array, a flat tuple or a flat list of numbers"
        raise _refusal(f"{part.name} takes {wanted}, got {types.unliteral(value)}")
    if isinstance(part, Choices):
        kind = PartsType(part, dtype)
        entries = (len(part.firsts),)
        return lambda parts, key, value: _assign(_recast(parts, kind), entries, value)
    shape = part.shape or (1,)
    size = math.prod(shape)
    offset = part.start * np.dtype(dtype).itemsize
    return lambda parts, key, value: _assign(array_at(_recast(parts, types.int64) + offset, size, dtype), shape, value)


@overload(operator.setitem, jit_options=_INLINED, prefer_literal=True, strict=False)
def _set(parts: types.Type, key: types.Type, value: types.Type) -> _Function | None:
    if not isinstance(parts, PartsType):
        return None
    if isinstance(parts.part, Named):
        return _writer(_named(parts.part, key), parts.dtype, value)
    _require_index(parts.part, key)
    if not _is_number(value):
        raise _refusal(f"an entry of {parts.part.name} takes one number, got {types.unliteral(value)}")
    return _entry_writer(parts.part, parts.dtype)


@infer_getattr
class _NoAttributes(AttributeTemplate):
    key = PartsType

    def generic_resolve(self, parts: PartsType, attribute: str) -> None:
        part = parts.part
        example = part.parts[0][1].name if isinstance(part, Named) else f"{part.name}[0]"
        raise _refusal(f"{part.name} has no attribute {attribute!r}; read and write it as in {example}")

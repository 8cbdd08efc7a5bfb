"""Reads a pickle as data. Its instructions are interpreted here, and whatever it would call becomes a Record."""

import dataclasses
import math
import pickletools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from fastrl._base.errors import FileFormatError

MAX_PICKLE_BYTES = 2**20
MAX_INSTRUCTIONS = 2**20

_RECONSTRUCT = "multiarray._reconstruct"
_SCALAR = "multiarray.scalar"
_FROM_BUFFER = "numeric._frombuffer"
_ARRAY_NAMES = {_RECONSTRUCT, _SCALAR, _FROM_BUFFER, "numpy.ndarray", "numpy.dtype", "_codecs.encode"}
# Spaces carry their random generator, which nobody needs.
_GENERATOR_PACKAGES = ("numpy.random.", "gym.utils.", "gymnasium.utils.")

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# How many items an instruction takes from the stack; None means all since the last mark.
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_APPENDS = {"APPEND": 1, "APPENDS": None}
_SETS = {"SETITEM": 2, "SETITEMS": None}
_CALLS = {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3}


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle names, or would have made by calling that name."""

    name: str
    arguments: Any = ()
    state: Any = None


def _named(module: str, name: str, classes: Collection[str]) -> Record:
    full = re.sub(r"^numpy\._?core\.", "", module + "." + name)
    if not (full in _ARRAY_NAMES or full in classes or full.startswith(_GENERATOR_PACKAGES)):
        raise FileFormatError(f"its pickled metadata names {full!r:.80}, which is not plain data")
    return Record(full)


def decode(data: bytes, classes: Collection[str], max_bytes: int = MAX_PICKLE_BYTES) -> Any:
    """Numbers, text, bytes, lists, tuples, dicts, and Records of NumPy's arrays and of `classes`."""
    if len(data) > max_bytes:
        raise FileFormatError(f"its pickled metadata is over the limit of {max_bytes:,} bytes")
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, object] = {}

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise ValueError("the pickle takes more than it gave")
        items = stack[start:]
        stack[start:] = []
        return items

    for count, (instruction, argument, _) in enumerate(pickletools.genops(data)):
        if count == MAX_INSTRUCTIONS:
            raise FileFormatError(f"its pickled metadata is over the limit of {MAX_INSTRUCTIONS:,} instructions")
        code: str = instruction.name
        value: Any = argument
        if code in _LITERALS or code in _CONSTANTS:
            stack.append(_CONSTANTS.get(code, value))
        elif code in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if code == "EMPTY_LIST" else {})
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[value])
        elif code in _TUPLES:
            stack.append(tuple(take(_TUPLES[code])))
        elif code in _APPENDS:
            items = take(_APPENDS[code])
            stack[-1].extend(items)
        elif code in _SETS:
            items = take(_SETS[code])
            # Hashing a nested tuple could take for ever.
            if not all(isinstance(key, str | int) for key in items[::2]):
                raise FileFormatError("its pickled metadata has a key that is neither text nor an integer")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif code in ("GLOBAL", "STACK_GLOBAL"):
            module, name = value.split(" ") if code == "GLOBAL" else take(2)
            stack.append(_named(module, name, classes))
        elif code in _CALLS:
            callee, arguments, *_ = take(_CALLS[code])
            stack.append(Record(callee.name, arguments))
        elif code == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif code not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise FileFormatError(f"its pickled metadata uses the instruction {code}, which plain data does not need")
    return stack[-1]


def _bytes_of(value: object) -> bytes:
    if isinstance(value, Record) and value.name == "_codecs.encode":  # Protocol 2 has no bytes.
        return value.arguments[0].encode("latin-1")
    if not isinstance(value, bytes | bytearray):
        raise FileFormatError("its pickled metadata has an array that is not made of numbers")
    return bytes(value)


def array_of(record: Record) -> np.ndarray:
    """The numeric array or scalar that a Record describes."""
    if record.name == _RECONSTRUCT:
        _, shape, dtype, fortran, data = record.state
    elif record.name == _FROM_BUFFER:
        data, dtype, shape, order = record.arguments
        fortran = order == "F"
    elif record.name == _SCALAR:
        (dtype, data) = record.arguments
        shape = ()
        fortran = False
    else:
        raise FileFormatError(f"its pickled metadata has a {record.name} where an array belongs")
    code = dtype.state[1] + dtype.arguments[0]
    if not re.fullmatch(r"[<>|=][biuf][1248]", code) or not all(type(size) is int for size in shape):
        raise FileFormatError("its pickled metadata has an array that is not made of numbers")
    values = np.frombuffer(_bytes_of(data), code)
    if len(shape) > 32 or math.prod(shape) != len(values):
        raise ValueError("a pickled array's shape does not match its data")
    return values.reshape(shape, order="F" if fortran else "C").astype(values.dtype.newbyteorder("="))

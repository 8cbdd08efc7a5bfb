"""The `sim` that the functions of a MujocoEnv receive, as a Numba type.

It is the address of a table of addresses. Shapes and names belong to the type, so `sim.body("foot").xpos` compiles to
one load from the table and a constant offset.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.errors import TypingError
from numba.core.typing import Context, Signature, signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    overload,
    overload_method,
    register_model,
)

from fastrl._base.checks import suggestion
from fastrl._ext.intrinsics import Definition, Values, array_at, call_address
from fastrl._ext.mujoco_physics import DONE, FORWARD, PREPARE
from fastrl._ext.parts import MARK, Named, PartsType
from fastrl._ext.streams import Random

# The table starts with these addresses. Those of the fields follow, in the schema's order.
OPERATE, WORLD, STREAM, FIRST_FIELD = range(4)
READ_ONLY, IN_RESET, WRITABLE = range(3)
_INT64 = ir.IntType(64)
_STREAM = types.Array(types.uint64, 1, "C")
_RANDOM = types.NamedUniTuple(_STREAM, 1, Random)
_INLINED = {"forceinline": True}


@dataclasses.dataclass(frozen=True)
class Field:
    """An array of float64, or with the shape () one number."""

    shape: tuple[int, ...]
    access: int
    parts: Named | None = None  # if functions see it as those, and not as an array

    def is_writable(self, resetting: bool) -> bool:
        return self.access == WRITABLE or (self.access == IN_RESET and resetting)


@dataclasses.dataclass(frozen=True)
class Share:
    """Element i of some kind has the counts[i] numbers from starts[i] on in a field."""

    field: str
    starts: tuple[int, ...]
    counts: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Kind:
    """The bodies of a model, or its joints, its sensors and so on. A sensor is its only share, which has no name."""

    title: str
    names: tuple[str, ...]
    shares: Mapping[str, Share]

    def no_element(self, name: object) -> str:
        named = [each for each in self.names if each]
        hint = suggestion(name, named) if named else f"it has no {self.title} with a name"
        return f"the model has no {self.title} {name!r}; {hint}"

    def no_share(self, name: str) -> str:
        return f"a {self.title} has no {name!r}; {suggestion(name, self.shares)}"


@dataclasses.dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field]
    kinds: Mapping[str, Kind]
    computed: frozenset[str]  # the fields that the functions mention, which alone are kept up to date

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.fields, self.kinds, sorted(self.computed))).encode()).hexdigest()[:16]

    def no_field(self, name: str) -> str:
        if name in self.fields:
            return f"write {name!r} out as an attribute, and not through getattr"
        return f"sim has no {name!r}; {suggestion(name, [*self.fields, *self.kinds, 'rng', 'forward'])}"


def _refusal(message: str) -> TypingError:
    return TypingError(f"{MARK}{message}{MARK}")


class SimType(types.Type):
    def __init__(self, schema: Schema, resetting: bool) -> None:
        self.schema = schema
        self.resetting = resetting
        super().__init__(f"sim<{schema.digest}{', in reset' if resetting else ''}>")

    def array_type(self, name: str, dimensions: int) -> types.Array:
        if name not in self.schema.computed:
            raise _refusal(self.schema.no_field(name))
        return types.Array(types.float64, dimensions, "C", not self.schema.fields[name].is_writable(self.resetting))


class _ElementType(types.Type):
    def __init__(self, sim: SimType, kind: Kind) -> None:
        self.sim = sim
        self.kind = kind
        super().__init__(f"{kind.title} of {sim}")


class _FinderType(types.Callable):
    """sim.body and its like. As a method, a wrong name would be tried again as any text, and pass."""

    def __init__(self, element: _ElementType) -> None:
        self.element = element
        super().__init__(f"finder of a {element}")

    def get_call_type(self, context: Context, args: Sequence[types.Type], kws: Mapping[str, types.Type]) -> Signature:
        kind = self.element.kind
        if kws or len(args) != 1 or not isinstance(types.unliteral(args[0]), types.UnicodeType | types.Integer):
            raise _refusal(f"sim.{kind.title} takes one name or number")
        if isinstance(args[0], types.StringLiteral) and args[0].literal_value not in filter(None, kind.names):
            raise _refusal(kind.no_element(args[0].literal_value))
        found = self.element.sim.array_type(kind.shares[""].field, 1) if "" in kind.shares else self.element
        return signature(found, *args, recvr=self)

    def get_call_signatures(self) -> tuple[tuple[Signature, ...], bool]:
        return (), True

    def get_impl_key(self, sig: Signature) -> type:
        return _FinderType


@register_model(SimType)
@register_model(_FinderType)
class _TableModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: types.Type) -> None:
        super().__init__(manager, kind, _INT64)


@register_model(_ElementType)
class _ElementModel(models.StructModel):
    def __init__(self, manager: DataModelManager, kind: types.Type) -> None:
        super().__init__(manager, kind, [("table", types.int64), ("index", types.int64)])


@infer_getattr
class _SimAttributes(AttributeTemplate):
    key = SimType

    def generic_resolve(self, sim: SimType, name: str) -> types.Type | None:
        schema = sim.schema
        if name == "forward":
            return None  # It is the method below.
        if name == "rng":
            return _RANDOM
        if name in schema.kinds:
            return _FinderType(_ElementType(sim, schema.kinds[name]))
        if name not in schema.computed:
            raise _refusal(schema.no_field(name))
        if parts := schema.fields[name].parts:
            return PartsType(parts, np.float64)
        shape = schema.fields[name].shape
        return sim.array_type(name, len(shape)) if shape else types.float64


@infer_getattr
class _ElementAttributes(AttributeTemplate):
    key = _ElementType

    def generic_resolve(self, element: _ElementType, name: str) -> types.Type:
        if name == "id":
            return types.int64
        if name not in element.kind.shares:
            raise _refusal(element.kind.no_share(name))
        return element.sim.array_type(element.kind.shares[name].field, 1)


def _entry(builder: ir.IRBuilder, table: ir.Value, position: int) -> ir.Value:
    return builder.load(builder.gep(builder.inttoptr(table, _INT64.as_pointer()), [_INT64(position)]))


def _address(builder: ir.IRBuilder, sim: SimType, table: ir.Value, name: str) -> ir.Value:
    return _entry(builder, table, FIRST_FIELD + list(sim.schema.fields).index(name))


def _array(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, address: ir.Value, shape: Values
) -> ir.Value:
    array = context.make_array(kind)(context, builder)
    strides = [*(builder.mul(width, _INT64(8)) for width in shape[1:]), _INT64(8)]
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=_INT64(8), meminfo=None)
    return array._getvalue()


@lower_getattr_generic(SimType)
def _lower_field(context: BaseContext, builder: ir.IRBuilder, sim: SimType, table: ir.Value, name: str) -> ir.Value:
    if name == "rng":
        stream = _array(context, builder, _STREAM, _entry(builder, table, STREAM), [_INT64(1)])
        return context.make_tuple(builder, _RANDOM, [stream])
    if name in sim.schema.kinds:
        return table
    address = _address(builder, sim, table, name)
    if sim.schema.fields[name].parts:
        return address
    shape = sim.schema.fields[name].shape
    if not shape:
        return builder.load(builder.inttoptr(address, ir.DoubleType().as_pointer()))
    return _array(context, builder, sim.array_type(name, len(shape)), address, [_INT64(size) for size in shape])


@lower_getattr_generic(_ElementType)
def _lower_share(
    context: BaseContext, builder: ir.IRBuilder, element: _ElementType, value: ir.Value, name: str
) -> ir.Value:
    found = cgutils.create_struct_proxy(element)(context, builder, value)
    if name == "id":
        return found.index
    share = element.kind.shares[name]

    def own(numbers: tuple[int, ...]) -> ir.Value:
        constants = cgutils.global_constant(builder, "shares", ir.ArrayType(_INT64, len(numbers))(list(numbers)))
        return builder.load(builder.gep(constants, [_INT64(0), found.index]))

    start = builder.mul(own(share.starts), _INT64(8))
    address = builder.add(_address(builder, element.sim, found.table, share.field), start)
    return _array(context, builder, element.sim.array_type(share.field, 1), address, [own(share.counts)])


def _searcher(names: tuple[str, ...], key: types.Type) -> Callable[..., int]:
    """For a name or a number that is known only as the function runs."""
    count = len(names)
    searched = (*names, "")  # Numba cannot index an empty tuple.

    def by_number(index: int) -> int:
        if not 0 <= index < count:
            raise IndexError
        return index

    def by_name(name: str) -> int:
        for index in range(count):
            if len(name) and searched[index] == name:
                return index
        raise KeyError

    return by_number if isinstance(key, types.Integer) else by_name


@lower_builtin(_FinderType, _FinderType, types.Any)
def _lower_finding(context: BaseContext, builder: ir.IRBuilder, sig: Signature, arguments: Values) -> ir.Value:
    finder, key = sig.args
    element = finder.element
    found = cgutils.create_struct_proxy(element)(context, builder)
    found.table = arguments[0]
    if isinstance(key, types.StringLiteral):
        found.index = _INT64(element.kind.names.index(key.literal_value))
    else:
        search = _searcher(element.kind.names, key)
        found.index = context.compile_internal(builder, search, types.int64(types.unliteral(key)), arguments[1:])
    value = found._getvalue()
    return _lower_share(context, builder, element, value, "") if "" in element.kind.shares else value


@intrinsic
def sim_at(_: Context, kind: types.TypeRef, table: types.Type) -> Definition:
    return kind.instance_type(kind, types.int64), lambda context, builder, sig, arguments: arguments[1]


@intrinsic
def _table_of(_: Context, sim: SimType) -> Definition:
    return types.int64(sim), lambda context, builder, sig, arguments: arguments[0]


def operate(sim: object, operation: int) -> int:
    """One of the operations in mujoco_physics.pyx, and what it came to. This exists only in compiled code."""
    raise NotImplementedError


@overload(operate, jit_options=_INLINED, strict=False)
def _operate(sim: SimType, operation: types.Type) -> Callable[..., int]:
    def implementation(sim: object, operation: int) -> int:
        table = array_at(_table_of(sim), FIRST_FIELD, np.int64)
        return call_address(table[OPERATE], (table[WORLD], np.int64(operation)))

    return implementation


@overload_method(SimType, "forward", jit_options=_INLINED, strict=False)
def _forward(sim: SimType) -> Callable[..., None]:
    operation = PREPARE if sim.resetting else FORWARD

    def implementation(sim: object) -> None:
        if operate(sim, operation) != DONE:
            raise RuntimeError

    return implementation


def holds_numbers(kind: types.Type) -> bool:
    """Whether `put` takes it."""
    if isinstance(kind, types.BaseTuple):
        return all(map(holds_numbers, kind))
    if isinstance(kind, types.Array | types.List):
        return holds_numbers(kind.dtype)
    return isinstance(kind, types.Float | types.Integer | types.Boolean)


def put(target: np.ndarray, position: int, value: object) -> int:
    """Writes the numbers in `value` as far as they fit, and gives the position after all. Only when compiled."""
    raise NotImplementedError


def _put_number(target: np.ndarray, position: int, value: float) -> int:
    if position < len(target):
        target[position] = value
    return position + 1


def _put_array(target: np.ndarray, position: int, value: np.ndarray) -> int:
    for number in value.flat:
        if position < len(target):
            target[position] = number
        position += 1
    return position


def _put_list(target: np.ndarray, position: int, value: list) -> int:
    for item in value:
        position = put(target, position, item)
    return position


@intrinsic
def _put_tuple(_: Context, target: types.Type, position: types.Type, value: types.BaseTuple) -> Definition:
    def codegen(context: BaseContext, builder: ir.IRBuilder, sig: Signature, arguments: Values) -> ir.Value:
        end = arguments[1]
        for kind, item in zip(value, cgutils.unpack_tuple(builder, arguments[2], len(value)), strict=True):
            one = types.int64(target, types.int64, kind)
            end = context.compile_internal(builder, _putter(kind), one, [arguments[0], end, item])
        return end

    return types.int64(target, types.int64, value), codegen


def _put_items(target: np.ndarray, position: int, value: tuple) -> int:
    return _put_tuple(target, position, value)


def _putter(kind: types.Type) -> Callable[..., int]:
    if isinstance(kind, types.BaseTuple):
        return _put_items
    if isinstance(kind, types.List):
        return _put_list
    return _put_array if isinstance(kind, types.Array) else _put_number


@overload(put, jit_options=_INLINED, strict=False)
def _put(target: types.Type, position: types.Type, value: types.Type) -> Callable[..., int]:
    return _putter(value)

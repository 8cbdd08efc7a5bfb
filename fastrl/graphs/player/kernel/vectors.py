"""Arithmetic on float32 vectors. It gives them Python's operators, of which the comparisons yield 1 or 0."""

import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, type_callable

from fastrl._ext.intrinsics import Definition, Values, Vector

Block: TypeAlias = Any  # a Vector, with the operators that only compiled code has
Emitter = Callable[..., ir.Value | None]

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# The floats in one of the target's registers.
REGISTER = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
_INT32 = ir.IntType(32)


def defined(signature: Signature, emit: Emitter) -> Definition:
    """An intrinsic whose code is `emit(builder, *arguments)`."""
    return signature, lambda _, builder, __, arguments: emit(builder, *arguments)


def emit_filled(builder: ir.IRBuilder, scalar: ir.Value, width: int) -> ir.Value:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, width), None))


def emit_call(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, width: int) -> ir.Value:
    return builder.load(builder.bitcast(pointer, ir.VectorType(ir.FloatType(), width).as_pointer()), align=4)


def _store_part(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, count: ir.Value) -> None:
    """Halves the vector down to one register, since a masked store is very slow on some CPUs."""
    width = vector.type.count
    if width <= REGISTER:
        operands = [vector, builder.bitcast(pointer, vector.type.as_pointer()), _INT32(4)]
        operands.append(_first_lanes(builder, count, width))
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.store.v{width}f32.p0"), operands
        )
        return
    half = count.type(width // 2)
    low = _lanes(builder, vector, range(width // 2))
    high = _lanes(builder, vector, range(width // 2, width))
    fills_low = builder.icmp_signed(">=", count, half)
    with builder.if_then(fills_low):
        _store(builder, pointer, low)
    skipped = builder.select(fills_low, half, count.type(0))
    rest = builder.select(fills_low, high, low)
    _store_part(builder, builder.gep(pointer, [skipped]), rest, builder.sub(count, skipped))


def emit_stores(builder: ir.IRBuilder, pointers: Values, vectors: Values, count: ir.Value) -> None:
    """Store the first `count` lanes of each vector, or all if there are no more."""
    is_whole = builder.icmp_signed(">=", count, count.type(vectors[0].type.count))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            for pointer, vector in zip(pointers, vectors, strict=True):
                _store(builder, pointer, vector)
        with part:
            for pointer, vector in zip(pointers, vectors, strict=True):
                _store_part(builder, pointer, vector, count)


def _store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def _lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: range) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _same(like: ir.Value, number: float) -> ir.Value:
    return ir.Constant(like.type, [number] * like.type.count)


def _bits(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.bitcast(vector, ir.VectorType(_INT32, vector.type.count))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, width: int) -> ir.Value:
    """A mask, for a count from 0 to the width."""
    lanes = ir.Constant(ir.VectorType(_INT32, width), list(range(width)))
    return builder.icmp_signed("<", lanes, emit_filled(builder, builder.trunc(count, _INT32), width))


def _define(name: Callable[..., object], emit: Emitter) -> None:
    """Make `name` callable on vectors in compiled code. A scalar among them fills every lane."""

    def result_type(*kinds: types.Type) -> Vector | None:
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        vectors = []
        for value, kind in zip(arguments, signature.args, strict=True):
            if not isinstance(kind, Vector):
                scalar = context.cast(builder, value, kind, types.float32)
                value = emit_filled(builder, scalar, signature.return_type.width)
            vectors.append(value)
        return emit(builder, *vectors)

    arity = len(inspect.signature(emit).parameters) - 1
    typers = {1: lambda x: result_type(x), 2: lambda x, y: result_type(x, y), 3: lambda x, y, z: result_type(x, y, z)}
    type_callable(name)(lambda _: typers[arity])
    for kinds in itertools.product((Vector, types.Number), repeat=arity):
        if Vector in kinds:
            lower_builtin(name, *kinds)(lower)


def _lanewise(emit: Emitter) -> Callable[..., Block]:
    _define(emit, emit)
    return emit


def _comparison(symbol: str) -> Emitter:
    def emit(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, x, y), _same(x, 1.0), _same(x, 0.0))

    return emit


_define(operator.add, lambda builder, x, y: builder.fadd(x, y))
_define(operator.sub, lambda builder, x, y: builder.fsub(x, y))
_define(operator.mul, lambda builder, x, y: builder.fmul(x, y))
_define(operator.truediv, lambda builder, x, y: builder.fdiv(x, y))
_define(operator.lt, _comparison("<"))
_define(operator.le, _comparison("<="))
_define(operator.gt, _comparison(">"))
_define(operator.ge, _comparison(">="))
_define(operator.eq, _comparison("=="))
_define(operator.ne, _comparison("!="))


@_lanewise
def where(builder: ir.IRBuilder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_unordered("!=", condition, _same(x, 0.0)), x, y)


@_lanewise
def merge_bits(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.bitcast(builder.or_(_bits(builder, x), _bits(builder, y)), x.type)


@_lanewise
def absolute(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_call(builder, "fabs", x)


@_lanewise
def floor(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_call(builder, "floor", x)


@_lanewise
def sqrt(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_call(builder, "sqrt", x)


@_lanewise
def power_of_two(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2 ** (n - 127), for the whole number n in the lowest eight bits of x."""
    bits = _bits(builder, x)
    return builder.bitcast(builder.shl(bits, _same(bits, 23)), x.type)


@_lanewise
def exponent(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """floor(log2(x)) of a positive x."""
    bits = _bits(builder, x)
    return builder.sitofp(builder.sub(builder.lshr(bits, _same(bits, 23)), _same(bits, 127)), x.type)


@_lanewise
def mantissa(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """x / 2 ** exponent(x)."""
    bits = _bits(builder, x)
    return builder.bitcast(builder.or_(builder.and_(bits, _same(bits, 0x7FFFFF)), _same(bits, 0x3F800000)), x.type)


@intrinsic(prefer_literal=True)
def zeros(_: Context, width: types.Type) -> Definition:
    vector = Vector(width.literal_value)
    return defined(vector(width), lambda *_: ir.Constant(ir.VectorType(ir.FloatType(), vector.width), None))


@intrinsic
def lane_count(_: Context, vector: Vector) -> Definition:
    return defined(types.int64(vector), lambda *_: ir.IntType(64)(vector.width))


@intrinsic
def load_like(_: Context, pointer: types.Type, like: Vector) -> Definition:
    """As many floats as that vector has."""
    return defined(like(pointer, like), lambda builder, pointer, _: emit_load(builder, pointer, like.width))


@intrinsic
def fill_like(_: Context, number: types.Type, like: Vector) -> Definition:
    return defined(like(types.float32, like), lambda builder, number, _: emit_filled(builder, number, like.width))


@intrinsic
def store_first(_: Context, pointer: types.Type, vector: Vector, count: types.Type) -> Definition:
    """Store the first `count` lanes, or all if there are no more."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value) -> None:
        emit_stores(builder, [pointer], [value], count)

    return defined(types.void(pointer, vector, types.int64), emit)


@intrinsic
def keep_first(_: Context, vector: Vector, count: types.Type, others: types.Type) -> Definition:
    """The vector with the number `others` in all lanes but the first `count`."""

    def emit(builder: ir.IRBuilder, value: ir.Value, count: ir.Value, others: ir.Value) -> ir.Value:
        mask = _first_lanes(builder, count, vector.width)
        return builder.select(mask, value, emit_filled(builder, others, vector.width))

    return defined(vector(vector, types.int64, types.float32), emit)


@intrinsic
def largest_lane(_: Context, vector: Vector) -> Definition:
    """NaN if any lane is."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        kind = ir.FunctionType(ir.FloatType(), [value.type])
        name = f"llvm.vector.reduce.fmaximum.v{vector.width}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return defined(types.float32(vector), emit)

"""Arithmetic on float32 vectors. It gives them Python's operators, of which the comparisons yield 1 or 0."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, type_callable

from fastrl._ext.intrinsics import Vector

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# The floats in one of the target's registers.
REGISTER = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
_INT32 = ir.IntType(32)


def _filled(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, width), None))


def _same(like: Any, number: float) -> Any:
    return ir.Constant(like.type, [number] * like.type.count)


def _bits(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(_INT32, vector.type.count))


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    """A mask, for a count from 0 to the width."""
    lanes = ir.Constant(ir.VectorType(_INT32, width), list(range(width)))
    return builder.icmp_signed("<", lanes, _filled(builder, builder.trunc(count, _INT32), width))


def _load(builder: Any, pointer: Any, width: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(ir.FloatType(), width).as_pointer()), align=4)


def _define(name: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Make `name` callable on vectors in compiled code. A scalar among them fills every lane."""

    def result_type(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = []
        for value, kind in zip(arguments, signature.args, strict=True):
            if not isinstance(kind, Vector):
                value = _filled(builder, context.cast(builder, value, kind, types.float32), signature.return_type.width)
            vectors.append(value)
        return emit(builder, *vectors)

    typers = {1: lambda x: result_type(x), 2: lambda x, y: result_type(x, y), 3: lambda x, y, z: result_type(x, y, z)}
    type_callable(name)(lambda _: typers[arity])
    lower_builtin(name, Vector, *[Vector] * (arity - 1))(lower)
    if arity == 2:
        lower_builtin(name, Vector, types.Number)(lower)
        lower_builtin(name, types.Number, Vector)(lower)
    if arity == 3:
        for rest in (Vector, types.Number), (types.Number, Vector), (types.Number, types.Number):
            lower_builtin(name, Vector, *rest)(lower)
    return name


def _lanewise(emit: Callable[..., Any]) -> Any:
    return _define(emit, emit.__code__.co_argcount - 1, emit)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, x, y), _same(x, 1.0), _same(x, 0.0))

    return emit


_OPERATORS = {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
    operator.lt: _comparison("<"),
    operator.le: _comparison("<="),
    operator.gt: _comparison(">"),
    operator.ge: _comparison(">="),
    operator.eq: _comparison("=="),
    operator.ne: _comparison("!="),
}
for _operator, _emit in _OPERATORS.items():
    _define(_operator, 2, _emit)


@_lanewise
def where(builder: Any, condition: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, _same(x, 0.0)), x, y)


@_lanewise
def merge_bits(builder: Any, x: Any, y: Any) -> Any:
    return builder.bitcast(builder.or_(_bits(builder, x), _bits(builder, y)), x.type)


@_lanewise
def absolute(builder: Any, x: Any) -> Any:
    return _call(builder, "fabs", x)


@_lanewise
def floor(builder: Any, x: Any) -> Any:
    return _call(builder, "floor", x)


@_lanewise
def sqrt(builder: Any, x: Any) -> Any:
    return _call(builder, "sqrt", x)


@_lanewise
def power_of_two(builder: Any, x: Any) -> Any:
    """2 ** (n - 127), for the whole number n in the lowest eight bits of x."""
    bits = _bits(builder, x)
    return builder.bitcast(builder.shl(bits, _same(bits, 23)), x.type)


@_lanewise
def exponent(builder: Any, x: Any) -> Any:
    """floor(log2(x)) of a positive x."""
    bits = _bits(builder, x)
    return builder.sitofp(builder.sub(builder.lshr(bits, _same(bits, 23)), _same(bits, 127)), x.type)


@_lanewise
def mantissa(builder: Any, x: Any) -> Any:
    """x / 2 ** exponent(x)."""
    bits = _bits(builder, x)
    return builder.bitcast(builder.or_(builder.and_(bits, _same(bits, 0x7FFFFF)), _same(bits, 0x3F800000)), x.type)


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    vector = Vector(width.literal_value)
    return vector(width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def load_like(_: Any, pointer: Any, vector: Any) -> Any:
    """As many floats as the vector has."""
    return vector(pointer, vector), lambda _, builder, __, arguments: _load(builder, arguments[0], vector.width)


@intrinsic
def fill_like(_: Any, number: Any, vector: Any) -> Any:
    return vector(types.float32, vector), lambda _, builder, __, values: _filled(builder, values[0], vector.width)


@intrinsic
def store_first(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Store the first `count` lanes, or all if there are no more."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, value, count = arguments
        pointer = builder.bitcast(pointer, value.type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.width)), likely=True) as (whole, part):
            with whole:
                builder.store(value, pointer, align=4)
            with part:
                operands = [value, pointer, _INT32(4), _first_lanes(builder, count, vector.width)]
                kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
                name = f"llvm.masked.store.v{vector.width}f32.p0"
                builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return types.void(pointer, vector, types.int64), codegen


@intrinsic
def keep_first(_: Any, vector: Any, count: Any, others: Any) -> Any:
    """The vector with the number `others` in all lanes but the first `count`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, count, others = arguments
        return builder.select(_first_lanes(builder, count, vector.width), value, _filled(builder, others, vector.width))

    return vector(vector, types.int64, types.float32), codegen


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    """NaN if any lane is."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [arguments[0].type])
        name = f"llvm.vector.reduce.fmaximum.v{vector.width}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return types.float32(vector), codegen


@intrinsic(prefer_literal=True)
def repeated(_: Any, vector: Any, height: Any) -> Any:
    """A tile, which is a tuple of vectors that stay in registers."""
    tile = types.UniTuple(vector, height.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, tile, [arguments[0]] * tile.count)

    return tile(vector, height), codegen


@intrinsic
def add_outer_product(_: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """tile[i] + column[i * stride] * vector, for each i."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, column, stride, right = arguments
        rows = []
        for i, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            left = builder.load(builder.gep(column, [builder.mul(stride, stride.type(i))]))
            rows.append(_call(builder, "fmuladd", _filled(builder, left, vector.width), right, total))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, column, types.int64, vector), codegen


@intrinsic
def load_transposed(_: Any, pointer: Any, stride: Any, count: Any) -> Any:
    """The columns of a square of REGISTER rows that are `stride` apart. Only the first `count` rows are read."""
    tile = types.UniTuple(Vector(REGISTER), REGISTER)
    half = REGISTER // 2
    zipped = [lane for pair in zip(range(REGISTER), range(REGISTER, 2 * REGISTER), strict=True) for lane in pair]
    masks = [ir.Constant(ir.VectorType(_INT32, REGISTER), lanes) for lanes in (zipped[:REGISTER], zipped[REGISTER:])]

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, stride, count = arguments
        rows = []
        for row in map(count.type, range(REGISTER)):
            row = builder.select(builder.icmp_signed("<", row, count), row, count.type(0))
            rows.append(_load(builder, builder.gep(pointer, [builder.mul(row, stride)]), REGISTER))
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        return context.make_tuple(builder, tile, rows)

    return tile(pointer, types.int64, types.int64), codegen

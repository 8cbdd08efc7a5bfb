"""A tile is a tuple of vectors, its rows, that stay in registers. In memory the rows are `stride` floats apart."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from fastrl._ext.intrinsics import Definition, Vector
from fastrl.graphs.player.kernel.vectors import REGISTER, defined, emit_call, emit_filled, emit_load, emit_stores

Tile = tuple[Vector, ...]


def _starts(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, count: int) -> list[ir.Value]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(count)]


def _rows_at(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, tile: types.UniTuple) -> list[ir.Value]:
    return [emit_load(builder, start, tile.dtype.width) for start in _starts(builder, pointer, stride, tile.count)]


@intrinsic(prefer_literal=True)
def repeated(_: Context, vector: Vector, height: types.Type) -> Definition:
    tile = types.UniTuple(vector, height.literal_value)
    return defined(tile(vector, height), lambda builder, row, _: cgutils.pack_array(builder, [row] * tile.count))


@intrinsic
def add_outer_product(_: Context, tile: types.Type, column: types.Type, stride: types.Type, row: Vector) -> Definition:
    """tile[i] + column[i * stride] * row, for each i."""

    def emit(builder: ir.IRBuilder, totals: ir.Value, column: ir.Value, stride: ir.Value, right: ir.Value) -> ir.Value:
        rows = []
        for i, start in enumerate(_starts(builder, column, stride, tile.count)):
            left = emit_filled(builder, builder.load(start), row.width)
            rows.append(emit_call(builder, "fmuladd", left, right, builder.extract_value(totals, i)))
        return cgutils.pack_array(builder, rows)

    return defined(tile(tile, column, types.int64, row), emit)


@intrinsic
def add_rows(_: Context, tile: types.Type, pointer: types.Type, stride: types.Type) -> Definition:
    def emit(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value, stride: ir.Value) -> ir.Value:
        pairs = zip(cgutils.unpack_tuple(builder, value), _rows_at(builder, pointer, stride, tile), strict=True)
        return cgutils.pack_array(builder, [builder.fadd(*pair) for pair in pairs])

    return defined(tile(tile, pointer, types.int64), emit)


@intrinsic
def rectified(_: Context, tile: types.Type) -> Definition:
    """ReLU. A NaN stays."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        rows = cgutils.unpack_tuple(builder, value)
        zero = rows[0].type(None)
        return cgutils.pack_array(builder, [builder.select(builder.fcmp_ordered("<", x, zero), zero, x) for x in rows])

    return defined(tile(tile), emit)


@intrinsic
def gated(_: Context, tile: types.Type, pointer: types.Type, stride: types.Type) -> Definition:
    """The tile times 1 where the floats in memory are positive, and times 0 elsewhere."""

    def emit(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value, stride: ir.Value) -> ir.Value:
        rows = []
        for i, gate in enumerate(_rows_at(builder, pointer, stride, tile)):
            zero = gate.type(None)
            factor = builder.select(builder.fcmp_ordered(">", gate, zero), gate.type([1.0] * gate.type.count), zero)
            rows.append(builder.fmul(builder.extract_value(value, i), factor))
        return cgutils.pack_array(builder, rows)

    return defined(tile(tile, pointer, types.int64), emit)


@intrinsic
def store_rows(_: Context, pointer: types.Type, stride: types.Type, tile: types.Type, count: types.Type) -> Definition:
    """The first `count` lanes of each, or all if there are no more."""

    def emit(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, value: ir.Value, count: ir.Value) -> None:
        emit_stores(builder, _starts(builder, pointer, stride, tile.count), cgutils.unpack_tuple(builder, value), count)

    return defined(types.void(pointer, types.int64, tile, types.int64), emit)


@intrinsic
def load_transposed(_: Context, pointer: types.Type, stride: types.Type, count: types.Type) -> Definition:
    """The columns of a square of REGISTER rows. Only the first `count` rows are read."""
    half = REGISTER // 2
    zipped = [lane for pair in zip(range(REGISTER), range(REGISTER, 2 * REGISTER), strict=True) for lane in pair]
    masks = [ir.VectorType(ir.IntType(32), REGISTER)(lanes) for lanes in (zipped[:REGISTER], zipped[REGISTER:])]

    def emit(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, count: ir.Value) -> ir.Value:
        rows = []
        for row in map(count.type, range(REGISTER)):
            row = builder.select(builder.icmp_signed("<", row, count), row, count.type(0))
            rows.append(emit_load(builder, builder.gep(pointer, [builder.mul(row, stride)]), REGISTER))
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        return cgutils.pack_array(builder, rows)

    return defined(types.UniTuple(Vector(REGISTER), REGISTER)(pointer, types.int64, types.int64), emit)

"""Chains of element-wise operations and reductions, in one pass over memory.

A block of floats stays in registers while the chain's codes act on it in turn.
"""

import math

from fastrl._ext.intrinsics import at_least, sum_lanes
from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel import functions
from fastrl.graphs.player.kernel.codes import (
    BLOCK,
    CODE,
    DOUBLE_BLOCK,
    EXTENT_I,
    EXTENT_J,
    EXTENT_K,
    OPERAND_COUNT,
    SPLAT,
    STRIDE_I,
    STRIDE_J,
    STRIDE_K,
    Code,
)
from fastrl.graphs.player.kernel.machine import Floats, Words
from fastrl.graphs.player.kernel.operands import element, operand_at
from fastrl.graphs.player.kernel.vectors import (
    REGISTER,
    Block,
    absolute,
    fill_like,
    floor,
    keep_first,
    lane_count,
    largest_lane,
    load_like,
    merge_bits,
    sqrt,
    store_first,
    where,
    zeros,
)


@inlined
def _binary(code: int, x: Block, y: Block) -> Block:
    if code == Code.LOAD:
        return y
    if code == Code.ADD:
        return x + y
    if code == Code.SUBTRACT:
        return x - y
    if code == Code.SUBTRACT_FROM:
        return y - x
    if code == Code.MULTIPLY:
        return x * y
    if code == Code.DIVIDE:
        return x / y
    if code == Code.DIVIDE_INTO:
        return y / x
    if code == Code.MAXIMUM:
        return functions.maximum(x, y)
    if code == Code.MINIMUM:
        return functions.minimum(x, y)
    if code == Code.LESS:
        return x < y
    if code == Code.LESS_EQUAL:
        return x <= y
    if code == Code.GREATER:
        return x > y
    if code == Code.GREATER_EQUAL:
        return x >= y
    if code == Code.EQUAL:
        return x == y
    if code == Code.NOT_EQUAL:
        return x != y
    if code == Code.KEEP_IF:
        return where(y, x, 0.0)
    if code == Code.KEEP_UNLESS:
        return where(y, 0.0, x)
    if code == Code.MERGE:
        return merge_bits(x, y)
    if code == Code.GATE:
        return x * (y > 0.0)
    if code == Code.TANH_SLOPE:
        return x * (1.0 - y * y)
    return x * y * (1.0 - y)


@inlined
def _unary(code: int, x: Block) -> Block:
    if code == Code.RELU:
        return at_least(x, 0.0)
    if code == Code.ABS:
        return absolute(x)
    if code == Code.FLOOR:
        return floor(x)
    if code == Code.SQRT:
        return sqrt(x)
    if code == Code.EXP:
        return functions.exp(x)
    if code == Code.EXPM1:
        return functions.expm1(x)
    if code == Code.LOG:
        return functions.log(x)
    if code == Code.LOG1P:
        return functions.log1p(x)
    if code == Code.ELU:
        return functions.elu(x)
    if code == Code.TANH:
        return functions.tanh(x)
    return functions.sigmoid(x)


@inlined
def _reduce_lanes(code: int, place: Floats, x: Block, count: int, is_first: bool) -> None:
    if code == Code.SUM_INTO:
        total = sum_lanes(keep_first(x, count, 0.0))
        place[0] = total if is_first else place[0] + total
    else:
        largest = largest_lane(keep_first(x, count, -math.inf))
        if is_first or largest > place[0] or largest != largest:
            place[0] = largest


@inlined
def _reduce_blocks(code: int, place: Floats, x: Block, count: int, is_first: bool) -> None:
    if not is_first:
        earlier = load_like(place, x)
        x = earlier + x if code == Code.SUM_INTO else functions.maximum(earlier, x)
    store_first(place, x, count)


@inlined
def _play_chain(arena: Floats, operands: Words, length: int, i: int, j: int, k: int, x: Block, count: int) -> None:
    for index in range(length):
        operand = operand_at(operands, index)
        code = operand[CODE]
        place = element(arena, operand, i, j, k)
        if code < Code.STORE:
            x = _binary(code, x, fill_like(place[0], x) if operand[SPLAT] else load_like(place, x))
        elif code == Code.SPILL:
            store_first(place, x, lane_count(x))
        elif code == Code.STORE:
            store_first(place, x, count)
        elif code > Code.MAX_INTO:
            x = _unary(code, x)
        else:
            is_first = (i == 0 or operand[STRIDE_I] != 0) and (j == 0 or operand[STRIDE_J] != 0)
            if operand[STRIDE_K] == 0:
                _reduce_lanes(code, place, x, count, is_first and k == 0)
            else:
                _reduce_blocks(code, place, x, count, is_first)


def play_map(arena: Floats, instruction: Words, operands: Words) -> int:
    length = instruction[OPERAND_COUNT]
    extent = instruction[EXTENT_K]
    for i in range(instruction[EXTENT_I]):
        for j in range(instruction[EXTENT_J]):
            doubled = 0
            if REGISTER == 16:
                doubled = extent - extent % DOUBLE_BLOCK
                for k in range(0, doubled, DOUBLE_BLOCK):
                    _play_chain(arena, operands, length, i, j, k, zeros(DOUBLE_BLOCK), DOUBLE_BLOCK)
            for k in range(doubled, extent, BLOCK):
                _play_chain(arena, operands, length, i, j, k, zeros(BLOCK), min(extent - k, BLOCK))
    return 0

"""The routines that take operands at any strides: copies, and calls of the C library's functions."""

import math

from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import CODE, EXTENT_I, EXTENT_J, EXTENT_K, STRIDE_J, STRIDE_K, Function
from fastrl.graphs.player.kernel.machine import Floats, Words, shifted
from fastrl.graphs.player.kernel.operands import element, operand_at
from fastrl.graphs.player.kernel.tiles import load_transposed, store_rows
from fastrl.graphs.player.kernel.vectors import REGISTER, store_first


@inlined
def _transpose(target: Floats, target_stride: int, source: Floats, source_stride: int, height: int, width: int) -> None:
    """target[j * target_stride + k] = source[k * source_stride + j]"""
    for j in range(0, height, REGISTER):
        for k in range(0, width, REGISTER):
            tile = load_transposed(shifted(source, k * source_stride + j), source_stride, width - k)
            corner = shifted(target, j * target_stride + k)
            if j + REGISTER <= height:
                store_rows(corner, target_stride, tile, width - k)
            else:
                for index in range(height - j):
                    store_first(shifted(corner, index * target_stride), tile[index], width - k)


def play_copy(arena: Floats, instruction: Words, operands: Words) -> int:
    target = operand_at(operands, 0)
    source = operand_at(operands, 1)
    height = instruction[EXTENT_J]
    width = instruction[EXTENT_K]
    target_stride = target[STRIDE_K]
    source_stride = source[STRIDE_K]
    for i in range(instruction[EXTENT_I]):
        if target_stride == 1 and source[STRIDE_J] == 1 and min(height, width) > 2:
            corner = element(arena, source, i, 0, 0)
            _transpose(element(arena, target, i, 0, 0), target[STRIDE_J], corner, source_stride, height, width)
            continue
        for j in range(height):
            written = element(arena, target, i, j, 0)
            read = element(arena, source, i, j, 0)
            for k in range(width):
                written[k * target_stride] = read[k * source_stride]
    return 0


@inlined
def _evaluate(function: int, x: float, y: float) -> float:
    if function == Function.POW:
        return math.pow(x, y)
    if function == Function.SIN:
        return math.sin(x)
    if function == Function.COS:
        return math.cos(x)
    if function == Function.ERF:
        return math.erf(x)
    if function == Function.ERFC:
        return math.erfc(x)
    return math.atan2(x, y)


def play_call(arena: Floats, instruction: Words, operands: Words) -> int:
    for i in range(instruction[EXTENT_I]):
        for j in range(instruction[EXTENT_J]):
            for k in range(instruction[EXTENT_K]):
                x = element(arena, operand_at(operands, 1), i, j, k)[0]
                y = element(arena, operand_at(operands, 2), i, j, k)[0]
                element(arena, operands, i, j, k)[0] = _evaluate(operands[CODE], x, y)
    return 0

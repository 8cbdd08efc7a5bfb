"""Matrix products, a tile of registers at a time. Each element is summed in the order of j, whatever its tile."""

from fastrl._ext.intrinsics import Vector, at_least
from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import CODE, EXTENT_I, EXTENT_J, EXTENT_K, STRIDE_I, STRIDE_J, Finish
from fastrl.graphs.player.kernel.machine import shifted
from fastrl.graphs.player.kernel.operands import Floats, Words, element, fetch, operand_at
from fastrl.graphs.player.kernel.vectors import REGISTER, add_outer_product, load_like, repeated, store_first, zeros

TARGET, LEFT, RIGHT, ADDEND, GATE = range(5)
# Six rows of this width fill three quarters of the registers: AVX-512 has 32 of them, and older CPUs have 16.
_WIDE = 64 if REGISTER == 16 else 2 * REGISTER
_HALF = _WIDE // 2
_QUARTER = max(_WIDE // 4, REGISTER)


@inlined
def _play_tile(arena: Floats, instruction: Words, operands: Words, i: int, k: int, tile: tuple[Vector, ...]) -> None:
    left = operand_at(operands, LEFT)
    right = operand_at(operands, RIGHT)
    column = element(arena, left, i, 0, 0)
    row = element(arena, right, 0, 0, k)
    for _ in range(instruction[EXTENT_J]):
        tile = add_outer_product(tile, column, left[STRIDE_I], load_like(row, tile[0]))
        column = shifted(column, left[STRIDE_J])
        row = shifted(row, right[STRIDE_J])

    target = operand_at(operands, TARGET)
    addend = operand_at(operands, ADDEND)
    finish = target[CODE]
    count = instruction[EXTENT_K] - k
    for index in range(len(tile)):
        x = tile[index] + fetch(element(arena, addend, i + index, 0, k), addend, tile[0])
        if finish == Finish.RELU:
            x = at_least(x, 0.0)
        elif finish == Finish.GATE:
            x = x * (load_like(element(arena, operand_at(operands, GATE), i + index, 0, k), x) > 0.0)
        store_first(element(arena, target, i + index, 0, k), x, count)


@inlined
def _play_panel(arena: Floats, instruction: Words, operands: Words, k: int, zero: Vector) -> None:
    """All rows of as many columns as `zero` has lanes."""
    i = 0
    while i < instruction[EXTENT_I]:
        remaining = instruction[EXTENT_I] - i
        if remaining >= 6 and remaining != 8:
            _play_tile(arena, instruction, operands, i, k, repeated(zero, 6))
            i += 6
        elif remaining >= 4:
            _play_tile(arena, instruction, operands, i, k, repeated(zero, 4))
            i += 4
        elif remaining >= 2:
            _play_tile(arena, instruction, operands, i, k, repeated(zero, 2))
            i += 2
        else:
            _play_tile(arena, instruction, operands, i, k, repeated(zero, 1))
            i += 1


def play_product(arena: Floats, instruction: Words, operands: Words) -> int:
    k = 0
    while k < instruction[EXTENT_K]:
        remaining = instruction[EXTENT_K] - k
        if remaining > _HALF + _QUARTER:
            _play_panel(arena, instruction, operands, k, zeros(_WIDE))
            k += _WIDE
        elif remaining > _QUARTER:
            _play_panel(arena, instruction, operands, k, zeros(_HALF))
            k += _HALF
        else:
            _play_panel(arena, instruction, operands, k, zeros(_QUARTER))
            k += _QUARTER
    return 0

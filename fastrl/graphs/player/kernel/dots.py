"""Products with so few rows that it would take longer to transpose the right factor than to multiply by it."""

from fastrl._ext.intrinsics import multiply_add, sum_lanes
from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import EXTENT_I, EXTENT_J, EXTENT_K, STRIDE_K
from fastrl.graphs.player.kernel.machine import Floats, Words, shifted
from fastrl.graphs.player.kernel.operands import element, operand_at
from fastrl.graphs.player.kernel.vectors import keep_first, load_like, zeros

_LANES = 16


@inlined
def _dot(left: Floats, right: Floats, depth: int) -> float:
    total = zeros(_LANES)
    whole = depth - depth % _LANES
    for j in range(0, whole, _LANES):
        total = multiply_add(load_like(shifted(left, j), total), load_like(shifted(right, j), total), total)
    if whole < depth:
        last = load_like(shifted(left, whole), total) * load_like(shifted(right, whole), total)
        total = total + keep_first(last, depth - whole, 0.0)
    return sum_lanes(total)


def play_dot(arena: Floats, instruction: Words, operands: Words) -> int:
    left = operand_at(operands, 1)
    right = operand_at(operands, 2)
    depth = instruction[EXTENT_J]
    for i in range(instruction[EXTENT_I]):
        target = element(arena, operands, i, 0, 0)
        row = element(arena, left, i, 0, 0)
        column = element(arena, right, i, 0, 0)
        for k in range(instruction[EXTENT_K]):
            target[k * operands[STRIDE_K]] = _dot(row, shifted(column, k * right[STRIDE_K]), depth)
    return 0

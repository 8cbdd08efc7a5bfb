"""How a routine finds its operands."""

from numba import types

from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import BASE, OPERAND_WIDTH, STRIDE_I, STRIDE_J, STRIDE_K
from fastrl.graphs.player.kernel.machine import FLOATS, WORDS, Floats, Words, shifted

# routine(arena, instruction, its first operand)
ROUTINE_SIGNATURE = types.int64(FLOATS, WORDS, WORDS)


@inlined
def operand_at(operands: Words, index: int) -> Words:
    return shifted(operands, index * OPERAND_WIDTH)


@inlined
def element(arena: Floats, operand: Words, i: int, j: int, k: int) -> Floats:
    return shifted(arena, operand[BASE] + i * operand[STRIDE_I] + j * operand[STRIDE_J] + k * operand[STRIDE_K])

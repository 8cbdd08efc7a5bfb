"""How a routine finds its operands."""

from typing import Any, TypeAlias

from numba.core import types

from fastrl._ext.intrinsics import Vector
from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import BASE, OPERAND_WIDTH, SPLAT, STRIDE_I, STRIDE_J, STRIDE_K
from fastrl.graphs.player.kernel.machine import FLOATS, WORDS, shifted
from fastrl.graphs.player.kernel.vectors import fill_like, load_like

Floats: TypeAlias = Any  # float *
Words: TypeAlias = Any  # int64_t *
Block: TypeAlias = Any  # a Vector, with the operators that only compiled code has
# routine(arena, instruction, its first operand)
ROUTINE_SIGNATURE = types.int64(FLOATS, WORDS, WORDS)


@inlined
def operand_at(operands: Words, index: int) -> Words:
    return shifted(operands, index * OPERAND_WIDTH)


@inlined
def element(arena: Floats, operand: Words, i: int, j: int, k: int) -> Floats:
    return shifted(arena, operand[BASE] + i * operand[STRIDE_I] + j * operand[STRIDE_J] + k * operand[STRIDE_K])


@inlined
def fetch(place: Floats, operand: Words, like: Vector) -> Vector:
    if operand[SPLAT]:
        return fill_like(place[0], like)
    return load_like(place, like)

"""A forward pass for one row, inside a rollout kernel.

Threads share the program and its constants, and each member of a population has weights of its own. So neither lies in
the arena: before each pass, the operands that read them are pointed to where they are.
"""

import functools

from numba import types
from numba.core.ccallback import CFunc

from fastrl._ext.intrinsics import call_address
from fastrl._ext.jit import callback
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.kernel.machine import floats_at, shifted, words_at

# The words with which a table begins. The instructions follow, then the operands, their homes and the constants.
FUNCTION, INSTRUCTION_COUNT, OPERAND_COUNT, CONSTANTS, INPUT, INPUTS, OUTPUT, OUTPUTS, BOUND, ROUTINES = range(10)
HEADER = ROUTINES + len(codes.Routine)
# The homes of operands.
IN_ARENA, IN_WEIGHTS, IN_CONSTANTS = range(3)


def _play_row(address: int, weights: int, arena: int, row: int) -> int:
    table = words_at(address)
    instructions = address + 8 * HEADER
    operands = words_at(instructions + 8 * codes.INSTRUCTION_WIDTH * table[INSTRUCTION_COUNT])
    homes = shifted(operands, codes.OPERAND_WIDTH * table[OPERAND_COUNT])
    bound = arena + 4 * table[BOUND]
    shifts = (0, (weights - arena) // 4, (address + 8 * table[CONSTANTS] - arena) // 4)
    for i in range(codes.OPERAND_WIDTH * table[OPERAND_COUNT]):
        words_at(bound)[i] = operands[i]
    for i in range(table[OPERAND_COUNT]):
        words_at(bound)[codes.OPERAND_WIDTH * i + codes.BASE] += shifts[homes[i]]

    inputs = shifted(floats_at(arena), table[INPUT])
    for i in range(table[INPUTS]):
        inputs[i] = floats_at(row)[i]
    for i in range(table[INSTRUCTION_COUNT]):
        at = instructions + 8 * codes.INSTRUCTION_WIDTH * i
        instruction = words_at(at)
        first = bound + 8 * codes.OPERAND_WIDTH * instruction[codes.FIRST_OPERAND]
        call_address(table[ROUTINES + instruction[codes.ROUTINE]], (arena, at, first))
    outputs = shifted(floats_at(arena), table[OUTPUT])
    for i in range(table[OUTPUTS]):
        floats_at(row)[i] = outputs[i]
    return 0


@functools.cache
def compiled_row() -> CFunc:
    """The C function play(table, weights, arena, row), which replaces the row's inputs by its outputs."""
    return callback(_play_row, types.int64(*[types.int64] * 4), _play_row)

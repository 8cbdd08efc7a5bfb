"""Rough times in nanoseconds, on a core with AVX2. They steer the schedule, and never touch a result."""

import math

from fastrl.graphs.player.kernel.codes import BLOCK, Code, Routine
from fastrl.graphs.player.lowering.operations import Operation

HANDOVER = 400.0  # for one thread to see that another has finished
ANNOUNCEMENT = 100.0  # for the other to say so
FLOAT_TRANSFER = 0.4  # for a float to reach another core
_INSTRUCTION = 15.0
_TERM = 6.0
_SLOW_TERMS: dict[int, float] = dict.fromkeys((Code.DIVIDE, Code.DIVIDE_INTO, Code.SQRT), 12.0)
_SLOW_TERMS |= dict.fromkeys((Code.EXP, Code.EXPM1, Code.LOG, Code.LOG1P, Code.ELU, Code.TANH, Code.SIGMOID), 24.0)
_PER_FLOAT = {Routine.COPY: 0.2, Routine.DOT: 0.06, Routine.CALL: 10.0, Routine.UNIFORM: 2.0}
_VECTOR = 16
_MULTIPLY_ADD = 0.35


def duration(operation: Operation) -> float:
    *outer, width = operation.shape
    if operation.routine == Routine.PRODUCT:
        height, depth = outer
        work = max(height, 2) * (depth + 4) * math.ceil(width / _VECTOR) * _MULTIPLY_ADD
    elif operation.routine == Routine.MAP:
        chain = _TERM + sum(_SLOW_TERMS.get(term.code, _TERM) for term in operation.terms)
        work = math.prod(outer) * math.ceil(width / BLOCK) * chain
    else:
        work = operation.size * _PER_FLOAT[operation.routine]
    return _INSTRUCTION + work

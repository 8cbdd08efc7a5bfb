"""Writes scheduled operations as the tables that the kernel reads."""

import math

import numpy as np

from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.kernel.codes import Routine
from fastrl.graphs.player.lowering.allocation import Arena
from fastrl.graphs.player.lowering.chains import Link, chain_of, scratch_slots
from fastrl.graphs.player.lowering.operations import Operation
from fastrl.graphs.player.lowering.scheduling import Task
from fastrl.graphs.player.lowering.views import Role, Shape, View

_AXES = 3


def _runs_of_axes(shape: Shape, views: list[View]) -> list[list[int]]:
    """Neighbouring axes that all views step through evenly are one loop. There are at least three, perhaps empty."""
    runs = [[len(shape) - 1]]
    for axis in reversed(range(len(shape) - 1)):
        inner = runs[0][0]
        if shape[axis] == 1:
            continue
        if all(view.strides[axis] == view.strides[inner] * shape[inner] for view in views):
            runs[0].insert(0, axis)
        else:
            runs.insert(0, [axis])
    return [[] for _ in range(_AXES - len(runs))] + runs


def _links_of(operation: Operation) -> list[Link]:
    if operation.routine == Routine.MAP:
        return chain_of(operation.terms)
    code, target, sources = operation.terms[0]
    return [(code, view) for view in (target, *sources)]


class Encoder:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._instructions: list[list[int]] = []
        self._operands: list[list[int]] = []
        self._scratch: dict[tuple[int, int], int] = {}  # by lane and slot

    def _address_of(self, view: View) -> int:
        return self._arena.offsets[view.buffer] + view.offset

    def _scratch_address(self, lane: int, slot: int) -> int:
        if (lane, slot) not in self._scratch:
            self._scratch[lane, slot] = self._arena.reserve(codes.DOUBLE_BLOCK)
        return self._scratch[lane, slot]

    def _add(self, operation: Operation, lane: int) -> None:
        links = _links_of(operation)
        slots = scratch_slots(links) if operation.routine == Routine.MAP else {}
        shape = operation.shape
        views = operation.sources() + operation.writes()
        runs = [[0], [1], [2]] if operation.is_product else _runs_of_axes(shape, views)
        extents = [math.prod(shape[axis] for axis in run) for run in runs]
        guard = codes.UNGUARDED if operation.guard is None else self._address_of(operation.guard)
        for position in np.ndindex(*extents[:-_AXES]):  # Any further axes are written out.
            self._instructions.append([operation.routine, guard, len(self._operands), len(links), *extents[-_AXES:]])
            for code, view in links:
                if view.buffer.role is Role.REGISTER:
                    self._operands.append([code, 0, self._scratch_address(lane, slots.get(view.buffer, 0)), 0, 0, 0])
                    continue
                strides = [view.strides[run[-1]] if run else 0 for run in runs]
                base = self._address_of(view) + sum(map(int.__mul__, position, strides))
                self._operands.append([code, strides[-1] == 0, base, *strides[-_AXES:]])

    def tables(self, tasks: list[Task]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The instructions, the operands and the tasks."""
        rows = []
        for task in tasks:
            start = len(self._instructions)
            for operation in task.operations:
                self._add(operation, task.lane)
            rows.append([task.lane, start, len(self._instructions), *task.needs])
        instructions = np.array(self._instructions, np.int64).reshape(-1, codes.INSTRUCTION_WIDTH)
        operands = np.array(self._operands, np.int64).reshape(-1, codes.OPERAND_WIDTH)
        return instructions, operands, np.array(rows, np.int64)

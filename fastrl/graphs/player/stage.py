"""The memory and the threads with which a program is played."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._base.threads import in_background
from fastrl.graphs.player.bytecode import Bytecode, Place
from fastrl.graphs.player.kernel import codes, steps

# Waking a thread costs the caller a tenth of this, and the thread arrives after a quarter of it.
_NANOSECONDS_WORTH_HELP = 200_000


class Stage:
    """An arena for checked bytecode, for one caller at a time.

    `state`, `batch`, `scalars` and `outputs` are arrays in the arena. Compiled code plays one step on them with
    `call_address(stage.step_function, (stage.control_address,))`, which updates the state in place.
    """

    def __init__(self, bytecode: Bytecode, arena: np.ndarray | None = None) -> None:
        self._bytecode = bytecode  # The control block points into it.
        self.arena = aligned_zeros((bytecode.arena_size,), np.float32) if arena is None else arena
        self.arena[: len(bytecode.constants)] = bytecode.constants
        self.state = [self._array_at(place) for place in bytecode.places.state]
        self.batch = [self._array_at(place) for place in bytecode.places.batch]
        self.scalars = [self._array_at(place) for place in bytecode.places.scalars]
        self.outputs = {name: self._array_at(place) for name, place in bytecode.places.outputs.items()}
        self._lane_count = bytecode.tasks.shape[1] - codes.NEEDS
        self._control = self._control_block()
        self.arena_address: int = self.arena.ctypes.data
        self.control_address: int = self._control.ctypes.data
        self.step_function: int = steps.compiled_step().address
        if self._lane_count > 1:
            steps.compiled_helper()

    def _array_at(self, place: Place) -> np.ndarray:
        return self.arena[place.offset : place.offset + place.size].reshape(place.shape)

    def _control_block(self) -> np.ndarray:
        bytecode = self._bytecode
        control = aligned_zeros((steps.STAMPS + steps.SPACING * len(bytecode.tasks),), np.int64)
        control[steps.ARENA] = self.arena.ctypes.data
        control[steps.INSTRUCTIONS] = bytecode.instructions.ctypes.data
        control[steps.INSTRUCTION_COUNT] = len(bytecode.instructions)
        control[steps.OPERANDS] = bytecode.operands.ctypes.data
        control[steps.TASKS] = bytecode.tasks.ctypes.data
        control[steps.TASK_COUNT] = len(bytecode.tasks)
        control[steps.LANE_COUNT] = self._lane_count
        for routine in set(bytecode.instructions[:, codes.ROUTINE].tolist()):
            control[steps.ROUTINES + routine] = steps.compiled_routine(codes.Routine(routine)).address
        return control

    @contextlib.contextmanager
    def helped(self, step_count: int) -> Iterator[None]:
        """Other threads share the steps that are played in the block, if that many are worth waking them for."""
        if self._lane_count == 1 or step_count * self._bytecode.nanoseconds < _NANOSECONDS_WORTH_HELP:
            yield
            return
        shift = int(self._control[steps.SHIFT]) + 1
        try:
            self._control[steps.SHIFT] = shift
            with contextlib.suppress(RuntimeError):  # No thread can start, as when Python is exiting.
                for lane in range(1, self._lane_count):
                    in_background(functools.partial(self._help, lane, shift))
            yield
        finally:
            self._control[steps.SHIFT] = shift + 1

    def _help(self, lane: int, shift: int) -> None:
        """Nobody waits for a helper to leave. Being a method, it keeps the arena alive until then."""
        steps.compiled_helper().ctypes(self.control_address, lane, shift)

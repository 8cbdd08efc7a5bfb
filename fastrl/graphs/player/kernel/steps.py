"""One step of a program, on one thread or on several.

Each thread has a lane of tasks, but a task belongs to whoever claims it. A thread that has waited too long takes the
tasks of one that is late, so the caller can always finish alone.
"""

import functools

from numba import types
from numba.core.ccallback import CFunc

from fastrl._ext.intrinsics import call_address, pause
from fastrl._ext.jit import callback, inlined
from fastrl.graphs.player.kernel import codes, pacing
from fastrl.graphs.player.kernel.codes import Routine
from fastrl.graphs.player.kernel.dots import play_dot
from fastrl.graphs.player.kernel.machine import (
    WORDS,
    Words,
    announce,
    floats_at,
    flush_denormals,
    nanoseconds,
    observe,
    raise_to,
    restore_mode,
    shifted,
    sleep_microseconds,
    words_at,
    yield_core,
)
from fastrl.graphs.player.kernel.maps import play_map
from fastrl.graphs.player.kernel.operands import ROUTINE_SIGNATURE
from fastrl.graphs.player.kernel.products import play_product
from fastrl.graphs.player.kernel.strided import play_call, play_copy
from fastrl.graphs.player.kernel.uniform import play_uniform

# The words of the control block: addresses and counts, then counters that each have two cache lines to themselves.
ARENA, INSTRUCTIONS, INSTRUCTION_COUNT, OPERANDS, TASKS, TASK_COUNT, LANE_COUNT, ROUTINES = range(8)
SPACING = 16
SHIFT = SPACING  # odd while helpers are wanted; they leave when it changes
STEP = 2 * SPACING  # counts the steps that were offered to helpers
PACE = 3 * SPACING  # see `pacing`
STAMPS = 4 * SPACING  # for each task, 2 * step - 1 once it is claimed, and 2 * step once it is done

# In turns of waiting.
_PATIENCE = 64
_YIELD_AFTER = 1024
_SLEEP_AFTER = 8192

_ROUTINES = {
    Routine.MAP: play_map,
    Routine.PRODUCT: play_product,
    Routine.COPY: play_copy,
    Routine.CALL: play_call,
    Routine.UNIFORM: play_uniform,
    Routine.DOT: play_dot,
}


@inlined
def _play_instructions(control: Words, start: int, stop: int) -> None:
    arena = control[ARENA]
    for index in range(start, stop):
        address = control[INSTRUCTIONS] + 8 * codes.INSTRUCTION_WIDTH * index
        instruction = words_at(address)
        guard = instruction[codes.GUARD]
        if guard == codes.UNGUARDED or floats_at(arena)[guard] != 0:
            operands = control[OPERANDS] + 8 * codes.OPERAND_WIDTH * instruction[codes.FIRST_OPERAND]
            call_address(control[ROUTINES + instruction[codes.ROUTINE]], (arena, address, operands))


@inlined
def _task(control: Words, index: int) -> Words:
    return shifted(words_at(control[TASKS]), index * (codes.NEEDS + control[LANE_COUNT]))


@inlined
def _stamp(control: Words, index: int) -> Words:
    return shifted(control, STAMPS + SPACING * index)


@inlined
def _is_ready(control: Words, index: int, step: int) -> bool:
    for lane in range(control[LANE_COUNT]):
        needed = _task(control, index)[codes.NEEDS + lane]
        if needed != codes.NO_TASK and observe(_stamp(control, needed)) < 2 * step:
            return False
    return True


@inlined
def _play_unless_claimed(control: Words, index: int, step: int) -> None:
    if raise_to(_stamp(control, index), 2 * step - 1) < 2 * step - 1:
        task = _task(control, index)
        _play_instructions(control, task[codes.START], task[codes.STOP])
        announce(_stamp(control, index), 2 * step)


@inlined
def _rest(turns: int) -> None:
    if turns < _YIELD_AFTER:
        pause()
    elif turns < _SLEEP_AFTER:
        yield_core()
    else:
        sleep_microseconds(50)


@inlined
def _play_lane(control: Words, lane: int, step: int) -> None:
    oldest = 0  # All tasks before it are claimed.
    neglected = codes.NO_TASK  # It was ready, yet unclaimed, at the last look.
    is_covering = False
    for index in range(control[TASK_COUNT]):
        if _task(control, index)[codes.LANE] != lane:
            continue
        turns = 0
        while not _is_ready(control, index, step):
            turns += 1
            if is_covering or turns % _PATIENCE == 0:
                while oldest < index and observe(_stamp(control, oldest)) >= 2 * step - 1:
                    oldest += 1
                if oldest < index and _is_ready(control, oldest, step):
                    is_covering = is_covering or oldest == neglected
                    neglected = oldest
                    if is_covering:
                        _play_unless_claimed(control, oldest, step)
                        turns = 0
                        continue
            _rest(turns)
        _play_unless_claimed(control, index, step)


def _play_step(control: Words) -> int:
    mode = flush_denormals()
    pace = shifted(control, PACE)
    has_helpers = control[SHIFT] % 2
    start = nanoseconds() if has_helpers else 0
    if has_helpers and pace[pacing.WAY] == pacing.SHARED:
        step = control[STEP] + 1
        announce(shifted(control, STEP), step)
        _play_lane(control, 0, step)  # Its last task waits for all others.
    else:
        _play_instructions(control, 0, control[INSTRUCTION_COUNT])
    if has_helpers:
        pacing.record_step(pace, nanoseconds() - start)
    restore_mode(mode)
    return 0


def _help(control_address: int, lane: int, shift: int) -> int:
    control = words_at(control_address)
    mode = flush_denormals()
    played = 0
    turns = 0
    while observe(shifted(control, SHIFT)) == shift:
        step = observe(shifted(control, STEP))
        if step > played:
            _play_lane(control, lane, step)
            played = step
            turns = 0
        turns += 1
        _rest(turns)
    restore_mode(mode)
    return 0


@functools.cache
def compiled_routine(routine: Routine) -> CFunc:
    return callback(_ROUTINES[routine], ROUTINE_SIGNATURE, _ROUTINES[routine])


@functools.cache
def compiled_step() -> CFunc:
    """The C function step(control), which plays one step on what is in the arena."""
    return callback(_play_step, types.int64(WORDS), _play_step)


@functools.cache
def compiled_helper() -> CFunc:
    """The C function help(control, lane, shift), which plays a lane of each step until that shift ends."""
    return callback(_help, types.int64(types.int64, types.int64, types.int64), _help)

"""The loop over minibatches: gather a batch into the arena, play a step, and keep its outputs."""

import numpy as np

from fastrl._ext.intrinsics import call_address
from fastrl._ext.jit import inlined, kernel
from fastrl.graphs.player.kernel.machine import Floats, bytes_at, floats_at, shifted
from fastrl.graphs.player.kernel.vectors import load_like, store_first, zeros

# The columns of a source, which is an array of the data. PLACE is that of its batch in the arena.
ADDRESS, PLACE, ROW_COUNT, ROW_SIZE, IS_BYTES, IS_PER_STEP = range(6)
SOURCE_WIDTH = 6
_CHUNK = 16


@inlined
def _copy_row(target: Floats, source: np.ndarray, row: int) -> None:
    size = source[ROW_SIZE]
    if source[IS_BYTES]:
        octets = bytes_at(source[ADDRESS] + row * size)
        for k in range(size):
            target[k] = octets[k]
        return
    floats = shifted(floats_at(source[ADDRESS]), row * size)
    if (source[ROW_COUNT] - 1 - row) * size >= _CHUNK:  # A whole vector can be read without leaving the array.
        for k in range(0, size, _CHUNK):
            store_first(shifted(target, k), load_like(shifted(floats, k), zeros(_CHUNK)), size - k)
    else:
        for k in range(size):
            target[k] = floats[k]


@inlined
def _gather(arena: Floats, source: np.ndarray, rows: np.ndarray, step: int) -> bool:
    count = 1 if source[IS_PER_STEP] else len(rows)
    for index in range(count):
        row = step if source[IS_PER_STEP] else rows[index]
        if not 0 <= row < source[ROW_COUNT]:
            return False
        _copy_row(shifted(arena, source[PLACE] + index * source[ROW_SIZE]), source, row)
    return True


@kernel
def scan(
    step_function: int,
    control: int,
    arena_address: int,
    sources: np.ndarray,
    order: np.ndarray,
    results: np.ndarray,
    outputs: np.ndarray,
) -> int:
    """Returns the steps played, which are fewer than the order's if it has an index that is out of range.

    `results` has the place and the size of each output. `outputs` gets all steps of the first, then of the next.
    """
    arena = floats_at(arena_address)
    for step in range(len(order)):
        for index in range(len(sources)):
            if not _gather(arena, sources[index], order[step], step):
                return step
        call_address(step_function, (control,))
        start = 0
        for index in range(len(results)):
            size = results[index, 1]
            for k in range(size):
                outputs[start + step * size + k] = arena[results[index, 0] + k]
            start += len(order) * size
    return len(order)

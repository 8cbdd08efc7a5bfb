"""The loop over minibatches: gather a batch into the arena, play a step, and keep its outputs."""

import numpy as np

from fastrl._ext.intrinsics import call_address
from fastrl._ext.jit import inlined, kernel
from fastrl.graphs.player.kernel.machine import Floats, bytes_at, floats_at, shifted
from fastrl.graphs.player.kernel.vectors import load_like, store_first, zeros

# The columns of a source, which is an array of the data. PLACE is that of its batch in the arena.
ADDRESS, PLACE, ROW_COUNT, ROW_SIZE, IS_BYTES, IS_PER_STEP = range(6)
SOURCE_WIDTH = 6
_CHUNK = 8


@inlined
def _gather(arena: Floats, source: np.ndarray, rows: np.ndarray, step: int) -> bool:
    address = source[ADDRESS]
    row_count = source[ROW_COUNT]
    size = source[ROW_SIZE]
    is_bytes = source[IS_BYTES]
    is_per_step = source[IS_PER_STEP]
    target = shifted(arena, source[PLACE])
    count = 1 if is_per_step else len(rows)
    for index in range(count):
        row = step if is_per_step else rows[index]
        if not 0 <= row < row_count:
            return False
        floats = shifted(floats_at(address), row * size)
        if is_bytes:
            for k in range(size):
                target[k] = bytes_at(address)[row * size + k]
        elif min(row_count - 1 - row, count - 1 - index) * size >= _CHUNK:
            # Whole vectors stay inside both arrays, and the next rows overwrite what is too much.
            for k in range(0, size, _CHUNK):
                store_first(shifted(target, k), load_like(shifted(floats, k), zeros(_CHUNK)), _CHUNK)
        else:
            for k in range(size):
                target[k] = floats[k]
        target = shifted(target, size)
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

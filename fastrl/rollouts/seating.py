"""How many environments a thread runs side by side, and its memory for them."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._ext.env_calls import Slot
from fastrl._ext.groups import SEATS
from fastrl._ext.side_by_side import Group
from fastrl.envs.runtime import Runtime
from fastrl.policies.actor import Actor

# In multiplications. A simulator that costs more gains nothing, and each seat would need a copy of it.
_CHEAP_STEP = 20_000
_USUAL_CACHE_BYTES = 32 * 1024


class Station(NamedTuple):
    """A group, and the slots whose addresses it holds."""

    group: Group
    slots: list[Slot]


@functools.cache
def _first_cache_bytes() -> int:
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return _USUAL_CACHE_BYTES


def _most_seats(runtime: Runtime) -> int:
    return SEATS if runtime.step_cost <= _CHEAP_STEP else 1


def group_size(runtime: Runtime, group: Group, shared: bool, jobs: int, threads: int) -> int:
    """Members with weights of their own sit together only while all those stay in the first-level cache."""
    fitting = SEATS if shared else int(0.85 * _first_cache_bytes()) // group.packed[0].nbytes
    return max(1, min(_most_seats(runtime), fitting, math.ceil(jobs / threads)))


def neighbours_per_claim(runtime: Runtime, num_envs: int, threads: int) -> int:
    """Neighbours' records share cache lines, over which two threads would fight for longer than a cheap step takes."""
    return math.ceil(num_envs / threads) if runtime.step_cost <= _CHEAP_STEP else 1


def new_station(runtime: Runtime, actor: Actor) -> Station:
    def column(dtype: type, *shape: int) -> np.ndarray:
        return aligned_zeros((SEATS, *shape), dtype)

    slots = [runtime.new_slot() for _ in range(_most_seats(runtime))]
    group = Group(
        slots=np.array([[array.ctypes.data for array in slot] for slot in slots], np.uint64),
        taken=column(np.uint32),
        jobs=column(np.int64),
        work=actor.spec.new_group_work(),
        packed=actor.spec.new_packed(SEATS if 4 * actor.spec.size <= _first_cache_bytes() else 1),
        offsets=column(np.int64),
        sigmas=column(np.float32),
        samples=column(np.float32, actor.action_size),
        log_probs=column(np.float64),
        streams=column(np.uint64, 1),
        ages=column(np.int64),
        returns=column(np.float64),
        signs=column(np.int64),
        sums=column(np.float64, 3, actor.spec.inputs),
    )
    return Station(group, slots)

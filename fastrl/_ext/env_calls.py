"""Calling a compiled environment from a kernel.

An environment reaches kernels as the address of one C function, so they compile once for all of them:

    int64 call(int64 operation, int64 *sizes, double *state, double *action, float *observation,
               uint64 *stream, double *scratch)

`sizes` holds the lengths of state, action and observation. The reward goes to scratch[0]. The state ends with any
logged values and action masks, as `envs/layout.py` describes. Every operation but RESET is a step.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import carray, types
from numba.core.ccallback import CFunc

from fastrl._ext.heads import all_finite
from fastrl._ext.intrinsics import array_at, call_address, stay_scalar
from fastrl._ext.jit import Compiled, callback, inlined
from fastrl._ext.streams import Random

# Nothing is chosen after a LAST_STEP, so its mask may forbid everything.
RESET, STEP, LAST_STEP = range(3)
# What a call comes to. Everything from RESET_RAISED on is a fault, which ends the kernel.
RUNNING, TERMINATED, RESET_RAISED, STEP_RAISED, BAD_OBSERVATION, BAD_REWARD, BAD_OUTPUT = range(7)

_DOUBLES = types.CPointer(types.float64)
SIGNATURE = types.int64(
    types.int64,
    types.CPointer(types.int64),
    _DOUBLES,
    _DOUBLES,
    types.CPointer(types.float32),
    types.CPointer(types.uint64),
    _DOUBLES,
)


class Task(NamedTuple):
    address: int
    sizes: np.ndarray
    initial_state: np.ndarray
    blank_observation: np.ndarray
    max_episode_steps: int
    logged_start: int  # in the state
    mask_size: int


class Slot(NamedTuple):
    """One thread's private copy of the environment that it is running."""

    state: np.ndarray
    action: np.ndarray
    observation: np.ndarray
    stream: np.ndarray
    scratch: np.ndarray
    allowed: np.ndarray  # the end of the state: a flag for each choice of the action, or none without masks


class Episodes(NamedTuple):
    """Running episodes between kernel calls, a row each."""

    states: np.ndarray
    observations: np.ndarray
    streams: np.ndarray
    steps: np.ndarray


@inlined
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        stay_scalar()
        target[i] = source[i]


@inlined
def without_masks(state: np.ndarray, observation: np.ndarray, ended: bool) -> bool:
    return True


def build_call(reset: Compiled, step: Compiled, settle: Compiled, cache_as: Callable[..., object] | None) -> CFunc:
    """Wrap two Numba functions as the C function above. `settle` is `without_masks`, or from masks.py."""

    def call(
        operation: int,
        sizes: types.CPointer,
        state_at: types.CPointer,
        action_at: types.CPointer,
        observation_at: types.CPointer,
        stream_at: types.CPointer,
        at: types.CPointer,
    ) -> int:
        state = carray(state_at, sizes[0])
        observation = carray(observation_at, sizes[2])
        rng = Random(carray(stream_at, 1))
        scratch = carray(at, sizes[0] + 1)
        # Kept so that Python can repeat a failed call, and show the user its traceback.
        copy(state, scratch[1:])
        stream_before = stream_at[0]
        try:
            if operation == RESET:
                reset(state, observation, rng)
                return RUNNING if settle(state, observation, False) else RESET_RAISED
            scratch[0], terminated = step(state, carray(action_at, sizes[1]), observation, rng)
            if not settle(state, observation, bool(terminated) or operation == LAST_STEP):
                return STEP_RAISED
            return TERMINATED if terminated else RUNNING
        except Exception:
            copy(scratch[1:], state)
            stream_at[0] = stream_before
            return RESET_RAISED if operation == RESET else STEP_RAISED

    return callback(call, SIGNATURE, cache_as)


@inlined
def _call(task: Task, operation: int, slot: Slot) -> int:
    status = call_address(
        task.address,
        (
            np.int64(operation),
            task.sizes.ctypes.data,
            slot.state.ctypes.data,
            slot.action.ctypes.data,
            slot.observation.ctypes.data,
            slot.stream.ctypes.data,
            slot.scratch.ctypes.data,
        ),
    )
    return BAD_OBSERVATION if status <= TERMINATED and not all_finite(slot.observation) else status


@inlined
def reset_slot(task: Task, slot: Slot) -> int:
    copy(task.initial_state, slot.state)
    for i in range(len(slot.observation)):
        slot.observation[i] = task.blank_observation[i]
    return _call(task, RESET, slot)


@inlined
def step_slot(task: Task, slot: Slot, is_last: bool) -> tuple[int, float]:
    status = _call(task, LAST_STEP if is_last else STEP, slot)
    reward = slot.scratch[0]
    return (BAD_REWARD if status <= TERMINATED and not math.isfinite(reward) else status), reward


@inlined
def copy_logged(task: Task, slot: Slot, row: np.ndarray) -> None:
    for i in range(len(row)):
        stay_scalar()
        row[i] = slot.state[task.logged_start + i]


@inlined
def load_slot(episodes: Episodes, env: int, slot: Slot) -> None:
    copy(episodes.states[env], slot.state)
    copy(episodes.observations[env], slot.observation)
    slot.stream[0] = episodes.streams[env]


@inlined
def store_slot(slot: Slot, episodes: Episodes, env: int) -> None:
    copy(slot.state, episodes.states[env])
    copy(slot.observation, episodes.observations[env])
    episodes.streams[env] = slot.stream[0]


@inlined
def slot_at(task: Task, addresses: np.ndarray) -> Slot:
    """The Slot whose arrays lie at `addresses`. Picking one from a tuple would cost a jump at every use."""
    return Slot(
        array_at(addresses[0], task.sizes[0], np.float64),
        array_at(addresses[1], task.sizes[1], np.float64),
        array_at(addresses[2], task.sizes[2], np.float32),
        array_at(addresses[3], 1, np.uint64),
        array_at(addresses[4], task.sizes[0] + 1, np.float64),
        array_at(addresses[5], task.mask_size, np.float64),
    )

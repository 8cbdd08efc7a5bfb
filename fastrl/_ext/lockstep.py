"""One step of many environments, with helper threads that stay in the kernel from one step to the next.

Waking a thread takes as long as several MuJoCo steps. So helpers spin for a moment in case another turn
follows. The leader never waits for a helper, only for environments under way.
"""

from typing import NamedTuple

import numpy as np

from fastrl._ext.env_calls import (
    RUNNING,
    TERMINATED,
    Episodes,
    Slot,
    Task,
    copy,
    load_slot,
    reset_slot,
    step_slot,
    store_slot,
)
from fastrl._ext.intrinsics import call_address, claim_next, pause, peek, publish
from fastrl._ext.jit import inlined, kernel

# The entries of Turn.board: the next environment to claim, how many are finished, and whether any has failed.
NEXT, FINISHED, FAILED = range(3)
# Pauses after which a helper leaves, and the leader offers its core to others: a few tenths of a millisecond.
PATIENCE = 15_000


class Turn(NamedTuple):
    resets: np.ndarray
    steps: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    board: np.ndarray
    yield_address: int  # of the C function that offers this thread's core
    any_may_be_last: bool  # whether someone else may cut an episode at any step


@inlined
def _advance(task: Task, episodes: Episodes, turn: Turn, env: int, slot: Slot) -> int:
    turn.rewards[env] = 0.0
    turn.terminated[env] = False
    turn.truncated[env] = False
    if not (turn.resets[env] or turn.steps[env]):
        return RUNNING
    load_slot(episodes, env, slot)
    if turn.resets[env]:
        status = reset_slot(task, slot)
        episodes.steps[env] = 0
    else:
        copy(turn.actions[env], slot.action)
        episodes.steps[env] += 1
        turn.truncated[env] = episodes.steps[env] >= task.max_episode_steps
        status, turn.rewards[env] = step_slot(task, slot, turn.truncated[env] or turn.any_may_be_last)
        turn.terminated[env] = status == TERMINATED
    if status <= TERMINATED:
        store_slot(slot, episodes, env)
    return status


@kernel
def take_part(task: Task, episodes: Episodes, turn: Turn, slot: Slot, leads: bool) -> tuple[int, int]:
    """Reset or step environments as `turn` says. Returns the (status, env) of any fault.

    The leader opens the turn and returns when that is over. A helper stays for every turn that comes in time.
    """
    count = len(turn.resets)
    fault = (RUNNING, 0)
    idle = 0
    upcoming = turn.board[NEXT:]
    finished = turn.board[FINISHED:]
    if leads:
        publish(finished, 0)
        publish(upcoming, 0)
    while peek(finished) < count if leads else idle < PATIENCE:
        env = claim_next(upcoming) if peek(upcoming) < count else count
        if env >= count:
            if idle >= PATIENCE:  # The helper that it waits for may need this core.
                call_address(turn.yield_address, (0,))
            pause()
            idle += 1
            continue
        idle = 0
        if fault[0] == RUNNING:  # After a fault the slot holds its evidence.
            status = _advance(task, episodes, turn, env, slot)
            if status > TERMINATED:
                fault = (status, env)
                idle = PATIENCE
                turn.board[FAILED] = 1
        claim_next(finished)
    return fault

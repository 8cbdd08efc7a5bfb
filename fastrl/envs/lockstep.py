"""Resets and steps a set of compiled environments together, one step a call."""

import ctypes
import functools
import os
import sys
from concurrent.futures import Future

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._base.threads import in_background, worthwhile_threads
from fastrl._ext.env_calls import RUNNING, Episodes
from fastrl._ext.lockstep import FAILED, NEXT, Turn, take_part
from fastrl.envs.runtime import Runtime


@functools.cache
def _yield_address() -> int:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Lockstep:
    def __init__(self, runtime: Runtime, episodes: Episodes, threads: int = 1, any_may_be_last: bool = False) -> None:
        self._runtime = runtime
        self._episodes = episodes
        self._threads = threads
        count = len(episodes.steps)
        resets, steps, terminated, truncated = (np.zeros(count, bool) for _ in range(4))
        board = aligned_zeros((FAILED + 1,), np.int64)
        actions = np.zeros((count, runtime.action_size))
        board[NEXT] = count
        rewards = np.zeros(count)
        self._turn = Turn(
            resets, steps, actions, rewards, terminated, truncated, board, _yield_address(), any_may_be_last
        )
        # Threads that spin between steps are worth less work than those that must be woken.
        threads = worthwhile_threads(threads, count, count * runtime.step_cost, least=2_000_000)
        self._slots = [runtime.new_slot() for _ in range(threads)]
        self._helpers: dict[int, Future[tuple[int, int]]] = {}
        self._process = os.getpid()

    def __reduce__(self) -> tuple[object, ...]:
        return Lockstep, (self._runtime, self._episodes, self._threads, self._turn.any_may_be_last)

    def advance(self, resets: np.ndarray, actions: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Reset the marked environments and, given actions, step the others: (rewards, both end flags)."""
        turn = self._turn
        runtime = self._runtime
        turn.resets[:] = resets
        if actions is None:
            turn.steps[:] = False
        else:
            np.logical_not(resets, out=turn.steps)
            turn.actions[:] = actions
        if len(self._slots) > 1:
            self._call_helpers()
        fault = take_part(runtime.task, self._episodes, turn, self._slots[0], True)
        if turn.board[FAILED]:
            faults = {0: fault} | {index: helper.result() for index, helper in self._helpers.items()}
            turn.board[FAILED] = 0
            self._helpers = {}
            env, index, status = min((env, i, status) for i, (status, env) in faults.items() if status != RUNNING)
            runtime.raise_fault(status, f"env {env}", self._slots[index])
        for slot in self._slots:
            runtime.report(slot)
        return turn.rewards.copy(), turn.terminated.copy(), turn.truncated.copy()

    def _call_helpers(self) -> None:
        if self._process != os.getpid():  # A forked child has none of the threads.
            self._process = os.getpid()
            self._helpers = {}
        for index in range(1, len(self._slots)):
            if index not in self._helpers or self._helpers[index].done():
                arguments = self._runtime.task, self._episodes, self._turn, self._slots[index], False
                self._helpers[index] = in_background(functools.partial(take_part, *arguments))

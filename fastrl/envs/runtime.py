"""Gives a CompiledEnv its code and memory, and turns its faults into exceptions."""

import math
from typing import Any

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros, frozen
from fastrl._base.errors import EnvError, NonFiniteError
from fastrl._ext import env_calls
from fastrl._ext.env_calls import Episodes, Slot, Task
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv
from fastrl.envs.user_code import compile_call, python_function


class Runtime:
    """A CompiledEnv made ready for kernels."""

    def __init__(self, env: CompiledEnv, max_episode_steps: int | None = None) -> None:
        self.env = env
        self._call = compile_call(env.reset, env.step)
        self.state_size = len(env.initial_state)
        self.action_size = math.prod(env.action_space.shape or ())
        self.observation_size = math.prod(env.observation_space.shape)
        self.task = Task(
            self._call.address,
            frozen([self.state_size, self.action_size, self.observation_size], np.int64),
            frozen(env.initial_state, np.float64),
            int(min(env.max_episode_steps, max_episode_steps or env.max_episode_steps)),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self.env, self.task.max_episode_steps)  # An address means nothing elsewhere.

    def new_slot(self) -> Slot:
        return Slot(
            aligned_zeros((self.state_size,), np.float64),
            aligned_zeros((self.action_size,), np.float64),
            aligned_zeros((self.observation_size,), np.float32),
            aligned_zeros((1,), np.uint64),
            aligned_zeros((self.state_size + 1,), np.float64),
        )

    def new_episodes(self, streams: np.ndarray) -> Episodes:
        """Room for one environment per stream. They are yet to be reset."""
        count = len(streams)
        checks.fits_in_memory(f"num_envs={count}", 8 * count * (self.state_size + self.observation_size))
        states, observations = (np.zeros((count, self.state_size)), np.zeros((count, self.observation_size), "f"))
        return Episodes(states, observations, streams, np.zeros(count, np.int64))

    def advance(
        self, episodes: Episodes, slot: Slot, resets: np.ndarray, actions: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Reset the marked environments and, given actions, step the others: (rewards, both end flags)."""
        count = len(resets)
        steps = np.zeros(count, bool) if actions is None else ~resets
        rows = np.zeros((0, self.action_size)) if actions is None else actions
        results = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        status, env = env_calls.advance_envs(self.task, slot, episodes, resets, steps, rows, *results)
        if status != env_calls.RUNNING:
            self.raise_fault(status, f"env {env}", slot)
        return results

    def raise_fault(self, status: int, where: str, slot: Slot) -> None:
        if status <= env_calls.TERMINATED:
            return
        if status == env_calls.BAD_OBSERVATION:
            raise NonFiniteError(f"{where} returned a NaN or infinite observation: {slot.observation}")
        if status == env_calls.BAD_REWARD:
            raise NonFiniteError(f"{where} returned a NaN or infinite reward: {slot.scratch[0]}")
        if status == env_calls.BAD_OUTPUT:
            raise NonFiniteError(f"the policy's output is NaN or infinite in {where}: its weights are too large")
        name, action = ("reset", ()) if status == env_calls.RESET_RAISED else ("step", (slot.action,))
        try:
            python_function(getattr(self.env, name))(slot.state, *action, slot.observation, Random(slot.stream))
        except Exception as error:
            raise EnvError(f"{name} raised {type(error).__name__} in {where}: {error}") from error
        raise EnvError(f"{name} raised an exception in {where}, but not when repeated in plain Python")

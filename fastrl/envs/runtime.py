"""Compiles a CompiledEnv, gives it memory, and turns its faults into exceptions."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros, frozen
from fastrl._base.errors import EnvError, NonFiniteError
from fastrl._ext import env_calls
from fastrl._ext.env_calls import Episodes, Slot, Task
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv


def _python(function: Any) -> Any:
    return getattr(function, "py_func", function)


def _names_used(code: types.CodeType) -> set[str]:
    nested = (_names_used(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return set(code.co_names).union(*nested)


def _jit(function: Any, done: dict[Any, Any]) -> Any:
    """Compile a function with bounds checks, and with it the user's helper functions that it calls."""
    function = _python(function)
    if function in done:
        return done[function]

    def convert(value: Any) -> Any:
        plain = _python(value)
        if not isinstance(plain, types.FunctionType) or plain.__module__.split(".")[0] in ("numba", "numpy"):
            return value
        return _jit(plain, done)

    scope = dict(function.__globals__)
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    done[function] = numba.njit(twin, boundscheck=True, error_model="numpy", forceinline=True)
    scope.update({name: convert(scope[name]) for name in _names_used(function.__code__) & scope.keys()})
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        cell.cell_contents = convert(original.cell_contents)
    return done[function]


@functools.lru_cache(maxsize=256)
def _compile(reset: Callable[..., Any], step: Callable[..., Any]) -> Any:
    # Users' functions can read any file's globals, which no disk cache could watch.
    built_in = all(str(function.__module__).startswith("fastrl.envs.") for function in (reset, step))
    done: dict[Any, Any] = {}
    try:
        return env_calls.build_call(_jit(reset, done), _jit(step, done), step if built_in else None)
    except (NumbaError, TypeError) as error:
        raise TypeError(
            "cannot compile the environment. It needs reset(state, obs, rng) and step(state, action, obs, rng)"
            f" -> (reward, terminated), in Python that Numba supports. Numba says: {error}"
        ) from error


class Runtime:
    """A CompiledEnv made ready for kernels."""

    def __init__(self, env: CompiledEnv, max_episode_steps: int | None = None) -> None:
        self.env = env
        self._call = _compile(_python(env.reset), _python(env.step))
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
            _python(getattr(self.env, name))(slot.state, *action, slot.observation, Random(slot.stream))
        except Exception as error:
            raise EnvError(f"{name} raised {type(error).__name__} in {where}: {error}") from error
        raise EnvError(f"{name} raised an exception in {where}, but not when repeated in plain Python")

"""The contract by which an environment runs inside the rollout kernel."""

import abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.errors import EnvError
from fastrl._ext.env_calls import Slot
from fastrl.envs.spaces import ActionCodec, ObservationCodec, numeric
from fastrl.envs.user_code import NumbaProgram


class Program(Protocol):
    """An environment's machine code, as `_ext/env_calls.py` describes it."""

    address: int
    step_cost: int  # roughly, in multiplications

    def equip(self, slot: Slot) -> None:
        """Prepare a new slot."""

    def report(self, slot: Slot) -> None:
        """Warn of whatever the slot has met that was no fault."""

    def failure(self, operation: str, where: str, slot: Slot) -> EnvError:
        """Why the slot's last "reset" or "step" failed."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EnvDefinition(abc.ABC):
    """Any environment that kernels can run."""

    initial_state: Any
    observation_space: spaces.Box
    action_space: Space
    max_episode_steps: int

    @abc.abstractmethod
    def _program(self) -> Program: ...

    def __post_init__(self) -> None:
        state = numeric("initial_state", self.initial_state)
        if state.ndim != 1 or not np.isfinite(state).all():
            raise ValueError(f"initial_state must be a flat list of finite numbers, got {self.initial_state!r}")
        if not isinstance(self.observation_space, spaces.Box):
            raise TypeError(
                f"observation_space must be a Box (write discrete values one-hot), got {self.observation_space}"
            )
        ObservationCodec(self.observation_space)
        ActionCodec(self.action_space)
        if isinstance(self.action_space, spaces.Box) and self.action_space.dtype.kind != "f":
            raise TypeError(f"action_space must be a float Box or a discrete space, got {self.action_space}")
        checks.integer("max_episode_steps", self.max_episode_steps, 1)
        object.__setattr__(self, "initial_state", frozen(state, np.float64))
        for name in ("observation_space", "action_space"):
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))


def program_of(env: EnvDefinition) -> Program:
    """Not a method, since it is no part of what users see of a CompiledEnv."""
    return env._program()


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledEnv(EnvDefinition):
    """An environment as a state array and two functions, which fastrl compiles with Numba.

    `reset(state, obs, rng)` starts an episode. `step(state, action, obs, rng)` advances it and returns
    `(reward, terminated)`. Both change `state` (float64) in place and fill `obs` (float32, flat).
    `action` is a flat float64 array. `rng` has `uniform(low, high)`, `normal(mean, std)` and
    `integers(low, high)`. Before each reset the state is set to `initial_state`, so the entries that the
    functions only read are the task's parameters.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]

    def __post_init__(self) -> None:
        for name in ("reset", "step"):
            function = getattr(self, name)
            if not hasattr(function, "__code__") or hasattr(function, "__self__"):
                raise TypeError(f"{name} must be a plain function, got {function!r}")
        super().__post_init__()

    def _program(self) -> Program:
        return NumbaProgram(self.reset, self.step)

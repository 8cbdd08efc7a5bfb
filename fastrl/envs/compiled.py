"""The contract by which an environment runs inside the rollout kernel."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.errors import EnvError
from fastrl._ext.env_calls import Slot
from fastrl.envs.compiled_goals import check_goal_functions
from fastrl.envs.layout import Layout, layout_of
from fastrl.envs.spaces import ActionCodec, ObservationCodec, boxes_of, numeric
from fastrl.envs.user_code import NumbaProgram


class Program(Protocol):
    """An environment's machine code, as `_ext/env_calls.py` describes it.

    The environment's `Layout` says where named parts lie, and `parts.viewer` gives them to a user's functions.
    """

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
    observation_space: Space
    action_space: Space
    max_episode_steps: int
    info_keys: Sequence[str] = ()
    compute_reward: Callable[..., float] | None = None
    compute_terminated: Callable[..., bool] | None = None
    # Of a user's own MuJoCo model. Episodes that were stored under another cannot go on.
    model_digest: str | None = dataclasses.field(default=None, init=False, repr=False)

    @abc.abstractmethod
    def _program(self) -> Program: ...

    def __post_init__(self) -> None:
        state = numeric("initial_state", self.initial_state)
        if state.ndim != 1 or not np.isfinite(state).all():
            raise ValueError(f"initial_state must be a flat list of finite numbers, got {self.initial_state!r}")
        if not isinstance(self.observation_space, spaces.Box | spaces.Dict | spaces.Tuple):
            raise TypeError(
                "observation_space must be a Box, a Dict or a Tuple (a discrete value can be a part of a Dict),"
                f" got {self.observation_space}"
            )
        ObservationCodec(self.observation_space)
        ActionCodec(self.action_space)
        if any(box.dtype.kind != "f" for box in boxes_of(self.action_space)):
            raise TypeError(
                "action_space must be a float Box, a discrete space, or a Dict or Tuple of these;"
                f" got {self.action_space}"
            )
        checks.integer("max_episode_steps", self.max_episode_steps, 1)
        object.__setattr__(self, "initial_state", frozen(state, np.float64))
        for name in ("observation_space", "action_space"):
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))
        object.__setattr__(self, "info_keys", _checked_keys(self.info_keys))
        check_goal_functions(self.compute_reward, self.compute_terminated, self.observation_space)
        layout_for(self)


def _checked_keys(keys: object) -> tuple[str, ...]:
    listed = (keys,) if isinstance(keys, str) else keys
    if not isinstance(listed, list | tuple) or not all(isinstance(key, str) for key in listed):
        raise TypeError(f"info_keys must be a list of names, such as ['is_success'], got {keys!r}")
    for key in listed:
        if key.startswith("_") or key in ("final_obs", "final_info"):
            raise ValueError(f"info_keys cannot have {key!r}, since vector environments use such names themselves")
    return tuple(dict.fromkeys(listed))


def layout_for(env: EnvDefinition) -> Layout:
    return layout_of(len(env.initial_state), env.observation_space, env.action_space, env.info_keys)


def program_of(env: EnvDefinition) -> Program:
    """Not a method, since it is no part of what users see of a CompiledEnv."""
    return env._program()


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledEnv(EnvDefinition):
    """An environment made of a state array and two functions, which fastrl compiles with Numba.

    `reset(state, obs, rng)` starts an episode. `step(state, action, obs, rng)` advances it and returns `(reward,
    terminated)`. Their arguments are:

    - `state` is a float64 array, which is set to `initial_state` before each reset. Entries that the functions only
      read can serve as the task's parameters.
    - `obs` is a flat float32 array for the observation. It is zero before a reset, and keeps its values between steps.
    - `action` is a flat float64 array, in which discrete actions are whole numbers.
    - `rng` has `uniform(low, high)`, `normal(mean, std)` and `integers(low, high)`. Each call draws one number from
      this environment's own stream. Using `np.random` or `random` gets a warning, because no seed reaches them.

    Change `state` and `obs` in place. An assignment such as `state = state + 1` only makes a new variable, and gets a
    warning. Indices are checked. An exception raises `fastrl.EnvError`, whose cause has the traceback through your
    code.

    **Parts.** With a Dict or Tuple space, `obs` and `action` have the same parts, which may be nested, as in
    `obs["goal"][0] = x`. The names must be constants. A part of `obs` that neither function mentions gets a warning.

    - A Box or MultiBinary part of `obs` is a float32 array of the space's shape, and starts at 0. Write its entries, or
      assign a number, an array, or a flat tuple or list to the whole part.
    - A Discrete part of `obs` is one whole number, and a MultiDiscrete part is a flat array of them. They start at the
      first values of their space.
    - A Discrete part of `action` is an integer. Any other is a float64 array of the space's shape.

    **Info.** With `info_keys`, both functions take a last argument `info`, as in `info["is_success"] = True`. Each key
    holds one number, which is 0 before a reset and keeps its value between steps. NaN means that this episode has no
    value. `make_vec` and `gymnasium.make` return the values as floats at every step.

    **Masks.** The key "action_mask" has a flag for each choice of a discrete action. With several entries or parts,
    their flags follow each other in the order of the space. As one of the `info_keys`, the mask allows everything until
    you change it. As a part of `obs`, it starts at 0, and may also be a Dict or a Tuple with the flags of each discrete
    part. An action must be allowed by both masks. A mask that forbids every action raises a ValueError, unless the
    episode ends at that step.

    **Goals.** For hindsight replay, `compute_reward(achieved_goal, desired_goal)` gives the reward for those two parts
    of an observation. The optional `compute_terminated` takes the same arguments, and says whether they end the
    episode.

    **Compilation.** Your functions compile once in each process. Only the built-in environments are cached on disk.
    Global and closure variables are constants, which are read when an agent, an evaluation or a vector is made. A
    helper keeps its `@overload`, and the signatures, `locals`, `fastmath` and `error_model` of its `@njit`, but
    `parallel` and `cache` have no effect. If a helper's signature does not fit its call, all signatures are dropped
    with a warning. `NUMBA_DISABLE_JIT` affects neither these functions nor fastrl's own kernels.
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
        return NumbaProgram(self.reset, self.step, layout_for(self))

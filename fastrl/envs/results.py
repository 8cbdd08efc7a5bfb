"""The one reader of what a Gymnasium environment's `reset` and `step` return.

Observations and rewards may be numbers from NumPy, a tensor library or the standard library, and a reward may come in
an array of one element. The end flags may be truth values or numbers of those kinds, and None counts as false. Text is
an error in any of these. So is a flag that is NaN, a method or several values.

The info may be a mapping or None, and a vector's may be a dict of columns or a list of dicts. Any other info is left
out with a warning.
"""

import contextlib
import math
import reprlib
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from fastrl._base.values import number, truth
from fastrl.envs.masks import IN_OBSERVATION, MASK_KEY, MaskCodec, mask_in, warn_of_unused
from fastrl.envs.spaces import Action, Info, Observation

MASK_METHOD = "action_masks"
SUCCESS_KEY = "is_success"
_IN_INFO = f"info[{MASK_KEY!r}]"
_SEQUENCES = (tuple, list)
_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_OLD_GYM = {
    "reset": "takes no seed and returns the observation alone",
    "step": "returns (observation, reward, done, info)",
}


class Transition(NamedTuple):
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    info: Info


def _wrong_interface(method: str, problem: str) -> str:
    return (
        f"the environment's {method} must return ({', '.join(_RESULTS[method])}), but {problem}."
        f" It may follow the old Gym interface, whose {method} {_OLD_GYM[method]}; fastrl needs Gymnasium's"
    )


def called(method: str, function: Callable[..., object], *arguments: object, **keywords: object) -> Sequence[Any]:
    """The values from a single or a vector environment's "reset" or "step"."""
    try:
        result = function(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        # Gymnasium's wrappers meet a wrong result before we do.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        in_wrapper = frame.f_globals.get("__name__", "").startswith(("gymnasium.", __name__))
        if in_wrapper and any(sign in str(error) for sign in ("unpack", "keyword argument 'seed'")):
            raise type(error)(_wrong_interface(method, f"calling it failed with: {error}")) from error
        raise
    if not isinstance(result, _SEQUENCES):
        raise ValueError(_wrong_interface(method, f"it returned {reprlib.repr(result)}"))
    if len(result) != len(_RESULTS[method]):
        raise ValueError(_wrong_interface(method, f"it returned {len(result)} values"))
    return result


def _info(method: str, info: Any) -> Info:
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    if info is not None:
        warnings.warn(f"the info from {method} is not read: it is a {type(info).__name__}, not a dict", stacklevel=2)
    return {}


def read_reset(env: gymnasium.Env, **keywords: object) -> tuple[Observation, Info]:
    result = called("reset", env.reset, **keywords)
    observation, info = result
    if not isinstance(info, Mapping | None):
        with warnings.catch_warnings(action="ignore"):  # A Box warns of anything but an array.
            is_bare = env.observation_space.contains(result)
        if is_bare:
            raise ValueError(_wrong_interface("reset", f"it returned {reprlib.repr(result)}"))
    return observation, _info("reset", info)


def read_step(env: gymnasium.Env, action: Action) -> Transition:
    observation, reward, terminated, truncated, info = called("step", env.step, action)
    return Transition(
        observation,
        number("reward", reward),
        truth("terminated", terminated),
        truth("truncated", truncated),
        _info("step", info),
    )


def logged(info: Info, keys: Sequence[str]) -> list[float]:
    """NaN for a key that is missing or None."""
    return [math.nan if info.get(key) is None else _logged_number(key, info[key]) for key in keys]


def _logged_number(key: str, value: object) -> float:
    try:
        return number(f"info[{key!r}]", value)
    except ValueError:
        if key != SUCCESS_KEY:
            raise
    # It is read without being asked for, so it must not stop a run.
    warnings.warn(f"info[{key!r}] is not read: it is a {type(value).__name__}, not True or False", stacklevel=2)
    return math.nan


def succeeded(logged_values: np.ndarray) -> np.ndarray:
    """Some environments give the key only when it is true, so an episode without it has failed."""
    return np.abs(logged_values) > 0


def info_of(infos: Any, env: int, keys: Sequence[str]) -> Info:
    """One environment's entries among a vector's infos, which are a list of dicts or a dict of columns."""
    if isinstance(infos, _SEQUENCES):
        return _info("a vector environment", infos[env])
    columns = _info("a vector environment", infos)
    own = {}
    for key in keys:
        column = columns.get(key)
        given = columns.get(f"_{key}")
        if column is None or not (given is None or given[env]):
            continue
        if isinstance(column, Mapping):
            flags = {f"_{name}" for name in column}
            inner = keys if key == "final_info" else [name for name in column if name not in flags]
            own[key] = info_of(column, env, inner)
        else:
            own[key] = column[env]
    return own


def has_mask_method(env: gymnasium.Env) -> bool:
    return env.has_wrapper_attr(MASK_METHOD)


def answer_of(method: object) -> object:
    """It may also be a property."""
    return method() if callable(method) else method


def asked_mask(env: gymnasium.Env, terminated: bool = False, truncated: bool = False) -> object:
    """What `env.action_masks()` says. An episode that is over need not have an answer."""
    if terminated:
        return None
    with contextlib.suppress(Exception) if truncated else contextlib.nullcontext():
        return answer_of(env.get_wrapper_attr(MASK_METHOD))
    return None


def hides_mask(env: gymnasium.Env | VectorEnv) -> bool:
    """Whether a wrapper has taken the mask out of the observations, as flattening does."""
    inner, outer = (getattr(layer, "observation_space", None) for layer in (env.unwrapped, env))
    has_mask = [isinstance(space, spaces.Dict) and MASK_KEY in space.spaces for space in (inner, outer)]
    return has_mask == [True, False]


class MaskReader:
    """Finds what an environment allows, in its info, its observation and its `action_masks()`."""

    def __init__(self, action_space: gymnasium.Space, hidden: bool) -> None:
        """`hidden` is as in `hides_mask`."""
        self._codec = MaskCodec(action_space)
        self._is_strict = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)
        self._hidden = hidden

    def read(self, row: np.ndarray, info: Info, observation: Observation, asked: object, ended: bool = False) -> None:
        """Clears the flags in `row`, which are all set, of what any of them forbids."""
        in_info = info.get(MASK_KEY)
        in_observation = None if type(observation) is np.ndarray else mask_in(observation)
        if in_info is None and in_observation is None and asked is None:
            if self._hidden and not ended:
                warn_of_unused(f"a wrapper hides {IN_OBSERVATION}; fastrl flattens Dict observations by itself")
            return
        for name, mask in ((_IN_INFO, in_info), (IN_OBSERVATION, in_observation), (f"{MASK_METHOD}()", asked)):
            if mask is None:
                continue
            if ended:  # Nothing is chosen after an ending, so there a mask may forbid everything.
                with contextlib.suppress(TypeError, ValueError):
                    both = row & self._codec.rows(name, mask, ())
                    row[:] = row if self._codec.blocked(both)[0] else both[0]
            elif name == _IN_INFO and self._is_strict:
                row[:] = self._codec.rows(name, mask, ())[0]
                self._codec.require_a_choice(name, row[None])
            else:
                row[:] = self._codec.narrowed(row[None], name, mask, ())[0]

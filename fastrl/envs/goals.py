"""Gymnasium's goal interface: where an observation has its goals, and what steps would come to under others.

As in Stable-Baselines3, the environment's methods get thousands of goals at once, and an array of dicts as `info`. If
that fails, or gives other answers than single steps get, they are called for each step. Goals come in their space's
type, but the replay has rounded them to float32. Each dict holds only the numbers that `hindsight_info` names. Looking
for any other entry is an error, even with `get` or `in`. An array belongs in the goals instead.

The first environment judges the steps of all. For a vector whose environments are in other processes, one more is made
in this process.

Whatever a real step paid beyond `compute_reward`, such as a cost of actions, it also pays under every other goal. The
first such step gets a warning, since the cause may instead be a wrapper that scales rewards or changes goals. A
termination that `compute_terminated` does not explain, such as a fall, holds under every goal. Without that method all
terminations do, and the first gets a warning.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from fastrl._base.errors import NonFiniteError
from fastrl._base.user_lines import blaming, place_of_function
from fastrl._base.values import as_array, number
from fastrl.arrays.replay.hindsight import Verdict
from fastrl.envs.layout import decoded, row_of
from fastrl.envs.spaces import ObservationCodec, layout

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
REWARD = "compute_reward"
TERMINATED = "compute_terminated"
FUNCTIONS = (REWARD, TERMINATED)
GoalFunction = Callable[..., object]
# From rows of achieved goals, desired goals and info to a number for each.
OnRows = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def goal_spaces(space: Space, user: str = "hindsight") -> tuple[Space, Space]:
    """Of the achieved and the desired goal, which can stand in for each other."""
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise ValueError(
            f"{user} needs Dict observations with the parts {ACHIEVED!r} and {DESIRED!r}, got {space};"
            " leave out any wrapper that flattens them"
        )
    if layout(space[ACHIEVED]) != layout(space[DESIRED]):
        raise ValueError(
            f"{user} needs {ACHIEVED!r} and {DESIRED!r} of one shape and kind, got {space[ACHIEVED]}"
            f" and {space[DESIRED]}"
        )
    return space[ACHIEVED], space[DESIRED]


def columns_of(space: Space, key: str) -> slice:
    """Of that part of a Dict, in the flat row."""
    own = [leaf.columns for leaf in ObservationCodec(space).leaves if leaf.keys[0] == key]
    return slice(own[0].start, own[-1].stop)


class Judge(NamedTuple):
    reward: OnRows
    terminated: OnRows | None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> Verdict:
        rewards = self.reward(achieved, desired, info)
        return Verdict(rewards, self.terminated(achieved, desired, info) != 0 if self.terminated else None)


def checked_finite(
    name: str, function: GoalFunction, values: np.ndarray, achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray:
    for row in np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max))[:1]:
        raise NonFiniteError(
            f"{name}{place_of_function(function)} returned {values[row]}, which is not a finite float32,"
            f" for the achieved goal {achieved[row]} and the desired goal {desired[row]}"
        )
    return values


class _NotKeptError(Exception):
    """No KeyError, which the user's function might take to mean that the step gave no such entry."""


class _KeptInfo(dict[str, object]):
    """The entries of a step's info that were asked for. To look for any other is an error."""

    def __init__(self, keys: Sequence[str], values: Sequence[float]) -> None:
        super().__init__((key, value) for key, value in zip(keys, values, strict=True) if not math.isnan(value))
        self._keys = keys

    def __contains__(self, key: object) -> bool:
        is_there = super().__contains__(key)
        if not is_there and key not in self._keys:
            raise _NotKeptError(f"the replay does not keep info[{key!r}]; name it in hindsight_info")
        return is_there

    def __missing__(self, key: str) -> object:
        self.__contains__(key)
        raise KeyError(key)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401


class _InPython:
    """An environment's own function. Some take a batch, some one step, and some give a batch one wrong answer."""

    def __init__(self, name: str, function: GoalFunction, space: Space, info_keys: Sequence[str]) -> None:
        self._name = name
        self._function = function
        self._spaces = goal_spaces(space)
        self._info_keys = info_keys

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        with blaming(self._name, self._function):
            try:
                values = self._at_once(achieved, desired, info)
                if values is None:
                    values = self._one_by_one(achieved, desired, info)
            except _NotKeptError as error:
                raise ValueError(error).with_traceback(error.__traceback__) from None
        return checked_finite(self._name, self._function, values, achieved, desired)

    def _infos(self, info: np.ndarray) -> np.ndarray:
        """An array of dicts, as Stable-Baselines3 passes them."""
        infos = np.empty(len(info), object)
        if self._info_keys:
            infos[:] = [_KeptInfo(self._info_keys, row) for row in info.tolist()]
        else:
            infos.fill(_KeptInfo((), ()))
        return infos

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        batches = [*map(decoded, self._spaces, (achieved, desired)), self._infos(info)]
        results = (self._function(*(row_of(batch, row) for batch in batches)) for row in range(len(info)))
        return np.array([number("its result", result) for result in results])

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray | None:
        """None unless a batch gets the answers that its steps get singly."""
        count = len(info)
        try:
            result = as_array(self._function(*map(decoded, self._spaces, (achieved, desired)), self._infos(info)))
        except _NotKeptError:
            raise
        except Exception:
            return None
        if result is None or result.shape not in ((count,), (count, 1)):
            return None
        values = result.astype(np.float64).ravel()
        # In a small batch, a result for each coordinate has the right shape by chance.
        tried = np.arange(count) if count <= achieved.shape[1] else np.array([0, count - 1])
        with contextlib.suppress(Exception):  # It may take nothing but batches.
            singly = self._one_by_one(achieved[tried], desired[tried], info[tried])
            if not np.allclose(values[tried], singly, rtol=1e-4, atol=1e-5):
                return None
        return values


def function_of(env: gymnasium.Env, name: str) -> GoalFunction | None:
    """That of the outermost wrapper that has one."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def judge_of(find: Callable[[str], GoalFunction | None], space: Space, info_keys: Sequence[str]) -> Judge:
    """`find` gives an environment's function of that name."""
    goal_spaces(space)
    reward, terminated = map(find, FUNCTIONS)
    if reward is None:
        raise ValueError(f"hindsight needs the environment's method {REWARD}(achieved_goal, desired_goal, info)")
    ending = None if terminated is None else _InPython(TERMINATED, terminated, space, info_keys)
    return Judge(_InPython(REWARD, reward, space, info_keys), ending)

"""Compiles an environment's compute_reward and compute_terminated, each as a loop over rows of goals.

What `gymnasium.make` and `fastrl.make_vec` return for such a task has Gymnasium's two methods, for other libraries.
"""

import functools
import inspect
from collections.abc import Callable

import numpy as np
from gymnasium import Space, spaces
from numba import carray, types
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaError

from fastrl._base.errors import EnvError
from fastrl._base.user_lines import blaming
from fastrl._base.values import number
from fastrl._ext.jit import callback
from fastrl.envs.goals import REWARD, TERMINATED, GoalFunction, Judge, checked_finite, goal_spaces
from fastrl.envs.layout import decoded
from fastrl.envs.spaces import Observation, ObservationCodec
from fastrl.envs.user_functions import ContractError, Recipe, Twins, compiled, defined_at, python_function, uncompiled

_SIGNATURE = types.int64(types.int64, types.voidptr, types.voidptr, types.voidptr)
_NEEDS = {
    REWARD: f"{REWARD}(achieved_goal, desired_goal) -> one number",
    TERMINATED: f"{TERMINATED}(achieved_goal, desired_goal) -> True or False",
}


def check_goal_functions(reward: GoalFunction | None, terminated: GoalFunction | None, space: Space) -> None:
    if reward is None:
        if terminated is not None:
            raise ValueError(f"{TERMINATED} does nothing without {REWARD}")
        return
    if isinstance(goal := goal_spaces(space, REWARD)[0], spaces.Dict | spaces.Tuple):
        raise TypeError(f"a compiled environment's goal must be one array or one discrete value, got {goal}")
    for name, function in ((REWARD, reward), (TERMINATED, terminated)):
        if function is None:
            continue
        if not hasattr(function, "__code__") or hasattr(function, "__self__"):
            raise TypeError(f"{name} must be a plain function, got {function!r:.80}")
        signature = inspect.signature(python_function(function), follow_wrapped=False)
        try:
            signature.bind("achieved_goal", "desired_goal")
        except TypeError:
            raise TypeError(f"{name} {defined_at(function)} takes {signature}. It needs {_NEEDS[name]}") from None


def _loop_over(function: Callable[..., object], shape: tuple[int, ...], dtype: type) -> CFunc:
    """It returns how many rows it did before the function raised anything."""

    def loop(count: int, achieved_at: int, desired_at: int, values_at: int) -> int:
        achieved = carray(achieved_at, (count, *shape), dtype)
        desired = carray(desired_at, (count, *shape), dtype)
        values = carray(values_at, count, np.float64)
        for row in range(count):
            try:
                values[row] = function(achieved[row], desired[row])
            except Exception:
                return row
        return count

    return callback(loop, _SIGNATURE, None)


class CompiledGoalFunction:
    """The user's function gets goals in the shape of their space: as int64 if that is discrete, else as float32."""

    def __init__(self, name: str, function: GoalFunction, observation_space: Space) -> None:
        self._name = name
        self._function = function
        self._space = goal_spaces(observation_space)[0]
        self._shape = tuple(map(int, self._space.shape or ()))
        self._dtype = np.int64 if isinstance(self._space, spaces.Discrete | spaces.MultiDiscrete) else np.float32

    @functools.cached_property
    def _loop(self) -> CFunc:
        key = "goals", self._shape, self._dtype
        is_built_in = str(self._function.__module__).startswith("fastrl.envs.")
        return compiled(Recipe((self._function,), key, self._build, _NEEDS[self._name], is_built_in=is_built_in))

    def _build(self, twins: Twins) -> CFunc:
        twin = twins.of(self._function)
        try:
            return _loop_over(twin, self._shape, self._dtype)
        except NumbaError:
            # If the function itself has compiled, Numba blames the line of ours that stores its result.
            for signature in getattr(twin, "nopython_signatures", ()):
                raise ContractError(
                    f"cannot compile the environment: {self._name} {defined_at(self._function)} returns"
                    f" {signature.return_type}. It needs {_NEEDS[self._name]}"
                ) from None
            raise

    def _goals(self, rows: np.ndarray) -> np.ndarray:
        """A copy, since the function may write to it."""
        goals = decoded(self._space, rows) if self._dtype is np.int64 else rows
        return np.array(goals, self._dtype, order="C").reshape(len(rows), *self._shape)

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        """For flat rows of goals."""
        values = np.empty(len(achieved))
        arrays = self._goals(achieved), self._goals(desired), values
        done = self._loop.ctypes(len(values), *(array.ctypes.data for array in arrays))
        if done < len(values):
            goals = self._goals(achieved)[done], self._goals(desired)[done]
            role = f"{self._name}({goals[0]}, {goals[1]})"
            try:
                with blaming(role, self._function):
                    number("its result", uncompiled(self._function, {})(*goals))
            except (TypeError, ValueError) as error:
                raise EnvError(str(error)) from error.__cause__
            raise EnvError(f"{role} {defined_at(self._function)} raised an exception, but not in plain Python")
        return checked_finite(self._name, self._function, values, achieved, desired)

    def as_in_gymnasium(self, achieved_goal: Observation, desired_goal: Observation, info: object = None) -> object:
        """For one pair of goals, or batches of them."""
        codec = ObservationCodec(self._space)
        batch_shape = codec.batch_shape(achieved_goal)
        values = self(codec.encode(achieved_goal, batch_shape), codec.encode(desired_goal, batch_shape), info)
        return (values != 0 if self._name == TERMINATED else values).reshape(batch_shape)[()]


def compiled_judge(reward: GoalFunction | None, terminated: GoalFunction | None, space: Space) -> Judge:
    """It is compiled at once, so that a mistake shows before training begins."""
    goal, _ = goal_spaces(space)
    if reward is None:
        raise ValueError(f"hindsight needs the compiled environment to be given {_NEEDS[REWARD]}")
    paying = CompiledGoalFunction(REWARD, reward, space)
    ending = None if terminated is None else CompiledGoalFunction(TERMINATED, terminated, space)
    judge = Judge(paying, ending)
    nothing = np.zeros((0, spaces.flatdim(goal)), np.float32)
    judge(nothing, nothing, nothing)
    return judge

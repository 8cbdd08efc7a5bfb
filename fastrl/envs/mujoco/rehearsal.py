"""Runs a MujocoEnv's functions in plain Python, where every mistake has a line and an explanation.

That happens once as the environment is made, which also measures the observation, and again for any call that fails.
"""

import functools
import inspect
import operator
import traceback
from collections.abc import Iterable
from types import FrameType

import numpy as np

from fastrl._base.errors import NonFiniteError
from fastrl._ext import mujoco_physics
from fastrl._ext.env_calls import Slot
from fastrl._ext.mujoco_sim import Kind
from fastrl._ext.parts import Parts
from fastrl._ext.streams import Random
from fastrl.envs.mujoco.functions import NOTHING, NUMBER, NUMBERS, TRUTH, Functions, Role, episode
from fastrl.envs.mujoco.simulation import Plan, Simulation
from fastrl.envs.user_functions import RNG_METHODS, defined_at, helper_files, line_at, uncompiled

READ_ONLY_HINT = (
    "that array is read-only. Functions can write qpos, qvel, act, ctrl, the applied forces, mocap poses and state,"
    " and reset alone can change the model's masses, friction and the like"
)


class _Assignable:
    """As in MuJoCo's bindings, assigning to an array fills it."""

    def __setattr__(self, name: str, value: object) -> None:
        target = getattr(self, name)
        if not isinstance(target, np.ndarray):
            raise AttributeError(f"{name} cannot be changed; keep values of your own in sim.state")
        target[...] = value


class _Element(_Assignable):
    _sim: "_Sim"
    _kind: Kind
    id: int

    def __init__(self, sim: "_Sim", kind: Kind, index: int) -> None:
        vars(self).update(_sim=sim, _kind=kind, id=index)

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in self._kind.shares:
            raise AttributeError(self._kind.no_share(name))
        share = self._kind.shares[name]
        start = share.starts[self.id]
        return getattr(self._sim, share.field).reshape(-1)[start : start + share.counts[self.id]]

    def __repr__(self) -> str:
        return f"a {self._kind.title}, which has {', '.join(self._kind.shares)}"


def _found(sim: "_Sim", kind: Kind, key: object) -> object:
    if isinstance(key, str) and not (key and key in kind.names):
        raise LookupError(kind.no_element(key))
    index = kind.names.index(key) if isinstance(key, str) else operator.index(key)  # type: ignore[arg-type]
    if not 0 <= index < len(kind.names):
        raise IndexError(f"the model has no {kind.title} number {index}; it has {len(kind.names)}, counted from 0")
    element = _Element(sim, kind, index)
    return getattr(element, "") if "" in kind.shares else element


class _Sim(_Assignable):
    """What `_ext/mujoco_sim.py` is to compiled code."""

    _simulation: Simulation
    _resetting: bool

    def __init__(self, simulation: Simulation, resetting: bool) -> None:
        vars(self).update(_simulation=simulation, _resetting=resetting, rng=Random(simulation.stream))

    def __getattr__(self, name: str) -> object:
        schema = self._simulation.schema
        if name in schema.kinds:
            return functools.partial(_found, self, schema.kinds[name])
        if name not in schema.computed:
            raise AttributeError(schema.no_field(name))
        view = self._simulation.arrays[name].view()
        view.flags.writeable = schema.fields[name].is_writable(self._resetting)
        parts = schema.fields[name].parts
        return Parts(parts, view) if parts else view[()]

    def forward(self) -> None:
        _operate(self._simulation, mujoco_physics.PREPARE if self._resetting else mujoco_physics.FORWARD)


class MistakeError(Exception):
    """`kind` is the class of exception that fits it."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(message)
        self.kind = kind


def _unusable(simulation: Simulation) -> tuple[type[Exception], str] | None:
    for name, (floors, ceilings) in simulation.limits.items():
        values = simulation.arrays[name]
        for index in np.argwhere(~((floors <= values) & (values <= ceilings))):
            value = values[tuple(index)]
            kind = ValueError if np.isfinite(value) else NonFiniteError
            return kind, f"sim.{name}{index.tolist()} at {value}, which is out of range"
    return None


def _operate(simulation: Simulation, operation: int) -> int:
    outcome = simulation.physics.operate(operation)
    if outcome == mujoco_physics.FAILED:
        raise MistakeError(ValueError, f"MuJoCo failed: {simulation.physics.message}")
    if outcome == mujoco_physics.OUT_OF_RANGE and (unusable := _unusable(simulation)):
        raise unusable[0](f"the simulation has {unusable[1]}")
    return outcome


def _numbers(value: object) -> np.ndarray | None:
    """All of them in a row, or None if there is anything else."""
    if isinstance(value, tuple | list):
        parts = [_numbers(item) for item in value]
        return None if any(part is None for part in parts) else np.concatenate([np.zeros(0), *parts])
    if isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return np.asarray(value, np.float64).ravel()
    return None


def _fits(value: object, returns: str) -> bool:
    if returns == NOTHING:
        return value is None
    if returns == TRUTH:
        return isinstance(value, bool | np.bool_)
    return _numbers(value) is not None and (returns == NUMBERS or np.isscalar(value))


def wrong_result(role: Role, got: str, is_array: bool) -> str:
    hint = "; take one entry of it, as in [0]" if is_array and role.returns == NUMBER else ""
    if role.returns == NUMBERS and got.startswith(("{", "Dict", "LiteralStrKey")):
        hint = "; for a Dict observation, pass a dict of functions as observe"
    return f"{role.title} {defined_at(role.function)} must return {role.returns}, but returns {got}{hint}"


def _innermost(frames: Iterable[tuple[FrameType, int]], role: Role) -> str:
    """The first of these lines that is the user's."""
    files = helper_files(role.function)
    for frame, line in frames:
        if frame.f_code.co_filename in files:
            return line_at(frame.f_code.co_filename, line)
    return defined_at(role.function)


def _explained(error: Exception) -> str:
    text = str(error)
    if "read-only" in text:
        return READ_ONLY_HINT
    if "Random" in text:
        return RNG_METHODS
    if "'functools.partial' object" in text:
        return 'find an element by calling, as in sim.body("torso").xpos'
    return text.replace("'_Element'", "a body, joint or the like (take one of its arrays, such as qpos or xpos)")


class Rehearsal:
    """`sizes` has the length of each result by its role's title. Those that it lacks are measured."""

    def __init__(self, plan: Plan, functions: Functions, slot: Slot, sizes: dict[str, int]) -> None:
        self.sizes = dict(sizes)
        self._functions = functions
        self._slot = slot
        self._simulation = Simulation(plan, slot)
        self._sim = _Sim(self._simulation, resetting=False)
        self._start, self._advance = episode(
            functions,
            lambda role: functools.partial(self._call, role),
            lambda _, operation: _operate(self._simulation, operation),
            self._report,
            lambda function: function,
        )

    def reset(self) -> None:
        self._start(self._sim, _Sim(self._simulation, resetting=True), self._slot.state, self._slot.observation)

    def step(self) -> None:
        self._advance(self._sim, self._slot.state, self._slot.observation)

    def _report(self, sim: _Sim, *_: np.ndarray) -> None:
        for role in (*self._functions.observed.values(), *self._functions.logged.values()):
            self._call(role, sim)

    def _call(self, role: Role, sim: _Sim) -> object:
        origins: list[str] = []

        def note(kind: str, _: int) -> None:
            origins.append(f"; NumPy met {kind} at {_innermost(traceback.walk_stack(inspect.currentframe()), role)}")

        try:
            with np.errstate(divide="call", invalid="call", over="call", call=note):
                value = uncompiled(role.function, {})(sim)
        except MistakeError:
            raise
        except Exception as error:
            place = _innermost(reversed(list(traceback.walk_tb(error.__traceback__))), role)
            kind = TypeError if isinstance(error, TypeError | AttributeError | NameError) else ValueError
            message = f"{role.title} raised {type(error).__name__} {place}: {_explained(error)}"
            raise MistakeError(kind, message) from error
        self._check(role, value, "".join(origins[:1]))
        return value

    def _check(self, role: Role, value: object, origin: str) -> None:
        who = f"{role.title} {defined_at(role.function)}"
        if not _fits(value, role.returns):
            raise MistakeError(TypeError, wrong_result(role, f"{value!r:.120}", isinstance(value, np.ndarray)))
        if unusable := _unusable(self._simulation):
            raise MistakeError(unusable[0], f"{who} left {unusable[1]}{origin}")
        numbers = _numbers(value)
        if numbers is None:
            return
        if self.sizes.setdefault(role.title, len(numbers)) != len(numbers):
            expected = self.sizes[role.title]
            raise MistakeError(ValueError, f"{who} returned {len(numbers)} numbers, and must always return {expected}")
        if role in self._functions.logged.values():  # NaN means that there is nothing to log.
            return
        largest = np.finfo(np.float32 if role.returns == NUMBERS else np.float64).max
        for index in np.flatnonzero(~(np.abs(numbers) <= largest)):
            entry = f" as entry {index}" if role.returns == NUMBERS else ""
            raise MistakeError(NonFiniteError, f"{who} returned {numbers[index]}{entry}{origin}")

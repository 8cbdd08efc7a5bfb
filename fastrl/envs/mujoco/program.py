"""Turns the functions of a MujocoEnv into the C function that kernels call."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import carray, types
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

from fastrl._base.errors import EnvError, NonFiniteError
from fastrl._ext import env_calls
from fastrl._ext.env_calls import RESET, RESET_RAISED, RUNNING, STEP_RAISED, TERMINATED, Slot
from fastrl._ext.heads import all_finite
from fastrl._ext.jit import callback
from fastrl._ext.mujoco_sim import SimType, holds_numbers, operate, put, sim_at
from fastrl._ext.user_compiler import FillingCompiler
from fastrl.envs.layout import Layout
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.mujoco.functions import NOTHING, NUMBER, NUMBERS, TRUTH, Functions, Role, Sim, episode, in_turn
from fastrl.envs.mujoco.library import COST_PER_FRAME, UNSTABLE_MESSAGE
from fastrl.envs.mujoco.rehearsal import READ_ONLY_HINT, MistakeError, Rehearsal, wrong_result
from fastrl.envs.mujoco.simulation import Plan, Simulation
from fastrl.envs.user_code import mask_failure, settler_for
from fastrl.envs.user_functions import ContractError, Recipe, Twins, compiled, defined_at, glue

_NEEDS = "functions of sim alone"
_HINTS = (
    (r"setitem\(readonly|Cannot modify readonly|readonly array", READ_ONLY_HINT),
    (r"setitem\(float64", "time and dt cannot be changed; keep values of your own in sim.state"),
)
# By MuJoCo's numbers for those that do not end an episode.
_WARNINGS = {
    0: "a nearly singular inertia matrix; check the model's masses and armatures",
    1: "too many contacts, and has dropped some; raise <size memory> in the model",
    2: "too many constraints, and has dropped some; raise <size memory> in the model",
    6: "a control beyond 1e10, and has set all of them to 0",
}
_RESULTS: dict[str, Callable[[types.Type], bool]] = {
    NOTHING: lambda kind: kind == types.none,
    NUMBER: lambda kind: isinstance(kind, types.Float | types.Integer | types.Boolean),
    TRUTH: lambda kind: isinstance(kind, types.Boolean),
    NUMBERS: holds_numbers,
}


class Output(NamedTuple):
    """Where a function's numbers go."""

    role: Role
    in_state: bool  # or in the observation
    start: int
    stop: int


def _checked_twin(twins: Twins, role: Role, sim: SimType) -> Callable[..., object]:
    """Compiled on its own, so that Numba's complaint is about the user's line alone."""
    twin = twins.of(role.function)
    kind = cpu_target.typing_context.resolve_function_type(types.Dispatcher(twin), (sim,), {}).return_type
    if not _RESULTS[role.returns](kind):
        got = "None on some path" if isinstance(kind, types.Optional) else str(kind)
        raise ContractError(wrong_result(role, got, isinstance(kind, types.Array)))
    return twin


def _writer(function: Callable[..., object], output: Output) -> Callable[..., object]:
    _, in_state, start, stop = output

    def write(sim: Sim, state: np.ndarray, observation: np.ndarray) -> None:
        if put((state if in_state else observation)[start:stop], 0, function(sim)) != stop - start:
            raise ValueError

    return write


def _build(plan: Plan, functions: Functions, outputs: list[Output], layout: Layout, twins: Twins) -> CFunc:
    usual = SimType(plan.schema, resetting=False)
    resetting = SimType(plan.schema, resetting=True)
    settle = settler_for(layout)

    def runnable(role: Role) -> Callable[..., object]:
        return _checked_twin(twins, role, resetting if role in functions.resets else usual)

    def check(sim: Sim, state: np.ndarray, observation: np.ndarray) -> None:
        if not all_finite(observation):
            raise FloatingPointError

    writers = [glue(_writer(runnable(output.role), output)) for output in outputs]
    start, advance = episode(functions, runnable, operate, in_turn([*writers, glue(check)], glue), glue)

    def call(
        operation: int,
        sizes: types.CPointer,
        state_at: types.CPointer,
        action_at: types.CPointer,
        observation_at: types.CPointer,
        stream_at: types.CPointer,
        scratch: types.CPointer,
    ) -> int:
        """scratch[1] holds the address of the simulation's table. Only a call that succeeds writes the state."""
        state = carray(state_at, sizes[0])
        observation = carray(observation_at, sizes[2])
        table = carray(scratch, 2).view(np.int64)[1]
        stream_before = stream_at[0]
        try:
            if operation == RESET:
                start(sim_at(usual, table), sim_at(resetting, table), state, observation)
                return RUNNING if settle(state, observation, False) else RESET_RAISED
            status, scratch[0] = advance(sim_at(usual, table), state, observation)
            ended = status == TERMINATED or operation == env_calls.LAST_STEP
            return status if settle(state, observation, ended) else STEP_RAISED
        except Exception:
            stream_at[0] = stream_before
            return RESET_RAISED if operation == RESET else STEP_RAISED

    return callback(call, env_calls.SIGNATURE, None)


class _NonFiniteEnvError(EnvError, NonFiniteError):
    """It is a NonFiniteError from every other environment."""


class RobotProgram:
    """The Program of a MujocoEnv. Each slot gets a simulation."""

    def __init__(self, plan: Plan, functions: Functions, outputs: list[Output], layout: Layout) -> None:
        self._plan = plan
        self._functions = functions
        self._outputs = outputs
        self._layout = layout
        self._simulations: dict[int, Simulation] = {}
        build = functools.partial(_build, plan, functions, outputs, layout)
        roles = (*functions.each, *(output.role for output in outputs))
        key = plan.schema.digest, layout, tuple((output.role.title, *output[1:]) for output in outputs)
        recipe = Recipe(tuple(role.function for role in roles), key, build, _NEEDS, _HINTS, FillingCompiler)
        self._call = compiled(recipe)
        self.address: int = self._call.address
        self.step_cost = COST_PER_FRAME * plan.frame_skip

    def equip(self, slot: Slot) -> None:
        self._simulations[id(slot.scratch)] = simulation = Simulation(self._plan, slot)
        slot.scratch[1:2].view(np.uint64)[0] = simulation.table.ctypes.data
        weakref.finalize(slot.scratch, self._simulations.pop, id(slot.scratch))

    def report(self, slot: Slot) -> None:
        was_unstable, kinds = self._simulations[id(slot.scratch)].physics.take_warnings()
        if was_unstable:
            warnings.warn(UNSTABLE_MESSAGE, stacklevel=2)
        for kind in kinds:
            warnings.warn(f"MuJoCo warns of {_WARNINGS[kind]}", stacklevel=2)

    def failure(self, operation: str, where: str, slot: Slot) -> EnvError:
        """Repeats the call in plain Python, for the user's line."""
        if slot.allowed.size and not slot.allowed.any():
            role = self._functions.logged.get(MASK_KEY) or self._functions.observed[MASK_KEY]
            return mask_failure(f"{role.title} {defined_at(role.function)}", where, slot, self._layout)
        sizes = {output.role.title: output.stop - output.start for output in self._outputs}
        rehearsal = Rehearsal(self._plan, self._functions, slot, sizes)
        try:
            rehearsal.reset() if operation == "reset" else rehearsal.step()
        except MistakeError as mistake:
            kind = _NonFiniteEnvError if mistake.kind is NonFiniteError else EnvError
            error = kind(f"in a {operation} of {where}, {mistake}")
            error.__cause__ = mistake.__cause__
            return error
        return EnvError(f"a {operation} of {where} raised an exception, but not when repeated in plain Python")

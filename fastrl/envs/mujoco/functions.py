"""The functions of a MujocoEnv, and the order in which they run."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl._ext.env_calls import RUNNING, TERMINATED
from fastrl._ext.mujoco_physics import ADVANCE, CLEAR, DONE, PREPARE, RESTORE, STORE, UNSTABLE
from fastrl.envs.mujoco import fields
from fastrl.envs.user_functions import names_read

# Its attributes are made from the model, so no class declares them.
Sim = Any
SimFunction = Callable[[Sim], object]
# What a function must return.
NOTHING = "nothing, since it works by changing sim"
NUMBER = "one number"
TRUTH = "True or False"
NUMBERS = "a number, an array or a tuple of these"


class Role(NamedTuple):
    """`title` is the argument that the function was given as, such as observe['joints']."""

    title: str
    function: SimFunction
    returns: str


class Functions(NamedTuple):
    resets: tuple[Role, ...]
    control: Role
    reward: Role
    terminated: Role
    observed: Mapping[str, Role]  # by part, or under "" alone
    logged: Mapping[str, Role]

    @property
    def each(self) -> tuple[Role, ...]:
        return (
            *self.resets,
            self.control,
            self.reward,
            self.terminated,
            *self.observed.values(),
            *self.logged.values(),
        )


def fields_mentioned(*roles: Role) -> frozenset[str]:
    return fields.fields_among(names_read(tuple(role.function for role in roles)))


def do_nothing(sim: Sim) -> None:
    pass


def never(sim: Sim) -> bool:
    return False


def drive_actuators(sim: Sim) -> None:
    for i in range(len(sim.ctrl)):
        sim.ctrl[i] = sim.action[i]


def mass_scaler(low: float, high: float) -> SimFunction:
    def scale_masses(sim: Sim) -> None:
        for body in range(1, len(sim.body_mass)):
            factor = sim.rng.uniform(low, high)
            sim.body_mass[body] *= factor
            for axis in range(3):
                sim.body_inertia[body, axis] *= factor

    return scale_masses


def friction_scaler(low: float, high: float) -> SimFunction:
    def scale_friction(sim: Sim) -> None:
        # One factor for all, since a contact takes the larger friction of its two geoms.
        factor = sim.rng.uniform(low, high)
        for geom in range(len(sim.geom_friction)):
            for kind in range(3):
                sim.geom_friction[geom, kind] *= factor
        for pair in range(len(sim.pair_friction)):
            for kind in range(5):
                sim.pair_friction[pair, kind] *= factor

    return scale_friction


def _forward(sim: Sim) -> None:
    sim.forward()


def in_turn(
    functions: list[Callable[..., object]], made: Callable[..., Callable[..., object]]
) -> Callable[..., object]:
    """One function that calls each with its arguments. Numba cannot loop over functions."""

    def both(first: Callable[..., object], second: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> None:
            first(*arguments)
            second(*arguments)

        return made(call)

    return functools.reduce(both, functions)


def episode(
    functions: Functions,
    runnable: Callable[[Role], Callable[..., Any]],
    operate: Callable[[Sim, int], int],
    report: Callable[..., object],
    made: Callable[..., Callable[..., Any]],
) -> tuple[Callable[..., None], Callable[..., tuple[int, float]]]:
    """`start` and `advance`, which run in compiled code and in plain Python alike. `made` compiles or leaves them.

    `report(sim, state, observation)` writes the observation and the logged values. A fault is an exception.
    """
    resets = [runnable(role) for role in functions.resets]
    if fields_mentioned(functions.resets[-1]).intersection(fields.DERIVED):
        resets.insert(-1, made(_forward))
    reset = in_turn(resets, made)
    control = runnable(functions.control)
    reward = runnable(functions.reward)
    terminated = runnable(functions.terminated)

    @made
    def do(sim: Sim, operation: int) -> int:
        outcome = operate(sim, operation)
        if outcome != DONE and outcome != UNSTABLE:
            raise RuntimeError
        return outcome

    def start(sim: Sim, sim_in_reset: Sim, state: np.ndarray, observation: np.ndarray) -> None:
        do(sim, CLEAR)
        reset(sim_in_reset)
        do(sim, PREPARE)
        report(sim, state, observation)
        do(sim, STORE)

    def advance(sim: Sim, state: np.ndarray, observation: np.ndarray) -> tuple[int, float]:
        do(sim, RESTORE)
        control(sim)
        if do(sim, ADVANCE) == UNSTABLE:  # The episode ends where it was.
            return TERMINATED, 0.0
        paid = float(reward(sim))
        if not np.isfinite(paid):
            raise FloatingPointError
        status = TERMINATED if terminated(sim) else RUNNING
        report(sim, state, observation)
        do(sim, STORE)
        return status, paid

    return made(start), made(advance)

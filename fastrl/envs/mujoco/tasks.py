"""Gymnasium's v5 MuJoCo tasks, as terms over views of an mjData. `o` has the original's keyword arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl._ext.mujoco_step import COSINE, COST, DISTANCE, HEALTHY, POSITION, SHOWN, SINE

if TYPE_CHECKING:
    from mujoco import MjData, MjModel


class Term(NamedTuple):
    """See `_ext/mujoco_step.pyx`. `values` and `origin` are contiguous, and of one size."""

    role: int
    values: np.ndarray
    low: float = -math.inf
    high: float = math.inf
    weight: float = 1.0
    center: float = 0.0
    least: float = -math.inf
    most: float = math.inf
    origin: np.ndarray | None = None


class Placement(NamedTuple):
    """Two entries of qpos, drawn in a rectangle until their distance from zero is between nearest and farthest."""

    point: np.ndarray
    low: tuple[float, float]
    high: tuple[float, float]
    nearest: float = -math.inf
    farthest: float = math.inf


class Start(NamedTuple):
    """A reset's pose, and the scale of the noise on each coordinate."""

    qpos: np.ndarray
    qpos_noise: np.ndarray
    qvel_noise: np.ndarray
    placement: Placement | None = None


def noisy_start(model: MjModel, qpos_noise: float, qvel_noise: float) -> Start:
    return Start(model.qpos0.copy(), np.full(model.nq, qpos_noise, float), np.full(model.nv, qvel_noise, float))


class Rules(NamedTuple):
    """The reward is the change of position, plus healthy_reward while healthy, less the costs."""

    terms: list[Term]
    healthy_reward: float = 0.0
    ends_when_unhealthy: bool = True
    gaussian_velocities: bool = False  # at a reset; else uniform
    reads_contact_forces: bool = False
    start: Start | None = None  # None is reset_noise_scale on every coordinate


Task = Callable[["MjModel", "MjData", SimpleNamespace], Rules]
_Shares = list[tuple[np.ndarray, float]]


def _closed(low: float, high: float) -> tuple[float, float]:
    return math.nextafter(low, -math.inf), math.nextafter(high, math.inf)


def inverted_pendulum(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    upright = Term(HEALTHY, data.qpos[1:2], *_closed(-0.2, 0.2))
    return Rules([Term(SHOWN, data.qpos), Term(SHOWN, data.qvel), upright], healthy_reward=1)


def inverted_double_pendulum(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    tip = data.site_xpos[0]
    terms = [
        Term(SHOWN, data.qpos[:1]),
        Term(SINE, data.qpos[1:]),
        Term(COSINE, data.qpos[1:]),
        Term(SHOWN, data.qvel, -10, 10),
        Term(SHOWN, data.qfrc_constraint[:1], -10, 10),
        Term(HEALTHY, tip[2:], low=1),
        Term(COST, tip[:1], weight=0.01),
        Term(COST, tip[2:], center=2),
        Term(COST, data.qvel[1:2], weight=1e-3),
        Term(COST, data.qvel[2:3], weight=5e-3),
    ]
    return Rules(terms, o.healthy_reward, gaussian_velocities=True)


def _locomotion(
    model: MjModel,
    data: MjData,
    o: SimpleNamespace,
    hidden: int,
    speed_limit: float = math.inf,
    x: _Shares | None = None,
) -> list[Term]:
    """Shows the joints but the first `hidden`, pays for speed along x, and charges for effort.

    `x` lists (coordinate, share) pairs, where the position is not that of the first joint.
    """
    per_distance = o.forward_reward_weight / (model.opt.timestep * o.frame_skip)
    return [
        Term(SHOWN, data.qpos[hidden if o.exclude_current_positions_from_observation else 0 :]),
        Term(SHOWN, data.qvel, -speed_limit, speed_limit),
        *(Term(POSITION, values, weight=share * per_distance) for values, share in x or [(data.qpos[:1], 1)]),
        Term(COST, data.ctrl, weight=o.ctrl_cost_weight),
    ]


def swimmer(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    return Rules(_locomotion(model, data, o, hidden=2))


def half_cheetah(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    return Rules(_locomotion(model, data, o, hidden=1), gaussian_velocities=True)


def walker2d(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    terms = [
        *_locomotion(model, data, o, hidden=1, speed_limit=10),
        Term(HEALTHY, data.qpos[1:2], *o.healthy_z_range),
        Term(HEALTHY, data.qpos[2:3], *o.healthy_angle_range),
    ]
    return Rules(terms, o.healthy_reward, o.terminate_when_unhealthy)


def hopper(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    rules = walker2d(model, data, o)
    rules.terms.extend(Term(HEALTHY, values, *o.healthy_state_range) for values in (data.qpos[2:], data.qvel))
    return rules


def ant(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    low, high = o.contact_force_range
    terms = [
        *_locomotion(model, data, o, hidden=2, x=[(data.body(o.main_body).xpos[:1], 1)]),
        *([Term(SHOWN, data.cfrc_ext[1:], low, high)] if o.include_cfrc_ext_in_observation else []),
        Term(HEALTHY, data.qpos[2:3], *_closed(*o.healthy_z_range)),
        Term(COST, data.cfrc_ext, low, high, weight=o.contact_cost_weight),
    ]
    return Rules(
        terms, o.healthy_reward, o.terminate_when_unhealthy, gaussian_velocities=True, reads_contact_forces=True
    )


def humanoid(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    center_of_mass = list(zip(data.xipos[:, :1], model.body_mass / model.body_mass.sum(), strict=True))
    optional = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}  # and the first row shown
    least, most = o.contact_cost_range
    terms = [
        *_locomotion(model, data, o, hidden=2, x=center_of_mass),
        *(
            Term(SHOWN, getattr(data, name)[first:])
            for name, first in optional.items()
            if getattr(o, f"include_{name}_in_observation")
        ),
        Term(HEALTHY, data.qpos[2:3], *o.healthy_z_range),
        Term(COST, data.cfrc_ext, weight=o.contact_cost_weight, least=least, most=most),
    ]
    return Rules(terms, o.healthy_reward, o.terminate_when_unhealthy, reads_contact_forces=True)


def reacher(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    tip = data.body("fingertip").xpos
    target = data.body("target").xpos
    terms = [
        Term(COSINE, data.qpos[:2]),
        Term(SINE, data.qpos[:2]),
        Term(SHOWN, data.qpos[2:]),
        Term(SHOWN, data.qvel[:2]),
        Term(SHOWN, tip[:2], origin=target[:2]),
        Term(DISTANCE, tip, origin=target, weight=o.reward_dist_weight),
        Term(COST, data.ctrl, weight=o.reward_control_weight),
    ]
    start = noisy_start(model, 0.1, 0.005)
    start.qvel_noise[-2:] = 0
    goal = Placement(data.qpos[-2:], (-0.2, -0.2), (0.2, 0.2), farthest=0.2)
    return Rules(terms, start=start._replace(placement=goal))


def pusher(model: MjModel, data: MjData, o: SimpleNamespace) -> Rules:
    tip, cylinder, goal = (data.body(name).xpos for name in ("tips_arm", "object", "goal"))
    terms = [
        *(Term(SHOWN, values) for values in (data.qpos[:7], data.qvel[:7], tip, cylinder, goal)),
        Term(DISTANCE, cylinder, origin=goal, weight=o.reward_dist_weight),
        Term(COST, data.ctrl, weight=o.reward_control_weight),
        Term(DISTANCE, cylinder, origin=tip, weight=o.reward_near_weight),
    ]
    start = noisy_start(model, 0, 0.005)
    start.qpos[-2:] = 0
    start.qvel_noise[-4:] = 0
    on_the_table = Placement(data.qpos[-4:-2], (-0.3, -0.2), (0, 0.2), nearest=0.17)
    return Rules(terms, start=start._replace(placement=on_the_table))


# By the entry point that each one matches.
TASKS: dict[str, Task] = {
    f"gymnasium.envs.mujoco.{task.__name__}_v5:{original}": task
    for task, original in {
        ant: "AntEnv",
        half_cheetah: "HalfCheetahEnv",
        hopper: "HopperEnv",
        humanoid: "HumanoidEnv",
        inverted_double_pendulum: "InvertedDoublePendulumEnv",
        inverted_pendulum: "InvertedPendulumEnv",
        pusher: "PusherEnv",
        reacher: "ReacherEnv",
        swimmer: "SwimmerEnv",
        walker2d: "Walker2dEnv",
    }.items()
}

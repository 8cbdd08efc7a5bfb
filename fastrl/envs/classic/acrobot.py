"""Acrobot (Sutton and Barto's form). State: the two joint angles, then their rates.

Both links have unit mass, length and inertia, with the mass at the middle; the numbers below follow.
"""

import math

import numpy as np
from gymnasium import spaces

from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

GRAVITY = 9.8
DT = 0.2
MAX_SHOULDER_SPEED = 4 * math.pi
MAX_ELBOW_SPEED = 9 * math.pi
Point = tuple[float, float, float, float]


def rates(point: Point, torque: float) -> Point:
    shoulder, elbow, shoulder_speed, elbow_speed = point
    sin = math.sin(elbow)
    cos = math.cos(elbow)
    inertia = 3.5 + cos
    coupling = 1.25 + 0.5 * cos
    elbow_load = 0.5 * GRAVITY * math.sin(shoulder + elbow)
    coriolis = sin * elbow_speed * (0.5 * elbow_speed + shoulder_speed)
    shoulder_load = 1.5 * GRAVITY * math.sin(shoulder) + elbow_load - coriolis
    net_torque = torque + coupling / inertia * shoulder_load - 0.5 * sin * shoulder_speed**2 - elbow_load
    elbow_acceleration = net_torque / (1.25 - coupling**2 / inertia)
    shoulder_acceleration = -(coupling * elbow_acceleration + shoulder_load) / inertia
    return shoulder_speed, elbow_speed, shoulder_acceleration, elbow_acceleration


def moved(start: np.ndarray, rate: Point, dt: float) -> Point:
    return start[0] + dt * rate[0], start[1] + dt * rate[1], start[2] + dt * rate[2], start[3] + dt * rate[3]


def observe(state: np.ndarray, obs: np.ndarray) -> None:
    for joint in range(2):
        obs[2 * joint] = math.cos(state[joint])
        obs[2 * joint + 1] = math.sin(state[joint])
        obs[4 + joint] = state[2 + joint]


def reset(state: np.ndarray, obs: np.ndarray, rng: Random) -> None:
    for i in range(4):
        state[i] = rng.uniform(-0.1, 0.1)
    observe(state, obs)


def step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    torque = action[0] - 1.0
    k1 = rates((state[0], state[1], state[2], state[3]), torque)  # One Runge-Kutta step.
    k2 = rates(moved(state, k1, DT / 2), torque)
    k3 = rates(moved(state, k2, DT / 2), torque)
    k4 = rates(moved(state, k3, DT), torque)
    for i in range(4):
        state[i] += DT / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    for joint, limit in enumerate((MAX_SHOULDER_SPEED, MAX_ELBOW_SPEED)):
        state[joint] -= math.tau * np.rint(state[joint] / math.tau)
        state[2 + joint] = min(max(state[2 + joint], -limit), limit)
    observe(state, obs)
    raised = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1.0
    return 0.0 if raised else -1.0, raised


def acrobot() -> CompiledEnv:
    bound = np.array([1, 1, 1, 1, MAX_SHOULDER_SPEED, MAX_ELBOW_SPEED], np.float32)
    return CompiledEnv(
        reset,
        step,
        initial_state=np.zeros(4),
        observation_space=spaces.Box(-bound, bound),
        action_space=spaces.Discrete(3),
        max_episode_steps=500,
    )

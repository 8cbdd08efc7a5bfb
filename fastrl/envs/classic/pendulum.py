"""Pendulum swing-up. State: the angle, its rate, its sine, and gravity."""

import math

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

MAX_SPEED = 8.0
MAX_TORQUE = 2.0
DT = 0.05


def move_to(angle: float, speed: float, state: np.ndarray, obs: np.ndarray) -> None:
    sin = math.sin(angle)
    cos = math.cos(angle)
    state[0] = angle
    state[1] = speed
    state[2] = sin  # The next step needs the same sine.
    obs[0] = cos
    obs[1] = sin
    obs[2] = speed


def reset(state: np.ndarray, obs: np.ndarray, rng: Random) -> None:
    move_to(rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0), state, obs)


def step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    angle = state[0]
    speed = state[1]
    sin = state[2]
    gravity = state[3]
    torque = min(max(action[0], -MAX_TORQUE), MAX_TORQUE)
    from_upright = angle - math.tau * np.rint(angle / math.tau)
    cost = from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = min(max(speed + (1.5 * gravity * sin + 3.0 * torque) * DT, -MAX_SPEED), MAX_SPEED)
    move_to(angle + speed * DT, speed, state, obs)
    return -cost, False


def pendulum(g: float = 10.0) -> CompiledEnv:
    bound = np.array([1, 1, MAX_SPEED], np.float32)
    return CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, 0, checks.real("g", g)],
        observation_space=spaces.Box(-bound, bound),
        action_space=spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,)),
        max_episode_steps=200,
    )

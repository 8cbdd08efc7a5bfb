"""MountainCar (Moore, 1990), with discrete or continuous force. State: position, speed, goal speed."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

LEFT = -1.2
RIGHT = 0.6
MAX_SPEED = 0.07
GRAVITY = 0.0025


def reset(state: np.ndarray, obs: np.ndarray, rng: Random) -> None:
    obs[0] = state[0] = rng.uniform(-0.6, -0.4)


def drive(state: np.ndarray, obs: np.ndarray, thrust: float, goal: float) -> bool:
    speed = min(max(state[1] + (thrust - GRAVITY * math.cos(3 * state[0])), -MAX_SPEED), MAX_SPEED)
    position = min(max(state[0] + speed, LEFT), RIGHT)
    if position == LEFT and speed < 0:
        speed = 0.0
    obs[0] = state[0] = position
    obs[1] = state[1] = speed
    return position >= goal and speed >= state[2]


def discrete_step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    return -1.0, drive(state, obs, 0.001 * (action[0] - 1.0), 0.5)


def continuous_step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    arrived = drive(state, obs, 0.0015 * min(max(action[0], -1.0), 1.0), 0.45)
    # The original keeps this state in float32.
    state[0] = obs[0]
    state[1] = obs[1]
    return 100.0 * arrived - 0.1 * action[0] ** 2, arrived


def _car(step: Callable[..., tuple[float, bool]], actions: Space, limit: int, goal_speed: float) -> CompiledEnv:
    low, high = np.array([[LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED]], np.float32)
    return CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, checks.real("goal_velocity", goal_speed)],
        observation_space=spaces.Box(low, high),
        action_space=actions,
        max_episode_steps=limit,
    )


def mountain_car(goal_velocity: float = 0) -> CompiledEnv:
    return _car(discrete_step, spaces.Discrete(3), 200, goal_velocity)


def mountain_car_continuous(goal_velocity: float = 0) -> CompiledEnv:
    return _car(continuous_step, spaces.Box(-1, 1, (1,)), 999, goal_velocity)

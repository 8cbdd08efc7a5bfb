"""CartPole (Barto, Sutton and Anderson, 1983). State: x, its rate, the angle, its rate, and two rewards."""

import math

import numpy as np
from gymnasium import spaces

from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_LENGTH = 0.5
PUSH = 10.0
DT = 0.02
X_LIMIT = 2.4
ANGLE_LIMIT = math.radians(12)


def reset(state: np.ndarray, obs: np.ndarray, rng: Random) -> None:
    for i in range(4):
        obs[i] = state[i] = rng.uniform(-0.05, 0.05)


def step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    sin = math.sin(state[2])
    cos = math.cos(state[2])
    push = PUSH if action[0] == 1 else -PUSH
    drive = (push + POLE_MASS * HALF_LENGTH * state[3] ** 2 * sin) / TOTAL_MASS
    swing = (GRAVITY * sin - cos * drive) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
    rates = (state[1], drive - POLE_MASS * HALF_LENGTH * swing * cos / TOTAL_MASS, state[3], swing)
    for i in range(4):
        obs[i] = state[i] = state[i] + DT * rates[i]
    fallen = abs(state[0]) > X_LIMIT or abs(state[2]) > ANGLE_LIMIT
    return state[5] if fallen else state[4], fallen


def cartpole(sutton_barto_reward: bool = False) -> CompiledEnv:
    standing_reward, falling_reward = (0, -1) if sutton_barto_reward else (1, 1)
    bound = np.array([2 * X_LIMIT, np.inf, 2 * ANGLE_LIMIT, np.inf], np.float32)
    return CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, 0, 0, standing_reward, falling_reward],
        observation_space=spaces.Box(-bound, bound),
        action_space=spaces.Discrete(2),
        max_episode_steps=500,
    )

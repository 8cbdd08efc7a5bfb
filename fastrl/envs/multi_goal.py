"""A point on a plane that must walk to a goal it cannot see. State: its position, then the goal's."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

ARENA = 3.0
SPEED = 0.1
REACH = 0.2
START_SPREAD = 0.1


def reset(state: np.ndarray, obs: np.ndarray, rng: Random) -> None:
    for axis in range(2):
        obs[axis] = state[axis] = rng.uniform(-START_SPREAD, START_SPREAD)


def step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: Random) -> tuple[float, bool]:
    for axis in range(2):
        moved = state[axis] + SPEED * min(max(action[axis], -1.0), 1.0)
        obs[axis] = state[axis] = min(max(moved, -ARENA), ARENA)
    distance = math.hypot(state[0] - state[2], state[1] - state[3])
    return -distance, distance < REACH


def multi_goal(goal: Sequence[float] = (2.0, 0.0)) -> CompiledEnv:
    """Each step costs the distance to `goal`, and coming within 0.2 of it ends the episode."""
    if np.shape(goal) != (2,):
        raise ValueError(f"goal must be a point such as (2, 0), got {goal!r}")
    return CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, *(checks.real("each coordinate of goal", x, -ARENA, ARENA) for x in goal)],
        observation_space=spaces.Box(-ARENA, ARENA, (2,)),
        action_space=spaces.Box(-1, 1, (2,)),
        max_episode_steps=50,
    )

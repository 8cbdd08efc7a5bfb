"""A point in a cube that must go to a random goal and stay there. State: its position, then the goal's."""

from collections.abc import Mapping, MutableMapping

import numpy as np
from gymnasium import spaces

from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

AXES = 3
SPEED = 0.15
REACH = 0.1


def compute_reward(achieved_goal: np.ndarray, desired_goal: np.ndarray) -> float:
    squared_distance = 0.0
    for axis in range(AXES):
        squared_distance += (achieved_goal[axis] - desired_goal[axis]) ** 2
    return 0.0 if squared_distance < REACH**2 else -1.0


def observe(state: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
    for axis in range(AXES):
        obs["observation"][axis] = obs["achieved_goal"][axis] = state[axis]
        obs["desired_goal"][axis] = state[AXES + axis]


def reset(state: np.ndarray, obs: Mapping[str, np.ndarray], rng: Random, info: MutableMapping[str, float]) -> None:
    for entry in range(len(state)):
        state[entry] = rng.uniform(-1.0, 1.0)
    observe(state, obs)


def step(
    state: np.ndarray, action: np.ndarray, obs: Mapping[str, np.ndarray], rng: Random, info: MutableMapping[str, float]
) -> tuple[float, bool]:
    for axis in range(AXES):
        moved = state[axis] + SPEED * min(max(action[axis], -1.0), 1.0)
        state[axis] = min(max(moved, -1.0), 1.0)
    observe(state, obs)
    reward = compute_reward(obs["achieved_goal"], obs["desired_goal"])
    info["is_success"] = reward == 0
    return reward, False


def point_reach() -> CompiledEnv:
    """Each of its 50 steps costs 1 unless the point is within 0.1 of the goal. To end there is a success."""
    return CompiledEnv(
        reset,
        step,
        initial_state=np.zeros(2 * AXES),
        observation_space=spaces.Dict(
            {part: spaces.Box(-1, 1, (AXES,)) for part in ("observation", "achieved_goal", "desired_goal")}
        ),
        action_space=spaces.Box(-1, 1, (AXES,)),
        max_episode_steps=50,
        info_keys=["is_success"],
        compute_reward=compute_reward,
    )

"""Compiled tasks that need exploration, or leave room for many behaviours. bench/ideas/ trains on them too."""

import numpy as np
from gymnasium import spaces

import fastrl

MAZE, LANE, SIDE = 12, 3, 9


def _mark(state, obs):
    for i in range(len(obs)):
        obs[i] = i == state[0] or i == MAZE + state[1]


def _maze_reset(state, obs, rng):
    _mark(state, obs)


def _maze_step(state, action, obs, rng):
    axis, lane = int(action[0]) // 2, state[1] // LANE
    before = state[axis]
    state[axis] = min(max(before + 2 * (action[0] % 2) - 1, 0), MAZE - 1)
    door = 0 if min(lane, state[1] // LANE) % 2 else MAZE - 1
    if state[1] // LANE != lane and state[0] != door:
        state[axis] = before
    _mark(state, obs)
    arrived = state[0] == 0 and state[1] == MAZE - 1
    return (1.0 if arrived else 0.0), arrived


def maze():
    """Four corridors that zigzag through a grid, seen as a one-hot column and row. Only the far end pays: 1."""
    return fastrl.CompiledEnv(
        _maze_reset,
        _maze_step,
        initial_state=[0, 0],
        observation_space=spaces.Box(0, 1, (2 * MAZE,)),
        action_space=spaces.Discrete(4),
        max_episode_steps=100,
    )


def _show(state, obs):
    if len(obs) == 2:
        obs[0], obs[1] = state[0], state[1]
    else:
        for i in range(len(obs)):
            obs[i] = 0
        obs[int(state[1]) * SIDE + int(state[0])] = 255


def _field_reset(state, obs, rng):
    state[0], state[1] = SIDE // 2 + rng.integers(-1, 2), SIDE // 2 + rng.integers(-1, 2)
    _show(state, obs)


def _field_step(state, action, obs, rng):
    axis = int(action[0]) // 2
    state[axis] = min(max(state[axis] + 2 * (action[0] % 2) - 1, 0), SIDE - 1)
    _show(state, obs)
    return (0.1 if state[0] == SIDE // 2 and state[1] == SIDE // 2 else 0.0), False


def field(image=False):
    """A walker near the middle of an open grid, seen as its coordinates or as an image. The middle pays 0.1."""
    return fastrl.CompiledEnv(
        _field_reset,
        _field_step,
        initial_state=[0, 0],
        observation_space=spaces.Box(0, 255, (SIDE, SIDE), np.uint8) if image else spaces.Box(0, SIDE - 1, (2,)),
        action_space=spaces.Discrete(4),
        max_episode_steps=20,
    )

"""A small compiled task with discrete actions and masks."""

import functools
import math

from gymnasium import spaces

import fastrl


def _deal(state, obs, rng, info):
    obs[0] = state[0] = rng.integers(0, 2)
    obs[1] = state[1] = rng.integers(0, 3)
    for door in range(3):
        info["action_mask"][door] = door != state[1]


def _open(state, action, obs, rng, info):
    door = action[0] + 1
    reward = math.nan if door == state[1] else door
    if len(action) > 1:
        reward += action[len(action) - 1] == state[0]
    _deal(state, obs, rng, info)
    return reward, rng.uniform(0.0, 1.0) < 0.1


@functools.cache
def doors(with_cue=False):
    """The doors -1, 0 and 1 pay 0, 1 and 2. One is locked, and to try it is an error. It shows a cue and the lock.

    `with_cue` adds a second entry to the action, which pays 1 for repeating the cue.
    """
    return fastrl.CompiledEnv(
        _deal,
        _open,
        initial_state=[0, 0],
        observation_space=spaces.Box(0, 2, (2,)),
        action_space=spaces.MultiDiscrete([3, 2], start=[-1, 0]) if with_cue else spaces.Discrete(3, start=-1),
        max_episode_steps=5,
        info_keys=["action_mask"],
    )

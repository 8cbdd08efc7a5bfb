"""Bits to flip, one at a time, until they match a random goal (arXiv 1707.01495). State: the bits, then the goal's."""

from collections.abc import Mapping, MutableMapping

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._ext.streams import Random
from fastrl.envs.compiled import CompiledEnv

MAX_BITS = 1024


def matches(achieved_goal: np.ndarray, desired_goal: np.ndarray) -> bool:
    differing = 0
    for bit in range(len(achieved_goal)):
        differing += achieved_goal[bit] != desired_goal[bit]
    return differing == 0


def compute_reward(achieved_goal: np.ndarray, desired_goal: np.ndarray) -> float:
    return 0.0 if matches(achieved_goal, desired_goal) else -1.0


def observe(state: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
    bits = len(state) // 2
    for bit in range(bits):
        obs["observation"][bit] = obs["achieved_goal"][bit] = state[bit]
        obs["desired_goal"][bit] = state[bits + bit]


def reset(state: np.ndarray, obs: Mapping[str, np.ndarray], rng: Random, info: MutableMapping[str, float]) -> None:
    bits = len(state) // 2
    while matches(state[:bits], state[bits:]):
        for bit in range(len(state)):
            state[bit] = rng.integers(0, 2)
    observe(state, obs)


def step(
    state: np.ndarray, action: np.ndarray, obs: Mapping[str, np.ndarray], rng: Random, info: MutableMapping[str, float]
) -> tuple[float, bool]:
    state[int(action[0])] = 1 - state[int(action[0])]
    observe(state, obs)
    has_arrived = matches(obs["achieved_goal"], obs["desired_goal"])
    info["is_success"] = has_arrived
    return compute_reward(obs["achieved_goal"], obs["desired_goal"]), has_arrived


def bit_flip(bits: int = 15) -> CompiledEnv:
    """Each step costs 1, except the one that reaches the goal and ends the episode. There are as many steps as bits."""
    bits = checks.integer("bits", bits, 1, MAX_BITS)
    return CompiledEnv(
        reset,
        step,
        initial_state=np.zeros(2 * bits),
        observation_space=spaces.Dict(
            {part: spaces.MultiBinary(bits) for part in ("observation", "achieved_goal", "desired_goal")}
        ),
        action_space=spaces.Discrete(bits),
        max_episode_steps=bits,
        info_keys=["is_success"],
        compute_reward=compute_reward,
        compute_terminated=matches,
    )

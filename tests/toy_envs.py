"""Tiny environments with known answers."""

import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl


class Counter(gymnasium.Env):
    """Counts 0, 1, ..., length in one array that it overwrites, pays `reward` a step, and then ends."""

    def __init__(self, length=2, ending="terminated", reward=1.0):
        self.observation_space = spaces.Box(0, np.inf, (1,))
        self.action_space = spaces.Discrete(2)
        self.length, self.ending, self.reward = length, ending, reward
        self.count = np.zeros(1, np.float32)
        self.steps_taken, self.closed = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        self.steps_taken += 1
        ended = bool(self.count[0] >= self.length)
        terminated, truncated = ended and self.ending != "truncated", ended and self.ending != "terminated"
        return self.count, self.reward, terminated, truncated, {"success": ended}

    def close(self):
        self.closed = True


class Faulty(Counter):
    """Goes wrong from its step number `after` on: "raise", "exit", "hang", "observation" (NaN) or "reward" (NaN)."""

    def __init__(self, fault, after=1):
        super().__init__()
        self.fault, self.after = fault, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        fault = self.fault if self.steps_taken >= self.after else None
        if fault == "raise":
            raise KeyError("the gearbox broke")
        if fault == "exit":
            os._exit(7)
        if fault == "hang":
            time.sleep(600)
        return observation * (np.nan if fault == "observation" else 1), np.nan if fault == "reward" else reward, *rest


class Sampler(gymnasium.Env):
    """Shows random observations of any space, and insists on actions that belong to its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        self.age += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.age >= 3, {}


class Match(gymnasium.Env):
    """One step, which pays 1 for repeating the observation, one of -1, 0 and 1. Chance earns 1/3."""

    observation_space = spaces.Discrete(3, start=-1)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = int(self.np_random.integers(-1, 2))
        return self.target, {}

    def step(self, action):
        return self.target, float(action == self.target), True, False, {}


def _aim_reset(state, obs, rng):
    obs[0] = state[0] = rng.uniform(-1.0, 1.0)


def _aim_step(state, action, obs, rng):
    miss = action[0] - (2.0 + 3.0 * state[0])
    _aim_reset(state, obs, rng)
    return -miss * miss, False


def aim(max_episode_steps=8):
    """Compiled. The best action is 2 + 3 * observation and earns 0 a step; the best constant one earns -3."""
    return fastrl.CompiledEnv(
        _aim_reset,
        _aim_step,
        initial_state=[0],
        observation_space=spaces.Box(-1, 1, (1,)),
        action_space=spaces.Box(-2, 6, (1,)),
        max_episode_steps=max_episode_steps,
    )


gymnasium.register("Counter-v0", entry_point=Counter)
gymnasium.register("Faulty-v0", entry_point=Faulty)
gymnasium.register("Match-v0", entry_point=Match)

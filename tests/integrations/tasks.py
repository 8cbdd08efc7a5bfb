"""Environments that workers can import without Stable-Baselines3."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Chatty(gymnasium.Env):
    """Counts to 3 and pays 1 a step. Its infos change type and shape with the action, and share one list."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)
    mark = None

    def reset(self, *, seed=None, options=None):
        self.count = (options or {}).get("start", 0)
        self.log = []
        return np.float32([self.count]), {"start": self.count}

    def add(self, amount):
        self.count += amount
        return self.count

    def step(self, action):
        self.log.append(self.add(1))
        info = {"share": 0.5 if action else 0, "log": self.log, "_own": "x", "wide": np.ones(action + 1), "empty": {}}
        return np.float32([self.count]), 1.0, self.count == 3, False, info | ({"maybe": 1} if action else {})


class LosesLives(gymnasium.Wrapper):
    """Ends at every step, like Atari's wrapper at a lost life, and resets only when the game is over."""

    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale
        self.is_over = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.is_over else (self.seen, {})

    def step(self, action):
        self.seen, reward, self.is_over, _, info = self.env.step(action)
        return self.seen, self.scale * reward, True, False, info

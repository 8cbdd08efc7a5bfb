"""A walk along a line to a goal, with Gymnasium's goal interface written in each of the usual ways."""

import gymnasium
import numpy as np
from gymnasium import spaces

PARTS = ("observation", "achieved_goal", "desired_goal")
GOAL = 9


class Line(gymnasium.Env):
    """The walker goes right or stays. Its goal is out of reach, and staying costs half as much as a miss."""

    observation_space = spaces.Dict({part: spaces.Box(0, GOAL, (1,), np.float64) for part in PARTS})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return self.observe(), {"toll": 100}

    def observe(self):
        return {part: np.array([x], float) for part, x in zip(PARTS, (self.time, self.place, GOAL), strict=True)}

    def step(self, action):
        self.place += action
        self.time += 1
        info = {"toll": 0 if action else 0.5}
        reward = self.compute_reward(np.array([[self.place]]), np.array([[GOAL]]), [info])
        return self.observe(), float(np.ravel(reward)[0]), False, self.time == 4, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal).sum(axis=1) > 0.5)  # It takes only batches.

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)  # A batch gets one wrong answer.


class TollLine(Line):
    """The toll is paid only for a miss, so it is no constant part of a step's reward."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        toll = (info if isinstance(info, dict) else info[0])["toll"]  # In a batch, this is right for the first alone.
        return (-1 - toll) * float(achieved_goal.ravel()[0] != desired_goal.ravel()[0])


class Bits(gymnasium.Env):
    """Ten bits that must all become 1 within ten flips, as in Stable-Baselines3's test of hindsight."""

    observation_space = spaces.Dict({part: spaces.MultiBinary(10) for part in PARTS})
    action_space = spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(0, 2, 10)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return dict(zip(PARTS, (self.bits, self.bits, np.ones(10)), strict=True))

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        done = self.bits.all()
        return self.observe(), done - 1.0, done, self.time == 10, {"is_success": done}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

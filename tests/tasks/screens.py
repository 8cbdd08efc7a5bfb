"""Screens of noise, in which no frame ever comes twice, and the ways in which frames get stacked."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation


class Static(gymnasium.Env):
    """Episodes have `length` steps on average, and end in either way."""

    def __init__(self, shape=(8, 8), length=10, continuous=False):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.length = length

    def observe(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.5 / self.length
        return self.observe(), self.np_random.random(), terminated, truncated, {}


def stacked(padding="reset", **arguments):
    return FrameStackObservation(Static(**arguments), 4, padding_type=padding)


def channels_last(**arguments):
    """As Stable-Baselines3 stacks frames."""
    env = stacked("zero", **arguments)
    _, height, width, *_ = env.observation_space.shape

    def moved(stack):
        return np.moveaxis(stack, 0, 2).reshape(height, width, -1)

    return TransformObservation(env, moved, spaces.Box(0, 255, moved(env.observation_space.low).shape, np.uint8))


def in_dict(env, floats=("speed",)):
    """Its image beside parts of three floats."""
    space = spaces.Dict({"image": env.observation_space} | dict.fromkeys(floats, spaces.Box(-1, 1, (3,))))

    def with_floats(image):
        return {"image": image} | {name: env.np_random.uniform(-1, 1, 3).astype(np.float32) for name in floats}

    return TransformObservation(env, with_floats, space)

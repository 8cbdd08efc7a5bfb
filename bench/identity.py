"""Tasks that pay 1 for copying the observation, in episodes of 100 steps, for the learning rows of short runs."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Identity(gymnasium.Env):
    """Each observation is drawn anew. A number counts as copied to within 0.5."""

    def __init__(self, space):
        self.observation_space = space
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action):
        is_copy = np.all(np.abs(action - self._shown) <= 0.5)
        return self._draw(), float(is_copy), False, False, {}

    def _draw(self):
        space = self.observation_space
        if isinstance(space, spaces.Discrete):
            self._shown = int(self.np_random.integers(space.n))
        else:
            self._shown = self.np_random.uniform(space.low, space.high).astype(space.dtype)
        return self._shown


gymnasium.register("IdentityBox-v0", lambda: Identity(spaces.Box(-1, 1, (1,))), max_episode_steps=100)
gymnasium.register("IdentityDiscrete-v0", lambda: Identity(spaces.Discrete(4)), max_episode_steps=100)

"""Small tasks that each call for one off-policy option. The benchmarks use them too."""

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl


def _chain_show(state, obs):
    for i in range(len(obs)):
        obs[i] = i <= state[0]


def _chain_reset(state, obs, rng):
    _chain_show(state, obs)


def _chain_step(state, action, obs, rng):
    state[0] = min(max(state[0] + 2 * action[0] - 1, 0), len(obs) - 1)
    _chain_show(state, obs)
    return 1.0 if state[0] == len(obs) - 1 else 0.1 * (state[0] == 0), False


def chain(length):
    """After Osband et al. (arXiv 1602.04621). The near end pays 0.1 a step. The far one pays 1, at best 12 times."""
    return fastrl.CompiledEnv(
        _chain_reset,
        _chain_step,
        initial_state=[1],
        observation_space=spaces.Box(0, 1, (length,)),
        action_space=spaces.Discrete(2),
        max_episode_steps=length + 9,
    )


def payoff(x, a):
    """Best at a = (x[0], -x[1]) / 2, where it is 0. The product ties each player's reward to the other's action."""
    first, second = a[..., 0] - x[..., 0] / 2, a[..., 1] + x[..., 1] / 2
    return -(first**2) - second**2 - first * second


class TwoPlayers(gymnasium.Env):
    """One step of `payoff`. Each player sees only its own x."""

    observation_space = spaces.Tuple([spaces.Box(-1, 1, (1,))] * 2)
    action_space = spaces.Box(-1, 1, (2, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return tuple(self.x), {}

    def step(self, action):
        return tuple(self.x), payoff(self.x[:, 0], action[:, 0]), True, False, {}


def payoff_errors(agent):
    """The critic's RMS error over random joint actions as a share of the payoff's deviation, and the actors' payoff."""
    x, a = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 2))
    seen, truth = (x[:, :1], x[:, 1:]), payoff(x, a)
    error = agent.q_values(seen, (a[:, :1], a[:, 1:])) - truth
    return np.sqrt(np.mean(error**2)) / truth.std(), payoff(x, agent.act(seen)[:, :, 0]).mean()


class Masked(gymnasium.Env):
    """Two steps. The first is free; the second pays the action's number, but forbids the best one, 2."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)
    masks = ([1, 1, 1], [1, 1, 0], [0, 0, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {"action_mask": np.int8(self.masks[0])}

    def step(self, action):
        assert self.masks[self.age][action], "a forbidden action was taken"
        self.age += 1
        info = {"action_mask": np.int8(self.masks[self.age])}
        return self.age, float(action) * (self.age == 2), self.age == 2, False, info


def push_along(observation, action):
    """A MountainCar teacher, who speaks on about one step in ten. Which ones depends only on the observation."""
    if int(observation[0] * 1e5) % 10:
        return None
    return 1.0 if action == (2 if observation[1] > 0 else 0) else -1.0

"""Advantages and returns for 2,048 steps of 16 environments, in float32."""

import numpy as np

TARGET, UNIT = 50, "elements"
STEPS, ENVS, CALLS = 2048, 16, 40


def _batch():
    rng = np.random.default_rng(0)
    return (
        rng.random((STEPS, ENVS), np.float32),
        rng.random((STEPS + 1, ENVS), np.float32),
        rng.random((STEPS, ENVS)) < 0.01,
    )


def _rounds(advantages):
    elements = 0
    while True:
        elements += sum(advantages().size for _ in range(CALLS))
        yield elements, 0


def ours():
    import fastrl

    (rewards, values, ended), never = _batch(), np.zeros((STEPS, ENVS), bool)
    return _rounds(lambda: fastrl.gae(rewards, values[:-1], values[1:], ended, never, gamma=0.99, gae_lambda=0.95)[0])


def theirs():
    import torch
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    rewards, values, ended = _batch()
    buffer = RolloutBuffer(STEPS, Discrete(2), Discrete(2), "cpu", gae_lambda=0.95, gamma=0.99, n_envs=ENVS)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = rewards, values[:-1], ended[:-1]

    def advantages():
        buffer.compute_returns_and_advantage(torch.from_numpy(values[-1]), ended[-1])
        return buffer.advantages

    return _rounds(advantages)


PEERS = {"stable_baselines3": theirs}

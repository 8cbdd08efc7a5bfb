"""What a Stable-Baselines3 user gains from fastrl's environments and replay. The two sides take turns.

python bench/sb3_speedup.py [WORKLOAD ...]
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import env_util

from fastrl.integrations import sb3

ROUNDS = 5


def environments(fast, task, count):
    return (sb3 if fast else env_util).make_vec_env(task, count, seed=0)


def model(fast, algorithm, task, count, **settings):
    if fast and algorithm is not PPO:
        n_step = {"n_steps": settings.pop("n_steps", 1)}
        settings |= {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": n_step}
    return algorithm("MlpPolicy", environments(fast, task, count), seed=0, device="cpu", **settings)


def training(fast, steps, *arguments, **settings):
    return partial(model(fast, *arguments, **settings).learn, steps, reset_num_timesteps=False), steps


def stepping(fast):
    envs, actions = environments(fast, "CartPole-v1", 64), np.random.default_rng(0).integers(2, size=(300, 64))
    envs.reset()
    return lambda: [envs.step(row) for row in actions], actions.size


def sampling(fast):
    """From a full buffer, in samples of 256."""
    agent = model(fast, DQN, "CartPole-v1", 250, buffer_size=100_000, learning_starts=10**9).learn(100_000)
    return lambda: [agent.replay_buffer.sample(256) for _ in range(1000)], 1000


def cartpole_dqn(fast, envs, **settings):
    schedule = {"batch_size": 64, "train_freq": 256 // envs, "gradient_steps": 128}
    return training(fast, 1024, DQN, "CartPole-v1", envs, **{**schedule, **settings})


WORKLOADS = {
    "step-64": stepping,
    "sample": sampling,
    "ppo-1": lambda fast: training(fast, 2048, PPO, "CartPole-v1", 1),
    "ppo-64": lambda fast: training(fast, 16_384, PPO, "CartPole-v1", 64, n_steps=128, batch_size=1024, n_epochs=4),
    "ppo-acrobot-16": lambda fast: training(fast, 4096, PPO, "Acrobot-v1", 16, n_steps=256, batch_size=256, n_epochs=4),
    "dqn-1": lambda fast: cartpole_dqn(fast, 1),
    "dqn-3-step-16": lambda fast: cartpole_dqn(fast, 16, n_steps=3),
    "sac-1": lambda fast: training(fast, 128, SAC, "Pendulum-v1", 1, policy_kwargs={"net_arch": [64, 64]}),
}


def rate(call, work):
    start = time.perf_counter()
    call()
    return work / (time.perf_counter() - start)


def main(names):
    torch.set_num_threads(1)
    print("| Workload | Alone, per second | With fastrl | Speed-up (range) |\n|---|---|---|---|")
    for name in names:
        sides = [WORKLOADS[name](fast) for fast in (False, True)]
        rates = np.array([[rate(*side) for side in sides] for _ in range(1 + ROUNDS)])[1:]
        (alone, fast), gains = np.median(rates, axis=0), rates[:, 1] / rates[:, 0]
        gain = f"{statistics.median(gains):.2f}x ({gains.min():.2f}-{gains.max():.2f})"
        print(f"| `{name}` | {alone:,.0f} | {fast:,.0f} | {gain} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)

"""A new process that trains PPO until it scores 475 on CartPole, with another seed in each round.

Every side looks at 10 episodes after each 4,096 steps. fastrl has its preset, and the peers the settings of the RL
Baselines3 Zoo, so the steps differ. fastrl's kernels and programs are on disk from the untimed round.
"""

import functools
import itertools
import subprocess
import sys

TARGET, UNIT, WARM_UP_ROUNDS = 3, "runs", 1

_OURS = """
import fastrl

agent = fastrl.PPO("CartPole-v1", seed={seed}, total_steps=98_304)
while fastrl.evaluate(agent.learn(4096).policy, "CartPole-v1", episodes=10).mean < 475:
    pass
"""
_THEIRS = """
import {library} as library
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
tuned = dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3)
model = library.PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), seed={seed}, **tuned)
envs = make_vec_env("CartPole-v1", 10)
while evaluate_policy(model.learn(4096, reset_num_timesteps=False), envs, 10)[0] < 475:
    pass
"""


def _runs(script, **names):
    for seed in itertools.count():
        subprocess.run([sys.executable, "-c", script.format(seed=seed, **names)], check=True, timeout=600)
        yield seed + 1, 0


ours = functools.partial(_runs, _OURS)
PEERS = {library: functools.partial(_runs, _THEIRS, library=library) for library in ("sbx", "stable_baselines3")}

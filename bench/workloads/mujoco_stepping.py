"""Stepping 32 HalfCheetah environments with random actions, beside EnvPool."""

import itertools

import numpy as np

TARGET = 1
NUM_ENVS, CALLS = 32, 500


def _rounds(envs):
    actions = np.random.default_rng(0).uniform(-1, 1, (CALLS, NUM_ENVS, 6))
    envs.reset()
    for done in itertools.count(1):
        for action in actions:
            envs.step(action)
        yield done * actions[..., 0].size, 0


def ours():
    import fastrl

    return _rounds(fastrl.make_vec("HalfCheetah-v5", NUM_ENVS, engine="compiled"))


def theirs():
    import envpool

    return _rounds(envpool.make_gymnasium("HalfCheetah-v5", num_envs=NUM_ENVS))


PEERS = {"envpool": theirs}

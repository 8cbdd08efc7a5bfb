"""TENPO's three terms beside the task's reward."""

import functools
import math
from functools import partial

import numpy as np

import fastrl
from bench.ideas.idea import Idea, task

STEPS = 20
SETTINGS = {"hidden": (32, 32), "rollout_episodes": 64, "epochs": 4, "inference_window": 3, "gamma": 0.95}


def _reset(state, obs, rng):
    pass


def _move(state, action, obs):
    for axis in range(2):
        obs[axis] = state[axis] = state[axis] + 0.2 * action[axis]


def _ring_step(state, action, obs, rng):
    _move(state, action, obs)
    return -abs(math.hypot(state[0], state[1]) - 1), False


@functools.cache
def ring():
    """A point that starts at the origin, and pays for its distance from the unit circle: any direction will do."""
    return task(_reset, _ring_step, [0, 0], 2, 2, STEPS)


def _decoy_step(state, action, obs, rng):
    _move(state, action, obs)
    return 3.0 * (state[0] > 2) + 0.3 * math.exp(-4 * ((state[0] + 0.3) ** 2 + state[1] ** 2)), False


@functools.cache
def decoy():
    """A low hill just west of the start pays up to 0.3 a step. The far east pays 3."""
    return task(_reset, _decoy_step, [0, 0], 2, 2, STEPS)


def trained(env, seed, **settings):
    return fastrl.TENPO([env], seed=seed, threads=1, total_steps=60_000, **SETTINGS | settings).learn()


def directions(seed, **settings):
    """Of 24 sectors of the ring, those in which the skills of 200 latents drawn from the encoder end."""
    agent = trained(ring(), seed, **{"inference_coef": 0.1, "encoder_entropy_coef": 0.05} | settings)
    mean, log_std = agent.encoder.distribution().mean, agent.encoder.distribution().log_std
    latents = mean + np.exp(log_std) * np.random.default_rng(seed).standard_normal((200, 2))
    envs = fastrl.make_vec(ring(), len(latents))
    places, _ = envs.reset()
    for _ in range(STEPS):
        places, *_ = envs.step(agent.policy.act((places, latents)))
    arrived = places[np.abs(np.linalg.norm(places, axis=1) - 1) < 0.25]
    return len(np.unique(np.floor(np.arctan2(*arrived.T) / math.tau * 24)))


def decoy_return(seed, **settings):
    return trained(decoy(), seed, inference_coef=0.0, **settings).evaluate_tasks(episodes=1)[0].mean


_SECTORS = "Ring: sectors of 24 that the skills reach"
IDEAS = {
    "tenpo-inference": Idea(directions, partial(directions, inference_coef=0.0), "`inference_coef=0`", _SECTORS),
    "tenpo-encoder-entropy": Idea(
        directions, partial(directions, encoder_entropy_coef=0.0), "`encoder_entropy_coef=0`", _SECTORS
    ),
    "tenpo-entropy": Idea(
        partial(decoy_return, entropy_coef="linear:0.2,0"),
        partial(decoy_return, entropy_coef=0.0),
        "`entropy_coef=0`",
        "Decoy: return",
    ),
}

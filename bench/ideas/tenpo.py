"""TENPO's three terms beside the task's reward."""

import functools
import math
from functools import partial

import numpy as np

import fastrl
from bench.ideas.idea import Idea, task
from tests.tasks.off_policy import chain

STEPS = 20
SETTINGS = {"hidden": (32, 32), "rollout_episodes": 64, "epochs": 4, "inference_window": 3, "gamma": 0.95}


def _reset(state, obs, rng):
    pass


def _ring_step(state, action, obs, rng):
    for axis in range(2):
        obs[axis] = state[axis] = state[axis] + 0.2 * action[axis]
    return -abs(math.hypot(state[0], state[1]) - 1), False


@functools.cache
def ring():
    """A point that starts at the origin, and pays for its distance from the unit circle: any direction will do."""
    return task(_reset, _ring_step, [0, 0], 2, 2, STEPS)


def trained(env, seed, **settings):
    return fastrl.TENPO([env], seed=seed, threads=1, total_steps=100_000, **SETTINGS | settings).learn()


def directions(seed, **settings):
    """Of 24 sectors of the ring, those in which the skills of 200 latents drawn from the encoder end."""
    agent = trained(ring(), seed, initial_latent_log_std=-0.5, **settings)
    encoded = agent.encoder.distribution()
    latents = encoded.mean + np.exp(encoded.log_std) * np.random.default_rng(seed).standard_normal((200, 2))
    envs = fastrl.make_vec(ring(), len(latents))
    places, _ = envs.reset()
    for _ in range(STEPS):
        places, *_ = envs.step(agent.policy.act((places, latents)))
    arrived = places[np.abs(np.linalg.norm(places, axis=1) - 1) < 0.25]
    return len(np.unique(np.floor(np.arctan2(*arrived.T) / math.tau * 24)))


def tolerance(seed, **settings):
    """The share of MultiGoal-v0's goals that are reached by latents which miss their task's by a deviation of 0.5."""
    agent = fastrl.TENPO("MultiGoal-v0", seed=seed, threads=1, **settings).learn()
    rng = np.random.default_rng(seed)
    reached = []
    for latent, kwargs in zip(agent.latents, agent.settings.tasks, strict=True):
        for miss in rng.normal(0, 0.5, (50, len(latent))):
            played = fastrl.evaluate(
                agent.policy_for(latent=latent + miss), "MultiGoal-v0", env_kwargs=kwargs, episodes=1
            )
            reached.append(played.lengths[0] < 50)
    return np.mean(reached)


def chain_return(seed, **settings):
    return trained(chain(13), seed, inference_coef=0.0, **settings).evaluate_tasks(episodes=1)[0].mean


def on_and_off(score, setting, value, about):
    return Idea(partial(score, **{setting: value}), partial(score, **{setting: 0.0}), f"`{setting}=0`", about)


IDEAS = {
    "tenpo-inference": on_and_off(directions, "inference_coef", 1.0, "Ring: sectors of 24 that the skills reach"),
    "tenpo-encoder-entropy": on_and_off(tolerance, "encoder_entropy_coef", 0.01, "Goals reached with inexact latents"),
    "tenpo-entropy": on_and_off(chain_return, "entropy_coef", 0.3, "Chain of 13: return"),
}

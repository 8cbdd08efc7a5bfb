"""HAPG's correction of an old gradient, on a point that must be steered to the origin in three steps.

The correction points the right way, and its Hessian term improves it, but it is very noisy. From 1,000 episodes its
error is still about 0.4 of the change that it estimates, and a run has only 50 episodes for each correction. That is
why fresh gradients from small batches (`inner_updates=0`) do far better. The tests check that it is unbiased.
"""

import functools
from functools import partial

import numpy as np

import fastrl
from bench.ideas.idea import Idea, task
from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl.algorithms.hapg import AddEpisodePiece, EpisodeSums, HAPGLearner, Segment
from fastrl.rollouts.populations import unperturbed

SETTINGS = {"hidden": (), "rollout_episodes": 1000, "inner_episodes": 50, "inner_updates": 20, "clip_actions": False}
SETTINGS |= {"normalize_observations": False, "normalize_rewards": False, "learning_rate": "linear:0.04,0.004"}
# Like the rate above, the best of a small grid for its arm.
FRESH = {"inner_updates": 0, "rollout_episodes": 30, "learning_rate": "linear:0.15,0.015"}
GAINS = (2.0, 0.6)


def _reset(state, obs, rng):
    for axis in range(2):
        state[axis] = rng.uniform(-1.0, 1.0)
        obs[axis] = GAINS[axis] * state[axis]


def _step(state, action, obs, rng):
    for axis in range(2):
        state[axis] += 0.5 * action[axis]
        obs[axis] = GAINS[axis] * state[axis]
    return -(state[0] ** 2) - state[1] ** 2, False


@functools.cache
def regulator():
    """Its two sensors have unequal gains, so the way to the best weights bends."""
    return task(_reset, _step, [0, 0], 2, 2, 3)


class Stale(HAPGLearner):
    def gradient_change(self, table, before, step, blends):
        return np.zeros_like(step)


class WithoutHessian(HAPGLearner):
    """Keeps the correction's first term, (grad l . step) grad F."""

    def gradient_change(self, table, before, step, blends):
        zeros = np.zeros_like(step)
        terms = []
        for episode, blend in enumerate(blends):
            start = EpisodeSums(0.0, zeros, zeros)
            segment = Segment(before, step, blend)
            sums, _ = table.scan(self.run.runner, AddEpisodePiece(self.policy), start, table.episode(episode), segment)
            terms.append(sums.score * sums.gradient)
        return np.mean(terms, axis=0)


def new_agent(learner, seed, **changes):
    settings = SETTINGS | changes
    if not settings["inner_updates"]:
        del settings["inner_episodes"]
    agent = fastrl.HAPG(regulator(), seed=seed, threads=1, **settings)
    agent.learner = learner(agent.run)
    return agent


def cost(learner, seed, **changes):
    """Of the final deterministic policy."""
    agent = new_agent(learner, seed, total_steps=30_000, **changes).learn()
    return -fastrl.evaluate(agent.policy, regulator(), episodes=1000).mean


def gradient_error(learner, seed):
    """Of the gradient after a step, as estimated from the one before and a correction, over that step's true change.

    The true gradients are means over 100,000 episodes. The correction has 1,000, so that its bias shows.
    """
    agent = new_agent(learner, seed, inner_updates=0).learn(6000)
    run = agent.run
    rng = np.random.default_rng(seed)
    before = run.actor.weights

    def played(step, blends):
        population = unperturbed(run.actor, seeds.streams(rng, len(blends), 2))
        population = population._replace(center=before, noise=frozen(step, np.float32), sigmas=np.float32(blends))
        return agent._advantages(run.envs.record(run.actor, population, agent.horizon)[0])[0]

    def true_gradient(step):
        return agent.learner.gradient(played(step, np.ones(100_000)), before + step)[0]

    old = true_gradient(0 * before)
    step = np.float32(0.1 * old / np.linalg.norm(old))
    change = true_gradient(step) - old
    blends = rng.random(1000, np.float32)
    estimate = agent.learner.gradient_change(played(step, blends), before, step, blends)
    return np.linalg.norm(estimate - change) / np.linalg.norm(change)


_COST = "Regulator: final cost"
_ERROR = "Regulator: relative error of the gradient's change"
_on = partial(cost, HAPGLearner)
_error = partial(gradient_error, HAPGLearner)
IDEAS = {
    "hapg-correction": Idea(_on, partial(cost, Stale), "Steps on the old gradient", _COST, True),
    "hapg-hessian": Idea(_on, partial(cost, WithoutHessian), "A correction without the Hessian", _COST, True),
    "hapg-inner-updates": Idea(
        _on, partial(cost, HAPGLearner, **FRESH), "Fresh gradients from small batches", _COST, True
    ),
    "hapg-correction-error": Idea(_error, partial(gradient_error, Stale), "No correction", _ERROR, True),
    "hapg-hessian-error": Idea(
        _error, partial(gradient_error, WithoutHessian), "A correction without the Hessian", _ERROR, True
    ),
}

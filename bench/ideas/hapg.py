"""HAPG's correction of an old gradient, on a point that must be steered to the origin in five steps."""

import functools
from functools import partial

import numpy as np

import fastrl
from bench.ideas.idea import Idea, task
from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl.algorithms.hapg import AddEpisodePiece, EpisodeSums, HAPGLearner, Segment
from fastrl.rollouts.populations import unperturbed

SETTINGS = {"hidden": (8,), "rollout_episodes": 200, "inner_episodes": 40, "inner_updates": 5, "learning_rate": 0.1}
SETTINGS |= {"normalize_observations": False, "normalize_rewards": False, "initial_log_std": -1.0}


def _reset(state, obs, rng):
    obs[0] = state[0] = rng.uniform(-1.0, 1.0)


def _step(state, action, obs, rng):
    obs[0] = state[0] = state[0] + action[0]
    return -(state[0] ** 2), False


@functools.cache
def regulator():
    return task(_reset, _step, [0], 1, 1, 5)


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
    agent = fastrl.HAPG(regulator(), seed=seed, threads=1, **SETTINGS | changes)
    agent.learner = learner(agent.run)
    return agent


def cost(learner, seed, **changes):
    """The mean over a run's iterations of the deterministic policy's."""
    agent = new_agent(learner, seed, total_steps=20_000, **changes)
    costs = []
    agent.learn(callback=lambda *_: costs.append(-fastrl.evaluate(agent.policy, regulator(), episodes=200).mean))
    return np.mean(costs)


def gradient_error(learner, seed):
    """Of the gradient after a step, as estimated from the one before and a correction, over that step's true change.

    The true gradients are means over 100,000 episodes. The correction has 1,000, so that its bias shows.
    """
    agent = new_agent(learner, seed, inner_updates=0).learn(2000)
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


_COST = "Regulator: mean cost over a run"
_ERROR = "Regulator: relative error of the gradient's change"
_on = partial(cost, HAPGLearner)
_error = partial(gradient_error, HAPGLearner)
IDEAS = {
    "hapg-correction": Idea(_on, partial(cost, Stale), "Steps on the old gradient", _COST, True),
    "hapg-hessian": Idea(_on, partial(cost, WithoutHessian), "A correction without the Hessian", _COST, True),
    "hapg-inner-updates": Idea(_on, partial(cost, HAPGLearner, inner_updates=0), "Only fresh gradients", _COST, True),
    "hapg-correction-error": Idea(_error, partial(gradient_error, Stale), "No correction", _ERROR, True),
    "hapg-hessian-error": Idea(
        _error, partial(gradient_error, WithoutHessian), "A correction without the Hessian", _ERROR, True
    ),
}

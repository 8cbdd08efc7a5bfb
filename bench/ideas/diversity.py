"""The rewards for novelty and for diversity."""

import functools
from functools import partial

import numpy as np
from gymnasium import spaces

import fastrl
from bench.ideas.idea import Idea, final_return, task
from tests.tasks.exploration import field, maze

QUICK = {"epochs": 4, "batch_size": 256, "learning_rate": 1e-3}
DOORS = 4


def last_cells(policy, env, seed):
    """Where each of 100 episodes of sampled actions ends."""
    envs = fastrl.make_vec(env, 100)
    rng = np.random.default_rng(seed)
    observations, _ = envs.reset(seed=seed)
    ended = np.zeros(100, bool)
    while not ended.all():
        observations, _, _, ended, _ = envs.step(policy.act(observations, rng=rng))
    return observations


def told_apart(seed, **settings):
    """The share of episodes that end nearest to their own policy's mean end, as measured on other episodes."""
    env = field()
    agent = fastrl.Diverse(env, total_steps=150_000, seed=seed, threads=1, rollout_steps=64, **QUICK, **settings)
    ends = np.array([last_cells(policy, env, seed + index) for index, policy in enumerate(agent.learn().policies)])
    nearest = np.linalg.norm(ends[:, 50:, None] - ends[:, :50].mean(axis=1), axis=3).argmin(axis=2)
    return np.mean(nearest == np.arange(len(ends))[:, None])


def _doors_reset(state, obs, rng):
    obs[DOORS] = 1


def _doors_step(state, action, obs, rng):
    is_choosing = obs[DOORS] == 1
    for i in range(len(obs)):
        obs[i] = is_choosing and i == action[0]
    return is_choosing * (1 - 0.1 * action[0]), False


@functools.cache
def doors():
    """The first step goes through one of four doors, which pay 1 to 0.7. All lead into the same dark corridor."""
    return task(_doors_reset, _doors_step, [0], DOORS + 1, spaces.Discrete(DOORS), 16)


def doors_taken(seed, **settings):
    settings |= {"total_steps": 100_000, "diversity_scale": 0.03, "rollout_steps": 64}
    agent = fastrl.Diverse(doors(), seed=seed, threads=1, **QUICK, **settings).learn()
    return len({int(policy.act(np.eye(DOORS + 1)[DOORS])) for policy in agent.policies})


_maze = partial(final_return, "PPO", maze, total_steps=200_000, **QUICK)
IDEAS = {
    "novelty-rnd": Idea(partial(_maze, reward_sources="rnd"), _maze, "Plain PPO", "Maze: return"),
    "novelty-autoencoder": Idea(partial(_maze, reward_sources="autoencoder"), _maze, "Plain PPO", "Maze: return"),
    "diversity": Idea(
        told_apart, partial(told_apart, diversity_scale=0), "`diversity_scale=0`", "Field: share of episodes told apart"
    ),
    "diversity-last-rewarded": Idea(
        partial(doors_taken, diversity_last_rewarded=True),
        doors_taken,
        "q sees only the present",
        "Doors: those of 4 that some policy takes",
    ),
}

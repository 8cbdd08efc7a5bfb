import functools

import numpy as np

import fastrl
from fastrl.rewards import Steps

# Tests share these shapes, and so their compiled updates.
SMALL = {"preset": False, "hidden": (8,), "num_envs": 16, "rollout_steps": 16, "batch_size": 64, "epochs": 2}
SMALL |= {"learner": "ppo", "critic_hidden": (8,), "critic_batch_size": 32}


@functools.cache
def recorded(env="CartPole-v1"):
    """A few short episodes at random."""
    vector = fastrl.make_vec(env, 1)
    policy = fastrl.Policy(vector.single_observation_space, vector.single_action_space, hidden=(), initial_log_std=0.0)
    return fastrl.record_demonstrations(policy, env, episodes=3, max_episode_steps=20, deterministic=False)


def small(algorithm="GAIL", env="CartPole-v1", **settings):
    coded = {} if algorithm == "GAIL" else {"recognition_hidden": (8,), "recognition_batch_size": 64}
    if "demonstrations" not in settings:
        settings["demonstrations"] = recorded(env)
    return getattr(fastrl, algorithm)(env, **SMALL | coded | settings)


def episodes(lengths, observations=None, actions=None, size=4, **extras):
    """Steps of episodes that all terminate."""
    ages = np.concatenate([np.arange(length) for length in lengths])
    rows = np.zeros((len(ages), size), np.float32) if observations is None else observations
    return Steps(
        observations=rows,
        next_observations=rows,
        actions=0 * ages if actions is None else actions,
        rewards=np.ones(len(ages)),
        terminated=np.append(ages[1:] == 0, True),
        truncated=np.zeros(len(ages), bool),
        episode_steps=ages,
        envs=0 * ages,
        extras=extras,
    )

"""What the families of ideas share."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

import fastrl


@dataclasses.dataclass(frozen=True)
class Idea:
    """Each arm is a function of `seed` that gives a score. Ideas that have the same arm share its runs."""

    on: Callable
    off: Callable
    off_means: str
    score: str
    lower_is_better: bool = False


def timed(arm, seed):
    started = time.perf_counter()
    return float(arm(seed=seed)), time.perf_counter() - started


def task(reset, step, state, observations, actions, steps):
    """A compiled one. `actions` is a space, or the number of entries from -1 to 1."""
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=state,
        observation_space=spaces.Box(-np.inf, np.inf, (observations,)),
        action_space=spaces.Box(-1, 1, (actions,)) if isinstance(actions, int) else actions,
        max_episode_steps=steps,
    )


def final_return(algorithm, make_env, seed, make_test_env=None, **settings):
    """Of the deterministic policy, over 200 episodes."""
    env = make_env()
    agent = getattr(fastrl, algorithm)(env, seed=seed, threads=1, preset="plain", **settings).learn()
    return fastrl.evaluate(agent.policy, make_test_env() if make_test_env else env, episodes=200, seed=seed).mean

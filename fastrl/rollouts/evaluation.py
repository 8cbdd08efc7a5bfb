"""Scores a policy on whole episodes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.threads import thread_count
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy, actor_of, check_fits
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.records import unperturbed

_DEFAULT_NUM_ENVS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Each episode's unscaled return and length, and the engine that ran them."""

    returns: np.ndarray
    lengths: np.ndarray
    engine: str

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Evaluation(return {self.mean:.6g} +- {self.std:.3g} over {len(self.returns)} episodes)"


def evaluate(
    policy: Policy,
    env: EnvLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    engine: str = "auto",
    workers: int = 0,
    num_envs: int | None = None,
    threads: int | None = None,
) -> Evaluation:
    """Play `episodes` episodes, on seeds that no training run uses whatever its own seed.

    `max_episode_steps` cuts episodes short. Results do not depend on `num_envs`, `workers` or `threads`.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a fastrl.Policy, such as agent.policy; got {policy!r}")
    count = checks.integer("episodes", episodes, 1)
    checks.fits_in_memory(f"episodes={count}", 64 * count)
    rng = seeds.generator(seeds.check_seed(seed), "evaluation")
    explore = not checks.boolean("deterministic", deterministic)
    limit = None if max_episode_steps is None else checks.integer("max_episode_steps", max_episode_steps, 1)
    source = EnvSource(env, env_kwargs, engine, workers)
    if num_envs is None:
        num_envs = source.fixed_num_envs or min(count, max(_DEFAULT_NUM_ENVS, workers))
    actor, num_envs = actor_of(policy), source.check_num_envs(num_envs)
    runner = open_engine(source, num_envs, seed, thread_count(threads), (), limit, stepped=actor.needs_python)
    with contextlib.closing(runner):
        check_fits(policy, *runner.spaces)
        outcomes, _ = runner.play(actor, unperturbed(actor, seeds.streams(rng, count, 2)), explore)
    return Evaluation(outcomes.returns, outcomes.lengths, source.engine)

"""Scores a policy on whole episodes."""

import contextlib
import reprlib
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.threads import thread_count
from fastrl._ext.rollout import Outcomes, Population
from fastrl.envs.results import SUCCESS_KEY
from fastrl.envs.several_agents import SeveralAgentsError
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.envs.spaces import numeric
from fastrl.policies.policy import Policy, actor_of, architecture_of, check_fits, single_policy
from fastrl.policies.team import TeamPolicy
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.functions import PolicyFunction, evaluate_function
from fastrl.rollouts.games.evaluation import Contest, evaluate_games, source_class_for
from fastrl.rollouts.games.players import Opponent
from fastrl.rollouts.populations import from_vectors, unperturbed
from fastrl.rollouts.scores import Evaluation, episode_streams, successes_of

_DEFAULT_NUM_ENVS = 10


def evaluate(
    policy: Policy | PolicyFunction,
    env: EnvLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    engine: str = "auto",
    workers: int = 0,
    num_envs: int | None = None,
    threads: int | None = None,
    opponent: Opponent | None = None,
) -> Evaluation:
    """Play `episodes` episodes, on seeds that no training run uses whatever its own seed.

    `max_episode_steps` cuts episodes short. Results do not depend on `num_envs`, `workers` or `threads`.

    `policy` may also be a function from one observation to one action, which meets the episodes that a `Policy` would.
    If it has a parameter named `mask`, that is true for each allowed action; to choose a forbidden one is an error.
    It runs in this process, on one episode after another unless `num_envs`, `workers` or a vector asks for more.

    In a game with several agents, the policy takes each seat in turn against an `opponent`, which gives a
    `MatchEvaluation`. That is "random", a policy, the path of one, or a function of (observation, mask). With "self" it
    plays all the agents, which gives a `TeamEvaluation`. The default is "random" where agents take turns, else "self".
    """
    explore = not checks.boolean("deterministic", deterministic)
    if not isinstance(policy, Policy):
        _check_function(policy, explore)
    elif not isinstance(policy, TeamPolicy):
        policy = single_policy(policy)
    source = None
    if opponent is None and not isinstance(policy, TeamPolicy):
        with contextlib.suppress(SeveralAgentsError):
            source = EnvSource(env, env_kwargs, engine, workers)
    if source is None:
        thread_count(1 if threads is None else threads)  # Games take one, but a bad count is refused all the same.
        contest = Contest(episodes, seed, deterministic, max_episode_steps, opponent)
        games = source_class_for(policy, opponent)(env, env_kwargs, engine, workers)
        return evaluate_games(policy, games, contest, num_envs)
    streams = episode_streams(seed, episodes)
    if not isinstance(policy, Policy):
        return evaluate_function(policy, source, streams[:, 0], max_episode_steps, num_envs, thread_count(threads))
    population = unperturbed(actor_of(policy), streams)
    outcomes, info = play_episodes(
        policy, source, population, explore, max_episode_steps, num_envs, threads, [SUCCESS_KEY]
    )
    return Evaluation(outcomes.returns, outcomes.lengths, source.engine, successes=successes_of(info[:, 0]))


def _check_function(function: object, explore: bool) -> None:
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            "policy must be a fastrl.Policy, such as agent.policy, or a function from an observation to an action;"
            f" got {reprlib.repr(function)}"
        )
    if explore:
        warnings.warn("deterministic=False does nothing for a function, which makes its own choices", stacklevel=3)


def score_weights(
    policy: Policy,
    env: EnvLike,
    weights: ArrayLike,
    *,
    episodes: int = 1,
    seed: int = 0,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    engine: str = "auto",
    workers: int = 0,
    num_envs: int | None = None,
    threads: int | None = None,
) -> np.ndarray:
    """For each row of `weights`, the mean return that `evaluate` gives `policy.with_weights(row)`.

    All rows meet the same episodes, so pass a new `seed` in each generation of a search.
    """
    size = len(checked_policy(policy).weights)
    matrix = numeric("weights", weights)
    if matrix.ndim != 2 or matrix.shape[1] != size or not len(matrix):
        raise ValueError(f"weights has shape {matrix.shape}, expected (rows, {size})")
    with np.errstate(over="ignore"):
        matrix = matrix.astype(np.float32, copy=False)
    if not (finite := np.isfinite(matrix).all(axis=1)).all():
        raise ValueError(f"weights must be finite in float32, but row {finite.argmin()} is not")
    population = from_vectors(matrix, episode_streams(seed, episodes, repeats=len(matrix)))
    source = EnvSource(env, env_kwargs, engine, workers)
    outcomes, _ = play_episodes(policy, source, population, False, max_episode_steps, num_envs, threads)
    return outcomes.returns.reshape(len(matrix), -1).mean(axis=1)


def checked_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a fastrl.Policy, such as agent.policy; got {policy!r}")
    return single_policy(policy)


def observe_as(policy: Policy, source: EnvSource) -> None:
    """Makes the environment give the parts of its observations that the policy has, in its order and preprocessing."""
    source.preprocess_atari(policy.observation_space)
    if keys := architecture_of(policy)["keys"]:
        source.keep_parts({"the policy's keys": keys})
    source.part_order = policy.observation_space


def play_episodes(
    policy: Policy,
    source: EnvSource,
    population: Population,
    explore: bool,
    max_episode_steps: int | None,
    num_envs: int | None,
    threads: int | None,
    info_keys: Sequence[str] = (),
) -> tuple[Outcomes, np.ndarray]:
    limit = None if max_episode_steps is None else checks.integer("max_episode_steps", max_episode_steps, 1)
    if num_envs is None:
        num_envs = source.fixed_num_envs or min(len(population.offsets), max(_DEFAULT_NUM_ENVS, source.workers))
    actor = actor_of(policy)
    num_envs = source.check_num_envs(num_envs)
    observe_as(policy, source)
    runner = open_engine(source, num_envs, 0, thread_count(threads), info_keys, limit, stepped=actor.needs_python)
    with contextlib.closing(runner):
        check_fits(policy, *runner.spaces)
        return runner.play(actor, population, explore)

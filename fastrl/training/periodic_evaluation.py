"""Scores the policy at intervals of steps, on environments that training never sees."""

import contextlib
import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence

import gymnasium
import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl.envs.several_agents import is_pettingzoo
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy, check_fits
from fastrl.policies.serialization import policy_from_tree
from fastrl.rollouts.evaluation import evaluate, observe_as
from fastrl.rollouts.scores import Evaluation, pooled
from fastrl.storage.history import Metrics
from fastrl.training.settings import RunSettings

# A policy that can be played as it is, its environment, and that one's env_kwargs.
Task = tuple[Policy, EnvLike, Tree]
_SUCCESS_RATE = "eval_success_rate"
_NOT_EVALUATED: Metrics = dict.fromkeys(("eval_return", "eval_return_std", "eval_length"), math.nan)
_OBJECTS = gymnasium.Env | gymnasium.vector.VectorEnv


def not_evaluated(own: Metrics, logged_before: Sequence[str]) -> Metrics:
    """What stands for an evaluation's metrics beside an iteration's `own`."""
    gives_success = "success_rate" in own or _SUCCESS_RATE in logged_before
    return _NOT_EVALUATED | {_SUCCESS_RATE: math.nan} if gives_success else _NOT_EVALUATED


def _simulators(env: object) -> set[int]:
    """What an environment object really steps, whatever wraps it."""
    if is_pettingzoo(env):
        return {id(getattr(env, "unwrapped", env))}
    if not isinstance(env, _OBJECTS):
        return set()
    inner = env.unwrapped
    copies = inner.envs if isinstance(inner, gymnasium.vector.SyncVectorEnv) else []
    return {id(inner), *(id(each.unwrapped) for each in copies)}


@contextlib.contextmanager
def _global_randomness_kept() -> Iterator[None]:
    """An environment that draws from the global generators would otherwise change its training copies' luck."""
    python = random.getstate()
    numpy = np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def checked_best(stored: Tree | None) -> Tree | None:
    """A copy of the best policy in a state, which is None before the first evaluation."""
    if stored is None:
        return None
    for each in (stored, *stored["tasks"]):
        policy_from_tree(each["policy"])
    checks.integer("the best policy's steps", stored["steps"])
    checks.real("the best policy's eval_return", stored["eval_return"])
    checks.boolean("the best policy's on_eval_env", stored["on_eval_env"])
    return copy.deepcopy(stored)


def episode_limit(settings: RunSettings, source: EnvSource) -> int | None:
    """Evaluations play whole episodes. Only where those may never end does training's cut hold for them too."""
    return None if source.time_limit else getattr(settings, "max_episode_steps", None)


class PeriodicEvaluation:
    def __init__(self, settings: RunSettings, source: EnvSource, eval_env: EnvLike | Sequence[EnvLike] | None) -> None:
        if eval_env is not None and settings.eval_every is None:
            raise ValueError("eval_env needs the setting eval_every, the steps between evaluations")
        self._settings = settings
        self._source = source
        self._eval_env = eval_env

    def _on_own_envs(self, tasks: Sequence[Task]) -> list[Task]:
        source = self._source
        if self._eval_env is None and source.model and source.compiled:  # Its file may have been edited by now.
            return [(task[0], source.compiled, {}) if task[2] is source.kwargs else task for task in tasks]
        if self._eval_env is None:
            return list(tasks)
        given = self._eval_env
        envs = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        if len(envs) != len(tasks) and len({id(env) for _, env, _ in tasks}) == len(envs) == 1:
            envs *= len(tasks)
        if len(envs) != len(tasks):
            raise ValueError(f"eval_env must have an environment for each of {len(tasks)} tasks, got {len(envs)}")
        # Arguments belong to the id that they came with.
        return [
            (policy, own, kwargs if isinstance(own, str) and own == env else {})
            for own, (policy, env, kwargs) in zip(envs, tasks, strict=True)
        ]

    def _placement(self) -> Tree:
        engine = "gymnasium" if self._source.engine == "gymnasium" else "auto"
        has_workers = self._eval_env is None and not self._source.compiled
        return {"engine": engine, "workers": self._source.workers if has_workers else 0}

    def check(self, tasks_now: Callable[[], Sequence[Task]], training_instance: object) -> None:
        """Refuses, before any training, an environment that is in use or does not fit."""
        tasks = tasks_now() if self._settings.eval_every else []
        in_use = _simulators(training_instance).union(*(_simulators(env) for _, env, _ in tasks))
        for policy, env, kwargs in self._on_own_envs(tasks):
            with _global_randomness_kept():
                source = type(self._source)(env, kwargs, **self._placement())
                observe_as(policy, source)
                if _simulators(source.instance) & in_use:
                    raise ValueError(
                        "eval_every needs an environment apart from the one in training: give the agent an id or a"
                        " factory that makes a new one each time, or pass learn(eval_env=...)"
                    )
                self.require_fit(policy, source)

    def require_fit(self, policy: Policy, source: EnvSource) -> None:
        if source.compiled:
            check_fits(policy, source.kept(source.compiled.observation_space), source.compiled.action_space)
        elif not source.workers:
            with contextlib.closing(source.open(1)) as stepper:
                check_fits(policy, stepper.observation_space, stepper.action_space)

    def scores(self, tasks: Sequence[Task], options: Tree) -> tuple[list[Evaluation], Metrics]:
        """What `evaluate` gives with those options, and any metrics besides those of all the episodes together."""
        return [evaluate(policy, env, env_kwargs=kwargs, **options) for policy, env, kwargs in tasks], {}

    def is_due(self, steps_before: int, steps: int) -> bool:
        every = self._settings.eval_every
        return every is not None and steps // every > steps_before // every

    def run(self, tasks: Sequence[Task]) -> Metrics:
        """Always the same episodes, so that scores differ by the policy alone. They are not `fastrl eval`'s."""
        settings = self._settings
        seed = int(seeds.generator(settings.seed, "periodic evaluation").integers(2**32, 2**63))
        options: Tree = {"episodes": settings.eval_episodes, "seed": seed, "threads": settings.threads}
        options["max_episode_steps"] = episode_limit(settings, self._source)
        with _global_randomness_kept():
            results, details = self.scores(self._on_own_envs(tasks), options | self._placement())
        whole = pooled(results)
        metrics = {"eval_return": whole.mean, "eval_return_std": whole.std, "eval_length": float(whole.lengths.mean())}
        return metrics | ({} if whole.success_rate is None else {_SUCCESS_RATE: whole.success_rate}) | details

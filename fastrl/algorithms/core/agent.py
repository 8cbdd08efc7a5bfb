"""What every algorithm is: settings, a policy, environments, and an iteration that `learn` repeats."""

import abc
import contextlib
import copy
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._base.states import checked_like
from fastrl._base.threads import thread_count
from fastrl._base.treefile import FilePath, Tree, write_tree
from fastrl.algorithms.core import warm_start
from fastrl.algorithms.core.interrupts import DeferredSignals
from fastrl.algorithms.core.periodic_evaluation import NOT_EVALUATED, PeriodicEvaluation, Task, checked_best
from fastrl.algorithms.core.recent_episodes import RecentEpisodes
from fastrl.algorithms.core.schedules import Schedule, value_at
from fastrl.algorithms.core.settings import Settings, arguments_of, as_data, check_names, holding_objects, presets_of
from fastrl.arrays import RunningStats
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy, actor_of, check_fits
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.rollouts.engines import open_engine
from fastrl.runs.folder import RunFolder
from fastrl.runs.progress import Progress
from fastrl.storage.environments import describe_env, describe_task
from fastrl.storage.history import History, Metrics

SettingsT = TypeVar("SettingsT", bound=Settings)


class Stateful(Protocol):
    def state_dict(self) -> Tree: ...
    def load_state_dict(self, state: Tree) -> Any: ...


class Agent(abc.ABC, Generic[SettingsT]):
    """Trains on `env`: an id, an Env, a VectorEnv, a CompiledEnv or a function that makes one.

    Settings come from the defaults, then the id's preset, then the keyword arguments. `cluster` is "local", "auto"
    or the address of a Ray cluster that runs the environments.
    """

    name: ClassVar[str]
    _settings_class: ClassVar[Any]
    _uses_clusters: ClassVar[bool] = True

    def __init__(
        self,
        env: EnvLike,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        workers: int = 0,
        cluster: str | None = None,
        preset: bool = True,
        **settings: Any,
    ) -> None:
        names = [field.name for field in arguments_of(self._settings_class)]
        for name in sorted(settings.keys() - set(names)):
            hint = checks.suggestion(name, [*names, "env_kwargs", "engine", "workers", "cluster", "preset"])
            raise TypeError(f"{type(self).__name__} has no setting {name!r}; {hint}")
        if cluster is not None and not self._uses_clusters:
            raise ValueError(f"{type(self).__name__} does not run on a cluster; it takes workers")
        self._cluster, self._source = cluster, EnvSource(env, env_kwargs, engine, workers)
        source = self._source
        self._env, self._training_instance = env, source._instance
        presets = presets_of(self.name) if checks.boolean("preset", preset) and not source.kwargs else {}
        self._preset = source.id if source.id in presets else None
        initial = warm_start.policy_named_by(settings.get("initial_policy"))
        values = {**presets.get(source.id or "", {}), **warm_start.settings_of(initial, names), **settings}
        if source.fixed_num_envs and "num_envs" not in settings:
            values |= self._settings_for_envs(source.fixed_num_envs, settings)
        self._settings: SettingsT = self._settings_class(**values)
        chosen = self._settings
        self._threads = thread_count(chosen.threads)
        self._engine = open_engine(
            source,
            source.check_num_envs(chosen.num_envs),
            chosen.seed,
            self._threads,
            chosen.log_info,
            getattr(chosen, "max_episode_steps", None),
            self._calls_python_each_step(),
            cluster,
        )
        self._steps = self._updates = 0
        self._horizon_is_open = "total_steps" not in settings
        self._history = History()
        self._best: Tree | None = None
        self._earlier_objects: tuple[str, ...] = ()
        self._recent = RecentEpisodes(chosen.log_info)
        try:
            self._policy = self._new_policy()
            self._observation_stats = RunningStats(actor_of(self._policy).spec.inputs)
            if initial:
                self._policy = warm_start.transfer(initial, self._policy, self._observation_stats, chosen.grow_policy)
            self._adopt_observation_stats()
            # All that an algorithm changes besides the policy: plain values, and objects with a state of their own.
            self._state: Tree = {}
            self._parts: dict[str, Stateful] = {"recent": self._recent, "observations": self._observation_stats}
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _settings_for_envs(self, num_envs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that change when an environment object fixes num_envs."""
        return {"num_envs": num_envs}

    def _calls_python_each_step(self) -> bool:
        return False

    @classmethod
    def _arguments_to_restore(cls, checkpoint: Tree, policy: Policy, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments that a file's settings cannot hold. `given` has the functions passed to `load`."""
        for name in given:
            raise ValueError(f"{name} does not apply to {cls.__name__}")
        return {"initial_policy": None}

    @abc.abstractmethod
    def _new_policy(self) -> Policy: ...

    @abc.abstractmethod
    def _set_up(self) -> None:
        """Fill `_state` and `_parts`."""

    @abc.abstractmethod
    def _iterate(self) -> Metrics:
        """Collect and update once, advancing `_steps` and `_updates`. Returns the algorithm's own metrics."""

    def _steps_per_iteration(self) -> int | None:
        """The most, where that is known beforehand."""
        return None

    def _task_policies(self) -> list[Task]:
        """What to play in place of `policy`, where that needs more than observations."""
        return []

    def _objects_given(self) -> set[str]:
        """The arguments that no file can hold, also those from before this agent was loaded."""
        return holding_objects(self._settings).union(self._earlier_objects)

    @property
    def settings(self) -> SettingsT:
        return self._settings

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Further training does not change it."""
        return self._policy

    @property
    def policies(self) -> list[Policy]:
        """One for each task of TENPO, categorical code of InfoGAIL or member of Diverse. Otherwise only `policy`."""
        return [policy for policy, _, _ in self._playable()]

    @property
    def best_policies(self) -> list[Policy]:
        """`policies` as they were at the highest `eval_return`, which is their mean. Empty before any evaluation."""
        stored = (self._best["tasks"] or [self._best]) if self._best else []
        return [policy_from_tree(each["policy"]) for each in stored]

    @property
    def best_policy(self) -> Policy | None:
        """The one with the highest `eval_return` so far. None until `eval_every` has led to an evaluation."""
        return policy_from_tree(self._best["policy"]) if self._best else None

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def updates(self) -> int:
        return self._updates

    @property
    def history(self) -> History:
        """The metrics of every iteration, as a sequence of dicts."""
        return self._history

    @property
    def engine(self) -> str:
        """Either "compiled" or "gymnasium"."""
        return self._source.engine

    @property
    def preset(self) -> str | None:
        """The id whose preset was applied."""
        return self._preset

    def __repr__(self) -> str:
        workers = f", {self._source.workers} workers" if self._source.workers and not self._source.compiled else ""
        preset = f"preset {self._preset}" if self._preset else "no preset"
        cluster = f", Ray cluster {self._cluster}" if self._cluster else ""
        return f"{type(self).__name__} on {self._source.name} ({self.engine} engine{workers}{cluster}, {preset})"

    def learn(
        self,
        steps: int | None = None,
        *,
        callback: Callable[[Self, Metrics], bool | None] | None = None,
        out: FilePath | None = None,
        progress: bool = False,
        eval_env: EnvLike | Sequence[EnvLike] | None = None,
    ) -> Self:
        """Train up to `total_steps`, or for `steps` more, rounded up to whole iterations.

        `callback(agent, metrics)` runs after each iteration and stops the run by returning False. `out` is a run
        folder, with a checkpoint at intervals, at the end, and on Ctrl-C or SIGTERM. `eval_env` is what the
        setting `eval_every` evaluates on, in place of new copies of the agent's environment.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of (agent, metrics), got {callback!r}")
        target = self._settings.total_steps if steps is None else self._steps + checks.integer("steps", steps)
        evaluation = PeriodicEvaluation(self._settings, self._source, eval_env)
        evaluation.check(self._playable, self._training_instance)
        if self._best and self._best["on_eval_env"] and eval_env is None:
            raise ValueError("the best policy so far was scored on an eval_env; pass learn(eval_env=...) again")
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(DeferredSignals())
            folder = self._begin(target, out)
            if folder:
                stack.enter_context(folder)
            display = stack.enter_context(Progress(repr(self), self._steps, target)) if progress else None
            whole = True
            try:
                while self._steps < target and signals.pending is None:
                    self._check_horizon(self._steps)
                    steps_before, whole = self._steps, False
                    metrics = self._timed_iteration()
                    try:
                        if evaluation.is_due(steps_before, self._steps):
                            metrics |= evaluation.run(self._playable())
                            self._keep_if_best(metrics["eval_return"], eval_env is not None)
                    finally:  # A failed evaluation costs no training.
                        self._history.append(metrics)
                        whole = True
                        if folder:
                            folder.record_iteration(self._best)
                    if display:
                        display.update(metrics)
                    verdict = callback(self, metrics) if callback else None
                    if verdict is False or verdict is np.False_:
                        break
            finally:
                if folder and whole:
                    folder.save()
        return self

    def _playable(self) -> list[Task]:
        return self._task_policies() or [(self.policy, self._env, self._source.kwargs)]

    def _keep_if_best(self, score: float, on_eval_env: bool) -> None:
        record = self._best["eval_return"] if self._best and self._best["on_eval_env"] == on_eval_env else -math.inf
        if math.isfinite(score) and score >= record:  # Of equals the later one, since it has had more training.
            about = {"steps": self._steps, "eval_return": score, "on_eval_env": on_eval_env}
            self._best = {**about, "policy": policy_to_tree(self.policy), "tasks": self._task_trees()}

    def _task_trees(self) -> list[Tree]:
        return [describe_task(*task, self._source) for task in self._task_policies()]

    def _begin(self, target: int, out: FilePath | None) -> RunFolder | None:
        before = self._settings, self._horizon_is_open
        try:
            if self._steps < target:
                if self._horizon_is_open:
                    self._settings = dataclasses.replace(self._settings, total_steps=target)
                    self._horizon_is_open = False
                size = self._steps_per_iteration() or target
                self._check_horizon(self._steps + (target - self._steps - 1) // size * size)
            if out is not None:
                return RunFolder(out, self._checkpoint, self._history)
            for name in ("tensorboard", "checkpoint_every", "keep_checkpoints"):
                if getattr(self._settings, name):
                    warnings.warn(f"{name} does nothing without a run folder; pass learn(out=...)", stacklevel=3)
            return None
        except BaseException:
            self._settings, self._horizon_is_open = before
            raise

    def _check_horizon(self, steps: int) -> None:
        """Whether total_steps, now that it is settled, lets an iteration begin at `steps`."""
        for name, schedule in vars(self._settings).items():
            if name.endswith("learning_rate") and schedule and self._scheduled(schedule, steps) == 0:
                raise ValueError(
                    f"{name} {schedule!r} is 0 by step {steps:,} of total_steps={self._settings.total_steps:,};"
                    " raise total_steps with fastrl.load(path, total_steps=...) or `fastrl resume --total-steps`"
                )

    def _timed_iteration(self) -> Metrics:
        steps_before, started = self._steps, time.perf_counter()
        own = self._iterate()
        seconds = time.perf_counter() - started
        return {
            "iteration": len(self._history) + 1,
            "steps": self._steps,
            "updates": self._updates,
            **self._recent.metrics(),
            **(NOT_EVALUATED if self._settings.eval_every else {}),
            **own,
            "seconds": seconds + (self._history[-1]["seconds"] if self._history else 0),
            "steps_per_second": (self._steps - steps_before) / seconds,
        }

    def _scheduled(self, schedule: Schedule, steps: int | None = None) -> float:
        return value_at(schedule, (self._steps if steps is None else steps) / self._settings.total_steps)

    def _require_finite(self, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise NonFiniteError(
                f"the update after step {self._steps:,} made the weights NaN or infinite, and was discarded;"
                " lower learning_rate, or scale the rewards and observations"
            )

    def _adopt_observation_stats(self) -> None:
        if self._settings.normalize_observations:
            stats, chosen = self._observation_stats, self._settings
            std = np.maximum(stats.std, chosen.min_observation_std)
            self._policy = self._policy.with_observation_stats(stats.mean, std, clip=chosen.observation_clip)

    def state_dict(self) -> Tree:
        """All that training changes, as a tree of arrays and plain values."""
        return {
            "policy": policy_to_tree(self._policy),
            "history": self._history.to_tree(),
            "counters": self._counters(),
            "learner": checked_like(self._state, self._state),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "envs": self._engine.state_dict(),
            **({"best": copy.deepcopy(self._best)} if self._settings.eval_every else {}),
        }

    def _counters(self) -> Tree:
        horizon = {"total_steps": self._settings.total_steps, "horizon_is_open": self._horizon_is_open}
        return {"steps": self._steps, "updates": self._updates, **horizon}

    def load_state_dict(self, state: Tree) -> None:
        """Take over the state of an agent with the same settings. On an error nothing changes."""
        before = {name: part.state_dict() for name, part in self._parts.items()}
        try:
            policy, history = policy_from_tree(state["policy"]), History.from_tree(state["history"])
            warm_start.require_same_architecture(policy, self._policy)
            check_fits(policy, *self._engine.spaces)
            counters = checked_like(self._counters(), state["counters"], "counters")
            horizon = checks.integer("total_steps", counters["total_steps"], 1)
            learner = checked_like(self._state, state["learner"])
            best = checked_best(state["best"]) if self._settings.eval_every else None
            objects = check_names("not_stored", state.get("not_stored", ()))
            for name, part in self._parts.items():
                part.load_state_dict(state["parts"][name])
            episodes_go_on = self._engine.load_state_dict(state["envs"])
        except (KeyError, TypeError, ValueError) as error:
            for name, part in self._parts.items():
                part.load_state_dict(before[name])
            if isinstance(error, KeyError):
                raise ValueError(f"state lacks the entry {error}") from None
            raise
        self._policy, self._history, self._state = policy, history, learner
        self._best, self._earlier_objects = best, objects
        self._steps, self._updates = counters["steps"], counters["updates"]
        if self._horizon_is_open:
            self._settings = dataclasses.replace(self._settings, total_steps=horizon)
        self._horizon_is_open = counters["horizon_is_open"]
        self._restored()
        if not episodes_go_on:
            self._forget_episodes()
            message = "a Gymnasium environment's state cannot be stored: training goes on with new episodes"
            warnings.warn(message, stacklevel=3)

    def _restored(self) -> None:
        """Rebuild whatever derives from the state."""

    def _forget_episodes(self) -> None:
        """Drop whatever state belongs to episodes that will not go on."""

    def save(self, path: FilePath) -> None:
        """Write a checkpoint for `fastrl.load` and `fastrl.load_policy`. A failure leaves any old file whole."""
        write_tree(path, "agent", self._checkpoint())

    def _description(self) -> Tree:
        about = {"algorithm": self.name, "preset": self._preset, "environment": describe_env(self._source)}
        return {**about, "settings": as_data(self._settings), "not_stored": sorted(self._objects_given())}

    def _checkpoint(self) -> Tree:
        return {**self._description(), "tasks": self._task_trees(), **self.state_dict()}

    def close(self) -> None:
        """Stop any workers, and close the environments that the agent made."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

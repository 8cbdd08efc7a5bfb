"""What every algorithm is: a run that `build` sets up, and an iteration that `learn` repeats."""

import abc
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.interrupts import DeferredSignals
from fastrl._base.overridable import overridable_property
from fastrl._base.paths import FilePath, full_path
from fastrl._base.schedules import Numbers
from fastrl._base.treefile import Tree, write_tree
from fastrl._base.values import is_false
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy, narrowed
from fastrl.policies.queries import Recalled
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.runs.folder import RunFolder
from fastrl.runs.progress import Progress
from fastrl.runs.tensorboard_log import require_tensorboard
from fastrl.storage.environments import describe_env, describe_task
from fastrl.storage.history import History, Metrics
from fastrl.training import arguments, fields, valuation, warm_start
from fastrl.training.defaults import SuitedDefaults, rules_for
from fastrl.training.periodic_evaluation import PeriodicEvaluation, Task, not_evaluated
from fastrl.training.run import Run
from fastrl.training.settings import RunSettings, paths_among
from fastrl.training.user_metrics import UserMetrics

SettingsT = TypeVar("SettingsT", bound=RunSettings)
# From a checkpoint, its policy, and what was passed to `load` under the argument's name, to the agent's arguments.
Restore = Callable[[Tree, Policy, Any], Tree]
# The keyword by which `load` passes the stored policy, which says how observations were read.
STORED_POLICY = "_stored_policy"


class Agent(abc.ABC, Generic[SettingsT]):
    """An agent that trains on `env`, which is an id, an Env, a VectorEnv, a CompiledEnv or a function that makes one.

    Each setting takes its value from the keyword arguments, or else from the id's preset, or else from its default.
    `preset=False` skips the preset, and `preset=NAME` uses the one of that name, such as another id's. Without a
    preset, some defaults adapt to the task and the number of steps, unless `preset="plain"`.

    `env_kwargs` are the environment's own arguments. `engine="gymnasium"` steps the original environment even where
    fastrl has a compiled one. `workers` is the number of processes that step an environment that is not compiled.
    Workers cannot start inside a `multiprocessing.Pool`, but they can inside a `ProcessPoolExecutor`.
    `cluster` is "local", "auto" or the address of a Ray cluster that runs the environments.
    """

    name: ClassVar[str]
    settings_class: ClassVar[type[RunSettings]]
    source_class: ClassVar[type[EnvSource]] = EnvSource
    uses_clusters: ClassVar[bool] = True
    # The arguments that a file's settings cannot hold, and how `load` gets each of them back.
    restored_arguments: ClassVar[Mapping[str, Restore]] = {}

    def __init__(
        self,
        env: EnvLike,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        workers: int = 0,
        cluster: str | None = None,
        preset: bool | str = True,
        **settings: Any,
    ) -> None:
        is_loading = STORED_POLICY in settings
        stored_policy = settings.pop(STORED_POLICY, None)
        arguments.require_known(type(self).__name__, self.settings_class, settings)
        if cluster is not None and not self.uses_clusters:
            raise ValueError(f"{type(self).__name__} does not run on a cluster; it takes workers")
        paths = paths_among(settings)  # First, since an environment may change the working folder.
        source = self.source_class(env, env_kwargs, engine, workers)
        self._training_instance = source.instance
        if source.fixed_num_envs and isinstance(settings.get("num_envs"), arguments.StoredCount):
            settings["num_envs"] = source.fixed_num_envs
        initial_policy = warm_start.policy_named_by((settings | paths).get("initial_policy"))
        trained = initial_policy or stored_policy
        trained_on = trained.observation_space if trained else None
        arguments.choose_observations(source, engine, trained_on, settings)
        preset_name, usual = arguments.chosen_preset(self.name, preset, source, settings)
        usual = arguments.with_suitable_network(self.settings_class, usual, settings, source)
        usual |= warm_start.settings_of(initial_policy, fields.declared(self.settings_class))
        usual |= arguments.fitted_to_envs(self.settings_class, settings, source)
        resolved: Any = self.settings_class(**usual | settings)
        self._wishes = arguments.wishes_among(resolved, settings, usual)
        self.run: Run[SettingsT] = Run(resolved, env, source, cluster, initial_policy)
        self._user_metrics = UserMetrics()
        self.run.stored_policy = stored_policy
        self.run.paths = paths
        self.run.preset = preset_name
        self.run.horizon_is_open = "total_steps" not in settings
        has_values = preset_name or arguments.is_plain(preset) or is_loading
        rules = [] if has_values else rules_for(self.name, resolved, settings.keys())
        self._defaults = self.run.add(SuitedDefaults(self.run, rules, settings.keys()), "defaults", optional=True)
        try:
            self.build(self.run)
            self.run.after_changes.append(self._defaults.leave_alone)
            if not is_loading:
                self.run.learned.begin()
        except BaseException:
            self.close()
            raise
        if is_loading:  # Whatever does nothing was reported when the run began.
            self._wishes.clear()
        arguments.warn_of_dropped_preset(self.name, preset, source)
        arguments.warn_of_idle(self.settings, self._wishes, stacklevel=2)
        if not is_loading:
            self._wishes |= arguments.delaying_updates(self.settings)
        self._own_attributes = frozenset(vars(self))

    @abc.abstractmethod
    def build(self, run: Run[SettingsT]) -> None:
        """Open the run's environments, start its policy and add its parts."""

    @abc.abstractmethod
    def iterate(self, run: Run[SettingsT]) -> Mapping[str, Numbers]:
        """Collect and update once. Returns the algorithm's own metrics.

        It may take several iterations at once, up to `run.undisturbed_until`. The metrics that differ among those,
        the run's counters included, are then arrays.
        """

    def tasks(self, run: Run[SettingsT]) -> list[Task]:
        """What evaluations play in place of `policy`, where there are several or it needs more than observations."""
        return []

    @property
    def settings(self) -> SettingsT:
        """The settings in force, as read-only attributes."""
        return self.run.settings

    def set(self, **changes: object) -> Self:
        """Change settings from the next iteration on. Checkpoints store the new values, and `changes` lists them.

        Some settings, such as `num_envs`, can be changed only by `fastrl.load`. After an error, nothing has changed.
        Assigning to an attribute, as in `agent.learning_rate = 1e-4`, also calls `set`. A new `gamma` or `n_step` also
        applies to the steps already in a replay buffer. In SAC, a new `entropy_coef` replaces the tuned one.
        """
        arguments.require_known(type(self).__name__, self.settings_class, changes)
        arguments.require_changeable(self.settings, changes, fields.ANY_TIME)
        if changes.get("tensorboard"):
            require_tensorboard()
        self.run.set(**changes)
        self.run.horizon_is_open &= "total_steps" not in changes
        arguments.warn_of_idle(self.settings, changes, stacklevel=2)
        return self

    def log(self, metrics: Mapping[str, float]) -> Self:
        """Add numbers of your own to the latest iteration's metrics, and so to `history` and a run folder's logs.

        A name is printable text that the run does not log itself and that does not begin with =, +, - or @. A value is
        one number. Anything else raises an error here, and gets a warning in a callback's dict.
        """
        self._user_metrics.add(self.run.history, metrics)
        return self

    if not TYPE_CHECKING:  # These would make every name pass a type check.

        def __getattr__(self, name: str) -> object:
            """A setting also reads as an attribute."""
            if "run" in vars(self) and name in vars(self.run.settings):
                return getattr(self.run.settings, name)
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            """Assigning to a setting is `set` where that works, and otherwise gets a warning."""
            is_built = "_own_attributes" in vars(self)
            member = getattr(type(self), name, None)
            if not is_built or name not in vars(self.settings) or getattr(member, "fset", None):
                super().__setattr__(name, value)
                return
            try:
                self.set(**{name: value})
            except (TypeError, ValueError) as error:
                warnings.warn(f"assigning agent.{name} has no effect: {error}", stacklevel=2)
                if name not in self._own_attributes and member is None:  # A subclass may want it for itself.
                    super().__setattr__(name, value)
            else:
                if name not in self._own_attributes:
                    vars(self).pop(name, None)

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Further training does not change it."""
        return narrowed(self.run.policy)

    def query(
        self,
        observation: object,
        outputs: str | Sequence[str],
        *,
        action: ArrayLike | None = None,
        state: ArrayLike | None = None,
        episode_start: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        mask: ArrayLike | None = None,
    ) -> Tree:
        """Like `Policy.query`, except that the output "value" comes from the agent's own value function.

        The value is the expected discounted return, in the units of the rewards. For a critic, it is Q of the policy's
        action without noise. The observation must have the parts that the value function sees. `state` holds the
        memories of both the policy and the value function.
        """
        if self.run.valuer is None:
            raise ValueError(
                f"this {type(self).__name__} has no value function of an observation alone; use agent.policy.query"
            )
        recalled = Recalled(state, episode_start)
        return valuation.ask(self.run.policy, self.run.valuer, observation, outputs, action, recalled, rng, mask)

    @property
    def policies(self) -> list[Policy]:
        """A policy for each task of TENPO, categorical code of InfoGAIL or member of Diverse, or else `[policy]`."""
        return [policy for policy, _, _ in self._playable()]

    @property
    def best_policies(self) -> list[Policy]:
        """The `policies` from the evaluation in which their mean return was highest. Empty before any evaluation."""
        best = self.run.best
        stored = (best["tasks"] or [best]) if best else []
        return [policy_from_tree(each["policy"]) for each in stored]

    @property
    def best_policy(self) -> Policy | None:
        """The policy with the highest `eval_return` so far, or the latest of equals. None before any evaluation."""
        return policy_from_tree(self.run.best["policy"]) if self.run.best else None

    @property
    def steps(self) -> int:
        """The number of steps trained so far, summed over all environments. In BC and offline, updates count."""
        return self.run.steps

    @property
    def updates(self) -> int:
        """The number of updates so far, which for ES is the number of generations."""
        return self.run.updates

    @property
    def history(self) -> History:
        """The metrics of every iteration, as a sequence of dicts."""
        return self.run.history

    @overridable_property
    def episodes(self) -> np.ndarray:
        """The latest 100,000 training episodes since the agent was made or loaded, as `load_episodes` gives them."""
        return self.run.episodes.latest()

    @overridable_property
    def changes(self) -> list[Tree]:
        """A dict for each change that `set` or `load` has made, with the keys "steps", "name", "old" and "new".

        It also lists another `env`, `env_kwargs`, `engine` or `workers` that was given to `load`.
        """
        return self.run.changes.entries()

    @property
    def engine(self) -> str:
        """What steps the environments: "compiled", "gymnasium" or "atari"."""
        return self.run.source.engine

    @property
    def runner(self) -> str:
        """What runs the updates: "kernel", or "tensorflow" if that runs any of them."""
        return self.run.runner.in_use

    @property
    def preset(self) -> str | None:
        """The name of the preset that was applied, or None."""
        return self.run.preset

    def __repr__(self) -> str:
        source = self.run.source
        workers = f", {source.workers} workers" if source.workers and not source.compiled else ""
        preset = f"preset {self.preset}" if self.preset else "no preset"
        cluster = f", Ray cluster {self.run.cluster}" if self.run.cluster else ""
        obstacle = self.run.runner.obstacle
        runner = f", updates in TensorFlow because of {obstacle}" if obstacle else ""
        return f"{type(self).__name__} on {source.name} ({self.engine} engine{workers}{cluster}, {preset}{runner})"

    def learn(
        self,
        steps: int | None = None,
        *,
        callback: Callable[[Self, Metrics], bool | None] | None = None,
        out: FilePath | None = None,
        progress: bool = False,
        eval_env: EnvLike | Sequence[EnvLike] | None = None,
    ) -> Self:
        """Train up to `total_steps`, or for `steps` more, rounded up to whole iterations. Returns the agent.

        `callback(agent, metrics)` runs after each iteration and stops the run by returning False. Numbers that it
        adds to `metrics` are logged. `out` names a run folder, which gets the logs and a checkpoint. The checkpoint is
        written at intervals, at the end, and on Ctrl-C or SIGTERM. `progress=True` shows the run's progress. The
        evaluations that `eval_every` asks for use `eval_env`, or else new copies of the agent's environment.

        With several tasks, `eval_env` may list an environment for each. Once a best policy was scored on an `eval_env`,
        later calls need it again. Evaluations run on this machine and start any `workers` anew. The setting
        `max_episode_steps` cuts them only if the environment has no time limit.
        """
        run = self.run
        out = None if out is None else full_path(out, "out")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of (agent, metrics), got {callback!r}")
        target = run.settings.total_steps if steps is None else run.steps + checks.integer("steps", steps)
        evaluation = self._evaluation(eval_env)
        if run.best and run.best["on_eval_env"] and eval_env is None:
            raise ValueError("the best policy so far was scored on an eval_env; pass learn(eval_env=...) again")
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(DeferredSignals())
            folder = self._begin(target, out)
            if folder:
                stack.enter_context(folder)
            display = stack.enter_context(Progress(repr(self), run.steps, target)) if progress else None
            try:
                while run.steps < target and signals.pending is None:
                    self._check_horizon(run.steps)
                    run.episodes.trim(folder.episodes_written if folder else math.inf)
                    rows_before = len(run.history)
                    steps_before = run.steps
                    run.undisturbed_until = run.steps if callback else self._last_quiet_step(target)
                    metrics = self._timed_iteration()
                    try:
                        if evaluation.is_due(steps_before, run.steps):
                            metrics |= evaluation.run(self._playable())
                            self._keep_if_best(metrics["eval_return"], eval_env is not None)
                    finally:  # A failed evaluation costs no training.
                        run.history.append(metrics)
                        self._user_metrics.own = dict(metrics)
                        if folder:
                            folder.record_iteration()
                    # A resume does not repeat the call, so the checkpoint waits for a callback that leaves its mark.
                    if folder and not (callback and (run.changes.lines or len(run.history.names) > len(metrics))):
                        folder.save_if_due()
                    if display:
                        display.target = target
                        # Of many iterations at once, the last one seldom ends an episode.
                        display.update(
                            metrics | {"latest_return": run.history.last_known("latest_return", rows_before)}
                        )
                    settings = run.settings
                    if callback and not self._goes_on_after(callback, metrics):
                        break
                    if folder and callback:
                        folder.record_callback()
                    if run.settings is not settings:
                        target = run.settings.total_steps if steps is None else target
                        evaluation = self._changed_evaluation(evaluation, settings, eval_env)
            finally:
                if folder and not signals.insisted:  # That may have struck in the middle of anything.
                    folder.save()
        run.recent.warn_of_absent_keys()
        return self

    def _goes_on_after(self, callback: Callable[[Self, Metrics], bool | None], metrics: Metrics) -> bool:
        history = self.run.history
        result: object = callback(self, metrics)
        self._user_metrics.add_from_callback(history, {**metrics, **result} if isinstance(result, Mapping) else metrics)
        return not is_false(result)

    def _evaluation(self, eval_env: EnvLike | Sequence[EnvLike] | None) -> PeriodicEvaluation:
        evaluation = self.run.evaluation(self.settings, self.run.source, eval_env)
        evaluation.check(self._playable, self._training_instance)
        return evaluation

    def _changed_evaluation(
        self, evaluation: PeriodicEvaluation, before: RunSettings, eval_env: EnvLike | Sequence[EnvLike] | None
    ) -> PeriodicEvaluation:
        now = self.settings
        if now.eval_every == before.eval_every and now.eval_episodes == before.eval_episodes:
            return evaluation
        return self._evaluation(eval_env if now.eval_every else None)

    def _last_quiet_step(self, target: int) -> int:
        """The most steps that the run can have before an evaluation or a numbered checkpoint is due."""
        intervals = filter(None, (self.settings.eval_every, self.settings.checkpoint_every))
        return min([target, *((self.steps // every + 1) * every - 1 for every in intervals)])

    def _playable(self) -> list[Task]:
        return self.tasks(self.run) or [(self.policy, self.run.env, self.run.source.kwargs)]

    def _keep_if_best(self, score: float, on_eval_env: bool) -> None:
        best = self.run.best
        record = best["eval_return"] if best and best["on_eval_env"] == on_eval_env else -math.inf
        if math.isfinite(score) and score >= record:  # Of equals the later one, since it has had more training.
            about = {"steps": self.steps, "eval_return": score, "on_eval_env": on_eval_env}
            self.run.best = {**about, "policy": policy_to_tree(self.policy), "tasks": self._task_trees()}

    def _task_trees(self) -> list[Tree]:
        return [describe_task(*task, self.run.source) for task in self.tasks(self.run)]

    def _begin(self, target: int, out: FilePath | None) -> RunFolder | None:
        """Settles total_steps and the defaults that follow it, and opens any run folder, or else changes nothing."""
        run = self.run
        before = run.settings
        recorded = len(run.changes.lines)
        was_open = run.horizon_is_open
        try:
            if run.steps < target:
                if was_open:
                    run.change_settings(total_steps=max(target, before.total_steps) if run.preset else target)
                    run.horizon_is_open = False
                self._defaults.follow_budget(target)
                size = run.steps_per_iteration or target
                self._check_horizon(run.steps + (target - run.steps - 1) // size * size)
                self._warn_of_unreached(max(target, run.settings.total_steps))
            if out is not None:
                return RunFolder(out, self._checkpoint, run)
            for name in ("tensorboard", "checkpoint_every", "keep_checkpoints"):
                if getattr(run.settings, name):
                    warnings.warn(f"{name} does nothing without a run folder; pass learn(out=...)", stacklevel=3)
            return None
        except BaseException:
            run.settle(**vars(before))
            del run.changes.lines[recorded:]
            run.horizon_is_open = was_open
            raise

    def _warn_of_unreached(self, steps: int) -> None:
        last_step = steps + (-steps % (self.run.steps_per_iteration or 1))
        for name in arguments.beyond_the_run(self.settings, self._wishes, last_step):
            self._wishes.discard(name)
            value = getattr(self.settings, name)
            warnings.warn(f"{name}={value:,} is never reached in a run of {steps:,} steps", stacklevel=4)

    def _check_horizon(self, steps: int) -> None:
        """Whether total_steps, now that it is settled, lets an iteration begin at `steps`."""
        for name, schedule in vars(self.settings).items():
            if (
                isinstance(schedule, str)
                and name.endswith("learning_rate")
                and self.run.scheduled_at(schedule, steps) == 0
            ):
                raise ValueError(
                    f"{name} {schedule!r} is 0 by step {steps:,} of total_steps={self.settings.total_steps:,};"
                    " raise total_steps with fastrl.load(path, total_steps=...) or `fastrl resume --total-steps`"
                )
        for check in self.run.horizon_checks:
            check()

    def _timed_iteration(self) -> Metrics:
        """Where `iterate` takes several at once, the others go straight into the history."""
        run = self.run
        steps_before = run.steps
        run.recent.begin_iteration()
        started = time.perf_counter()
        with run.undone_on_failure():
            own = self.iterate(run)
        seconds = time.perf_counter() - started
        seconds_before = run.history[-1]["seconds"] if run.history else 0
        recent = run.recent.metrics()
        metrics: Tree = {
            "iteration": len(run.history) + 1,
            "steps": run.steps,
            "updates": run.updates,
            **recent,
            **(not_evaluated(recent, run.history.names) if run.settings.eval_every else {}),
            **own,
            "seconds": seconds_before + seconds,
            "steps_per_second": (run.steps - steps_before) / seconds,
        }
        if run.terms:
            ends = metrics["steps"]
            starts = np.append(steps_before, ends[:-1]) if isinstance(ends, np.ndarray) else steps_before
            for term, weight in zip(run.terms.terms, run.term_weights(starts).T.tolist(), strict=True):
                metrics[f"loss_weight/{term.name}"] = weight
        if not isinstance(metrics["steps"], np.ndarray):
            return metrics
        ordinals = np.arange(1, len(metrics["steps"]) + 1)
        metrics["iteration"] = len(run.history) + ordinals
        metrics["seconds"] = seconds_before + seconds * ordinals / len(ordinals)
        columns = dict(zip(metrics, np.broadcast_arrays(*metrics.values()), strict=True))
        run.history.extend({name: column[:-1] for name, column in columns.items()})
        return {name: column[-1].item() for name, column in columns.items()}

    def state_dict(self) -> Tree:
        """Everything that training changes, as nested dicts of arrays and plain values."""
        return self.run.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        """Take over the `state_dict()` of an agent with the same settings. After an error, nothing has changed."""
        self.run.load_state_dict(state)

    def save(self, path: FilePath) -> None:
        """Write a checkpoint for `fastrl.load` and `fastrl.load_policy`. A failure leaves any old file whole."""
        write_tree(path, "agent", self._checkpoint())

    def _checkpoint(self) -> Tree:
        attachments: Tree = {name: make() for name, make in self.run.attachments.items()}
        if self.run.changes.lines:
            attachments["changes"] = self.run.changes.to_array()
        return {**description_of(self), "tasks": self._task_trees(), **self.state_dict(), **attachments}

    def close(self) -> None:
        """Stop any workers, and close the environments that the agent made."""
        self.run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


AnyAgent = Agent[Any]


def description_of(agent: AnyAgent) -> Tree:
    """What a checkpoint and a config file say about how the agent was made."""
    run = agent.run
    return {
        "algorithm": agent.name,
        "subclass": None if type(agent).__module__.startswith("fastrl.") else type(agent).__name__,
        "preset": run.preset,
        "environment": describe_env(run.source),
        "settings": fields.as_data(run.settings),
        "not_stored": sorted(fields.holding_objects(run.settings) | run.objects_given),
    }

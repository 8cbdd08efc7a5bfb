"""One run's settings, environments, policy, counters and parts: all that an algorithm works on."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from gymnasium import Space

from fastrl._base import checks, seeds
from fastrl._base.errors import NonFiniteError
from fastrl._base.schedules import Numbers, Schedule, value_at, values_at
from fastrl._base.states import checked_like
from fastrl._base.threads import thread_count
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import RunningStats
from fastrl.envs.goals import ACHIEVED, DESIRED
from fastrl.envs.results import SUCCESS_KEY
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.graphs import trees
from fastrl.graphs.reference import use_threads
from fastrl.graphs.runner import Runner
from fastrl.networks.spec import NetworkSpec
from fastrl.networks.torso import Torso
from fastrl.policies.actor import Actor
from fastrl.policies.images import Frames, Image
from fastrl.policies.policy import Policy, actor_of, check_fits
from fastrl.policies.scaling import warn_of_unsuited_scales
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.policies.value_specs import ValueShape, value_spec
from fastrl.policies.variants import widened
from fastrl.rollouts.engines import Engine, open_engine
from fastrl.storage.changes import Changes
from fastrl.storage.episodes import Ended, EpisodeLog
from fastrl.storage.history import History, shared_steps
from fastrl.training import architecture, fields, own_code, terms, warm_start
from fastrl.training.own_code import LossTermSettings, ValueNetworkSettings
from fastrl.training.parts import Checked, Group, PartT
from fastrl.training.periodic_evaluation import PeriodicEvaluation, checked_best
from fastrl.training.recent_episodes import RecentEpisodes
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    HindsightSettings,
    KeySettings,
    RunSettings,
    SamplingSettings,
)
from fastrl.training.valuation import Valuer
from fastrl.updates.loss_terms import Terms

SettingsT = TypeVar("SettingsT", bound=RunSettings, covariant=True)
GroupT = TypeVar("GroupT")
ScalarsT = TypeVar("ScalarsT", bound=tuple)


class Rollout(NamedTuple):
    batch: Batch
    info: np.ndarray  # the logged values of each episode that ended in it


class Environments(Protocol):
    """An engine, or several as one."""

    @property
    def spaces(self) -> tuple[Space, Space]: ...
    def state_dict(self) -> Tree: ...
    def load_state_dict(self, state: Tree) -> bool: ...
    def close(self) -> None: ...


class Run(Generic[SettingsT]):
    """An algorithm's `build` opens the environments, calls `start` with a new policy, and adds its parts.

    What updates change goes into `learned`. Those parts replace their arrays rather than write to them, so that
    a failed iteration is cheap to undo. All other parts are given to `add`, and check their own states.
    """

    envs: Environments
    policy: Policy
    observation_stats: RunningStats

    def __init__(
        self, settings: SettingsT, env: EnvLike, source: EnvSource, cluster: str | None, initial_policy: Policy | None
    ) -> None:
        self._settings = settings
        self.env = env
        self.source = source
        self.cluster = cluster
        self.initial_policy = initial_policy
        self.stored_policy: Policy | None = None  # that of the checkpoint which is being loaded
        # Where the settings that name a file pointed when the agent was made.
        self.paths: dict[str, Path] = {}
        self.preset: str | None = None
        self.threads = thread_count(settings.threads)
        self.steps = 0
        self.updates = 0
        self.history = History()
        self.changes = Changes()
        self.best: Tree | None = None
        # Whether total_steps was left out, so that the first call of `learn` settles it.
        self.horizon_is_open = False
        # The most, where that is known beforehand.
        self.steps_per_iteration: int | None = None
        # Up to this many steps, nothing outside the algorithm needs to see the run between its iterations.
        self.undisturbed_until = 0
        # Each raises an error if total_steps, once it is settled, does not suit an option.
        self.horizon_checks: list[Callable[[], None]] = []
        # Each is called once `open_engine` has made the spaces known, and may still change settings.
        self.after_opening: list[Callable[[], None]] = []
        # Each brings what follows from the parts up to date, once those have been loaded.
        self.after_loading: list[Callable[[], None]] = []
        # Each brings what follows from the settings up to date after a change, or raises an error if it cannot.
        # It is told the settings that were given, with the values that they had before.
        self.after_changes: list[Callable[[Tree], None]] = []
        # Further entries of a checkpoint, which are not state.
        self.attachments: dict[str, Callable[[], Tree | None]] = {}
        # Arguments that no file can hold, besides those among the settings.
        self.objects_given: set[str] = set()
        self.terms: Terms | None = None
        self.value_torso: Torso | None = None  # that of the setting value_network
        # The value function, where the algorithm has one of observations alone.
        self.valuer: Valuer | None = None
        # What `eval_every` leads to.
        self.evaluation: Callable[..., PeriodicEvaluation] = PeriodicEvaluation
        self.learned = Group()
        self._undone_together = [self.learned]
        self._parts = Group()
        self._standardize: Callable[[Policy], Policy] = self.standardized
        gives_success = source.compiled is not None and SUCCESS_KEY in source.compiled.info_keys
        self.recent = self.add(RecentEpisodes(settings.log_info, gives_success), "recent")
        self.episodes = EpisodeLog(self.recent.logged)
        self.runner = Runner(self.settings_of(GradientSettings).runner, settings.threads)
        if isinstance(settings, GradientSettings):
            self.add(self.runner, "graph")
        if own_code.places_of(settings):
            use_threads(settings.threads)  # Trying out that code starts TensorFlow, which settles its threads.
        if policy_keys := self.settings_of(KeySettings).policy_keys:
            goals = {"hindsight": (ACHIEVED, DESIRED)} if self.settings_of(HindsightSettings).hindsight else {}
            source.keep_parts({"policy_keys": policy_keys, "value_keys": self.value_keys or policy_keys, **goals})

    @property
    def settings(self) -> SettingsT:
        return self._settings

    def change_settings(self, **changes: object) -> None:
        self._settings = dataclasses.replace(self._settings, **changes)  # type: ignore[arg-type]

    def set(self, **changes: object) -> None:
        """As `change_settings`, but the parts follow and it is recorded. On an error nothing changes."""
        before = self._settings
        self.change_settings(**changes)
        try:
            with self.undone_on_failure():
                self.follow_changes({name: getattr(before, name) for name in changes})
        except BaseException:
            self.settle(**vars(before))
            raise

    def settle(self, **values: object) -> None:
        """As `set`, for values that are no change to the run: those that it begins with, or returns to."""
        self.change_settings(**values)
        for follow in self.after_changes:
            follow({})

    def keep_in_step(self, follow: Callable[[], None]) -> None:
        """Calls it now, and again whenever settings have changed."""
        follow()
        self.after_changes.append(lambda _: follow())

    def follow_changes(self, old: Tree) -> None:
        """Those settings have been given their present values in place of the `old` ones."""
        for follow in self.after_changes:
            follow(old)
        if old.keys() & {"observation_clip", "min_observation_std"}:
            self.adopt_observation_stats()
        self.changes.note(self.steps, old, {name: getattr(self._settings, name) for name in old})

    def settings_of(self, group: type[GroupT]) -> GroupT:
        """That group of the settings. An algorithm that lacks it has its defaults."""
        return fields.group_of(self._settings, group)

    @property
    def progress(self) -> float:
        """The share of total_steps that is done."""
        return self.steps / self._settings.total_steps

    def scheduled(self, schedule: Schedule) -> float:
        """Its value now."""
        return value_at(schedule, self.progress)

    def scheduled_at(self, schedule: Schedule, steps: int | np.ndarray) -> Numbers:
        """Its value after that many steps, or after each of several counts."""
        if isinstance(steps, np.ndarray):
            return values_at(schedule, steps / self._settings.total_steps)
        return value_at(schedule, steps / self._settings.total_steps)

    def scalars(self, kind: type[ScalarsT], **replaced: float) -> ScalarsT:
        """A NamedTuple of the present values of the settings that its fields name. Others keep their defaults."""
        settings = vars(self._settings) | replaced
        return kind(**{name: self.scheduled(settings[name]) for name in kind._fields if name in settings})  # type: ignore[attr-defined]

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        return seeds.generator(self._settings.seed, purpose, index)

    def derived_seed(self, purpose: str) -> int:
        return int(self.rng(purpose).integers(2**62))

    def add(self, part: PartT, name: str, *, optional: bool = False) -> PartT:
        return self._parts.add(part, name, optional=optional)

    def undo_too(self, learned: Group) -> None:
        """Makes a failed iteration undo a group that is like `learned`, but is stored elsewhere."""
        self._undone_together.append(learned)

    @property
    def info_keys(self) -> tuple[str, ...]:
        """What engines read at an episode's end."""
        return (*self._settings.log_info, SUCCESS_KEY)

    def open_engine(self, *, stepped: bool = False, max_episode_steps: int | None = None) -> Engine:
        """The run's environments. `stepped` asks for an engine that can call Python at each step."""
        settings = self._settings
        num_envs = self.source.check_num_envs(settings.num_envs)
        stepped = stepped or self.needs_frames
        self.envs = engine = open_engine(
            self.source,
            num_envs,
            settings.seed,
            self.threads,
            self.info_keys,
            max_episode_steps,
            stepped,
            self.cluster,
        )
        for follow in self.after_opening:
            follow()
        return engine

    @property
    def needs_frames(self) -> bool:
        """Whether a compiled environment's images must be prepared between its steps."""
        env = self.source.compiled
        return env is not None and Frames.if_needed(self.source.kept(env.observation_space), self.images) is not None

    @functools.cached_property
    def images(self) -> tuple[Image, ...]:
        """Those in the observations. A compiled environment's are known before it is opened."""
        env = self.source.compiled
        space = self.source.kept(env.observation_space) if env else self.observation_space
        return architecture.images_in(self._settings, space, self.stored_policy, self.initial_policy)

    @functools.cached_property
    def observation_space(self) -> Space:
        """That of the environments. An algorithm whose `envs` add a latent to it assigns this."""
        return self.envs.spaces[0]

    @property
    def value_keys(self) -> tuple[str, ...] | None:
        return architecture.value_keys(self._settings)

    @functools.cached_property
    def architecture(self) -> Tree:
        """The settings of the network's shape, as arguments of a Policy. All of a run's policies share one trace."""
        return architecture.policy_arguments(self._settings, self.observation_space, self.images)

    def value_spec(
        self,
        policy: NetworkSpec,
        hidden: tuple[int, ...] | None,
        summary: int = 0,
        actions: int = 0,
        space: Space | None = None,
        images: Sequence[Image] = (),
    ) -> NetworkSpec:
        """As the function of that name, for the run's settings. `hidden` is the algorithm's value_hidden.

        It sees the run's observations, or else the whole of another `space` with those `images`.
        """
        network = self.settings_of(ValueNetworkSettings).value_network
        shape = ValueShape(hidden, network, self.value_keys if space is None else None)
        if space is None:
            space = self.observation_space
            images = self.actor.images
        spec = value_spec(policy, space, images, shape, summary, actions)
        if network and spec.torso:
            self.value_torso = spec.torso
            self.attachments["value_network"] = spec.torso.to_tree
        if spec.convolutional:
            self.runner.expect("Conv2D")
        return spec

    def start(self, policy: Policy, standardize: Callable[[Policy], Policy] | None = None) -> None:
        """With a new policy, which takes the weights of any initial one. `standardize` replaces `standardized`."""
        if self.initial_policy:
            policy = warm_start.transfer(self.initial_policy, policy, self.settings_of(GrowthSettings).grow_policy)
        policy = widened(policy, self.observation_space, self.images)
        self.observation_stats = self.add(RunningStats(actor_of(policy).spec.inputs), "observations")
        if self.initial_policy:
            warm_start.inherit_statistics(policy, self.observation_stats)
        self.adopt(policy, standardize or self.standardized)

    def adopt(self, policy: Policy, standardize: Callable[[Policy], Policy]) -> None:
        """In place of `start`, for an algorithm that sees to any initial policy and to the statistics itself."""
        if actor_of(policy).spec.convolutional:
            self.runner.expect("Conv2D")
        self.policy = policy
        self._standardize = standardize
        self.adopt_observation_stats()
        self._start_terms()

    def _start_terms(self) -> None:
        if given := self.settings_of(LossTermSettings).loss_terms:
            own_code.require_functions(given)
            is_sampling = isinstance(self._settings, SamplingSettings)
            further = ["advantages"] if hasattr(self._settings, "gae_lambda") else []
            self.terms = terms.terms_for(self.policy, given, is_sampling, further)
        self.keep_in_step(lambda: terms.require_same_terms(self.terms, self.settings_of(LossTermSettings).loss_terms))

    def term_weights(self, steps: int | np.ndarray) -> np.ndarray:
        """Those of the loss terms after that many steps, along a last axis."""
        given = self.settings_of(LossTermSettings).loss_terms
        return np.stack([self.scheduled_at(term.weight, steps) for term in given], axis=-1)

    def standardized(self, policy: Policy, stats: RunningStats | None = None) -> Policy:
        """A policy that scales its inputs by those statistics, or else by the run's."""
        stats = self.observation_stats if stats is None else stats
        std = np.maximum(stats.std, self._settings.min_observation_std)
        return policy.with_observation_stats(stats.mean, std, clip=self._settings.observation_clip)

    def adopt_observation_stats(self) -> None:
        if self._settings.normalize_observations:
            self.policy = self._standardize(self.policy)

    @property
    def actor(self) -> Actor:
        return actor_of(self.policy)

    @property
    def weights(self) -> np.ndarray:
        """The policy's."""
        return self.policy.weights

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        self.policy = self.policy.with_weights(weights)

    def require_finite(self, *results: object) -> None:
        """Each is an array or a number, or a tuple or dict of them."""
        if not all(np.isfinite(leaf).all() for leaf in trees.leaves_of(results)):
            places = " or ".join(own_code.places_of(self._settings))
            own = f", or look for a value or a slope that is not finite, such as sqrt's at 0, in {places}"
            raise NonFiniteError(
                f"the update after step {self.steps:,} made the weights NaN or infinite, and was discarded;"
                f" lower learning_rate, or scale the rewards and observations{own if places else ''}"
            )

    def count(self, *rollouts: Rollout) -> None:
        """Counts their steps and episodes, and lets the policy's scaling follow their observations.

        On-policy algorithms call this last, so that the update sees the observations scaled as the rollout did.
        """
        first_env = 0
        for batch, info in rollouts:
            if not self.steps:
                warn_of_unsuited_scales(self.actor, batch)
            if self._settings.normalize_observations:
                self.observation_stats.update(batch.observations, valid=None if batch.valid.all() else batch.valid)
            self.count_episodes(Ended.in_batch(batch, info, first_env))
            self.steps += int(np.count_nonzero(batch.valid))
            first_env += batch.valid.shape[1]
        self.adopt_observation_stats()

    def count_episodes(self, ended: Ended) -> None:
        """Call it before their batch's steps are added to `steps`."""
        self.episodes.add(ended, self.recent.count, self.steps)
        self.recent.add(ended.returns, ended.lengths, ended.info)

    def end_episodes(self) -> None:
        """Drops whatever belongs to episodes that will not go on."""
        self.learned.end_episodes()
        self._parts.end_episodes()

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """An error in the block leaves the policy and all that was learned as they were."""
        states = [group.state_dict() for group in self._undone_together]
        policy = self.policy
        updates = self.updates
        try:
            yield
        except BaseException:
            for group, state in zip(self._undone_together, states, strict=True):
                group.load_state_dict(state)
            self.policy = policy
            self.updates = updates
            raise

    def _counters(self) -> Tree:
        horizon = {"total_steps": self._settings.total_steps, "horizon_is_open": self.horizon_is_open}
        return {"steps": self.steps, "updates": self.updates, **horizon}

    def state_dict(self) -> Tree:
        return {
            "policy": policy_to_tree(self.policy),
            "history": self.history.to_tree(),
            "counters": self._counters(),
            "learner": Checked(self.learned, "state").state_dict(),
            "parts": self._parts.state_dict(),
            "envs": self.envs.state_dict(),
            **({"best": copy.deepcopy(self.best)} if self._settings.eval_every or self.best else {}),
        }

    def load_state_dict(self, state: Tree) -> None:
        """On an error nothing changes."""
        parts_before = self._parts.state_dict()
        try:
            with self.undone_on_failure():
                policy = warm_start.in_place_of(self.policy, policy_from_tree(state["policy"]))
                check_fits(policy, *self.envs.spaces)
                history = History.from_tree(state["history"])
                counters = checked_like(self._counters(), state["counters"], "counters")
                total_steps = checks.integer("total_steps", counters["total_steps"], 1)
                best = checked_best(state.get("best"))
                objects = fields.names("not_stored", state.get("not_stored", ()))
                Checked(self.learned, "state").load_state_dict(state["learner"])
                self.policy = policy
                self._parts.load_state_dict(state["parts"])
                if self.actor.spec.spans:  # A stored policy has no scaling for the parts that it does not see.
                    self.adopt_observation_stats()
                episodes_go_on = self.envs.load_state_dict(state["envs"])
        except (KeyError, TypeError, ValueError) as error:
            self._parts.load_state_dict(parts_before)
            if isinstance(error, KeyError):
                raise ValueError(f"state lacks the entry {error}") from None
            raise
        self.episodes.forget_after(shared_steps(self.history, self.steps, history, counters["steps"]))
        self.history = history
        self.best = best
        self.objects_given.update(objects)
        self.steps = counters["steps"]
        self.updates = counters["updates"]
        if self.horizon_is_open:
            self.change_settings(total_steps=total_steps)
        self.horizon_is_open = counters["horizon_is_open"]
        for update in self.after_loading:
            update()
        if not episodes_go_on:
            self.end_episodes()
            message = "a Gymnasium environment's state cannot be stored: training goes on with new episodes"
            warnings.warn(message, stacklevel=4)

    def close(self) -> None:
        if hasattr(self, "envs"):
            self.envs.close()

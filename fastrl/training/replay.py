"""The replay buffer of the off-policy algorithms: filling it, and drawing each iteration's minibatches."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.schedules import Numbers, Schedule
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import TransitionBuffer
from fastrl.arrays.replay.hindsight import Goals, HindsightBuffer
from fastrl.arrays.replay.ring import refresh_largest_priority
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ObservationCodec
from fastrl.graphs.seam import Outputs
from fastrl.policies.actor import Actor
from fastrl.rollouts.engines import Engine
from fastrl.training import fields as f
from fastrl.training.baselines import FittingSettings
from fastrl.training.demonstrations import DemonstrationSettings
from fastrl.training.exploration import Explorer
from fastrl.training.fields import same_as, setting
from fastrl.training.hindsight import count_reached_goals, goals_of, kept_info
from fastrl.training.own_code import LossTermSettings, NetworkSettings
from fastrl.training.run import Rollout, Run
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    HindsightSettings,
    ImageSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    SamplingSettings,
)
from fastrl.training.windows import Remembering, WindowBuffer, WindowShape
from fastrl.updates.loss_terms import Terms
from fastrl.updates.transitions import Minibatches

PRIORITY_FLOOR = 1e-6
BYTES_PER_SAMPLE = 2**26
MAX_UNROLLED = 1000
# Of a batch, in the order of a burst's Window.
_WINDOW_FIELDS = (
    *("observations", "samples", "rewards", "next_observations"),
    *("terminated", "truncated", "next_masks", "masks"),
)
# From a buffer's fields to a step's columns.
COLUMNS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "discount": "discounts",
    "weights": "weights",
    "next_mask": "next_masks",
    "mask": "masks",
    **{name: name for name in ("starts", "memories", "shares", "return_lengths")},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(
    HindsightSettings,
    DemonstrationSettings,
    LossTermSettings,
    KeySettings,
    NetworkSettings,
    GrowthSettings,
    ImageSettings,
    GradientSettings,
    RunSettings,
):
    """What every algorithm with a replay buffer has."""

    total_steps: int = same_as(RunSettings, "total_steps", 100_000)
    num_envs: int = same_as(RunSettings, "num_envs", 1)
    activation: str = same_as(RunSettings, "activation", "relu")
    observation_clip: float = same_as(RunSettings, "observation_clip", 5.0)
    min_observation_std: float = same_as(RunSettings, "min_observation_std", 0.01)
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 1e-3)
    layer_norm: bool = same_as(SamplingSettings, "layer_norm")
    buffer_size: int | None = setting(
        1_000_000, f.optional(f.count), "Steps that the replay buffer keeps; none means all."
    )
    learning_starts: int = setting(
        1000, checks.integer, "Steps of random actions before the first update.", change=f.ANY_TIME, is_step=True
    )
    train_every: int = setting(
        64, f.count, "Steps, summed over environments, between runs of updates.", change=f.ANY_TIME
    )
    gradient_steps: int = setting(64, f.repeats, "Updates in each run.", change=f.ANY_TIME)
    batch_size: int = setting(128, f.count, "Transitions in each update.", change=f.ANY_TIME)
    gamma: float = setting(0.99, f.fraction, "Discount.", change=f.ANY_TIME)
    n_step: int = setting(1, f.repeats, "Rewards summed before the target network takes over.", change=f.ANY_TIME)
    tau: float = setting(
        0.01, functools.partial(f.positive, maximum=1), "How far a target network moves at a time.", change=f.ANY_TIME
    )
    max_grad_norm: float | None = setting(
        None, f.optional(f.positive), "Limit on each network's gradient norm.", change=f.ANY_TIME
    )
    prioritized_replay: bool = setting(False, f.flag, "Replay transitions with large errors more often.")
    priority_alpha: float = setting(
        0.6, f.fraction, "Exponent of the errors in the replay probabilities.", needs=f.when("prioritized_replay")
    )
    priority_beta: Schedule = setting(
        "linear:0.4,1",
        f.share_schedule,
        "How fully weights undo the replay's bias.",
        needs=f.when("prioritized_replay"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings(MemorySettings):
    """For recurrent networks that learn from a replay buffer."""

    burn_in: int | None = setting(
        None,
        f.optional(functools.partial(checks.integer, maximum=MAX_UNROLLED)),
        "Steps that refresh a stored memory before each sequence; none means half of sequence_length.",
        needs=f.when("recurrent"),
        change=f.ON_LOAD,
    )

    def check_together(self) -> None:
        if self.recurrent and isinstance(self, OffPolicySettings):
            checks.integer("n_step, with recurrent,", self.n_step, 1, MAX_UNROLLED)

    def check_change(self, changes: Mapping[str, object]) -> None:
        if self.recurrent and isinstance(self, OffPolicySettings) and changes.get("n_step", self.n_step) != self.n_step:
            raise ValueError("with recurrent, n_step is fixed once a run has begun, since it shapes the replay")


class Cycle:
    """One iteration's steps, and the metrics of the updates that follow them. In a burst, each number is an array."""

    def __init__(self, run: Run[OffPolicySettings], start: int | np.ndarray) -> None:
        self.start = start
        self.end = start
        self.learning_rate = run.scheduled_at(run.settings.learning_rate, start)
        # The run's own metrics, where they change within the cycle.
        self.counters: Mapping[str, Numbers] = {}
        self._term_names = run.terms.metric_names if run.terms else []
        self._recorded: dict[str, list[Numbers]] = {}

    def record(self, outputs: Mapping[str, Numbers]) -> None:
        """Each has a value for every update, or one for all."""
        for name, values in outputs.items():
            if isinstance(self.start, np.ndarray):
                mean = np.ascontiguousarray(values).reshape(len(self.start), -1).mean(axis=1).astype(float)
            else:
                mean = float(np.mean(values))
            self._recorded.setdefault(name, []).append(mean)

    def means(self, *names: str) -> dict[str, Numbers]:
        """Those of any loss terms follow. NaN for those that nothing has recorded."""
        recorded = {name: self._recorded.get(name, [math.nan]) for name in (*names, *self._term_names)}
        return {**self.counters, **{name: sum(values) / len(values) for name, values in recorded.items()}}


def _by_window(starts: np.ndarray) -> np.ndarray:
    """The order that puts interleaved windows one after another."""
    return np.arange(starts.size).reshape(starts.shape).T.ravel()


@dataclasses.dataclass(eq=False)
class Sample:
    """What a run of updates needs, or in a burst several runs."""

    run: Run
    minibatches: Minibatches
    positions: np.ndarray  # update i stands for the environment steps from positions[i] to positions[i + 1]
    cycle: Cycle
    updates_before: list[int]  # each run of updates
    indices: np.ndarray | None = None  # where priorities are kept
    masks: np.ndarray | None = None  # the actions that each observation allowed

    @property
    def learning_rate(self) -> Numbers:
        return self.cycle.learning_rate

    def scheduled(self, schedule: Schedule) -> Numbers:
        is_burst = isinstance(self.cycle.start, np.ndarray)
        return self.run.scheduled_at(schedule, self.cycle.start if is_burst else self.positions[0])

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """Of the first run of updates."""
        return self.run.rng("updates", self.updates_before[0])

    def outputs(self, index: int, actor: Actor, weights: np.ndarray) -> np.ndarray:
        """Of the actor with those weights, for the observations of that minibatch."""
        columns = self.minibatches.columns
        rows = columns["observations"][index]
        if not actor.spec.recurrent:
            return actor.spec.predict(weights, actor.scaling, rows, 1)
        starts = columns["starts"][index]
        by_window = _by_window(starts)
        memories = columns["memories"][index, by_window, 0]
        return actor.spec.trace(weights, actor.scaling, rows[by_window], 1, memories, ~starts.T.ravel()).outputs

    def allowed(self, index: int) -> np.ndarray | None:
        """Any masks of that minibatch, in the order of its `outputs`."""
        if self.masks is None:
            return None
        starts = self.minibatches.columns.get("starts")
        return self.masks[index] if starts is None else self.masks[index, _by_window(starts[index])]

    def with_terms(self, terms: Terms) -> "Sample":
        """With the user's loss terms, and the columns that they need, in its minibatches."""
        minibatches = self.minibatches
        runs = len(self.updates_before)
        each = minibatches.length // runs
        weights = self.run.term_weights(np.atleast_1d(self.cycle.start))
        columns = {"term_weights": weights.repeat(each, axis=0)}
        if "term_noise" in terms.columns:
            shape = each, *minibatches.columns["observations"].shape[1:]
            rngs = (self.run.rng("term noise", before) for before in self.updates_before)
            columns["term_noise"] = np.concatenate([rng.standard_normal(shape, np.float32) for rng in rngs])
        return dataclasses.replace(
            self, minibatches=dataclasses.replace(minibatches.with_columns(**columns), terms=terms)
        )

    def action_noise(self, count: int) -> np.ndarray:
        """That many standard normal arrays, each shaped like the minibatches' actions."""
        rngs = [self.rng, *(self.run.rng("updates", before) for before in self.updates_before[1:])]
        length, *shape = self.minibatches.columns["actions"].shape
        draws = [rng.standard_normal((count, length // len(rngs), *shape), np.float32) for rng in rngs]
        return np.concatenate(draws, axis=1)


class Unfinished:
    """The latest steps, whose n-step returns still depend on those to come. Being only a copy, it stores nothing."""

    def __init__(self, run: Run[OffPolicySettings]) -> None:
        self._run = run
        self._batches: collections.deque[Batch] = collections.deque()
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        settings = self._run.settings
        self._size = (settings.n_step - 1) * settings.num_envs
        self._batches = collections.deque(self._batches, maxlen=max(settings.n_step - 1, 1))

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)

    def rows(self) -> list[np.ndarray] | None:
        """As the first arrays of a burst's Window, or None if too few are known."""
        known = sum(batch.rewards.size for batch in self._batches)
        if not known or known < self._size:
            return None
        arrays = []
        for name in _WINDOW_FIELDS:
            steps = np.concatenate([getattr(batch, name) for batch in self._batches])
            rows = steps.reshape(known, *steps.shape[2:])[known - self._size :]
            arrays.append(rows.astype(np.float32) if name == "rewards" else rows)
        return arrays

    def end_episodes(self) -> None:
        self._batches.clear()

    def state_dict(self) -> Tree:
        return {}

    def load_state_dict(self, state: Tree) -> None:
        self._batches.clear()


class WarmUp:
    """Random actions until learning_starts, unless the policy was `pretrained`."""

    def __init__(self, run: Run[OffPolicySettings]) -> None:
        self._run = run
        self.pretrained = run.initial_policy is not None

    @property
    def goes_on(self) -> bool:
        return self._run.steps < self._run.settings.learning_starts and not self.pretrained

    def state_dict(self) -> Tree:
        return {"pretrained": self.pretrained}

    def load_state_dict(self, state: Tree) -> None:
        self.pretrained = state["pretrained"]


def observation_field(run: Run) -> tuple[tuple[int], DTypeLike]:
    """The shape and type of a stored observation. They do not depend on the engine, so a run can resume on either."""
    dtype = np.float32 if run.actor.extend else ObservationCodec(run.policy.observation_space).dtype
    return (run.actor.spec.inputs,), dtype


def _new_buffer(
    run: Run[OffPolicySettings], choices: int, remembering: Callable[[], Remembering] | None, goals: Goals | None
) -> TransitionBuffer | WindowBuffer:
    settings = run.settings
    actor = run.actor
    observation = observation_field(run)
    action = (actor.action_size,), np.float32
    if settings.buffer_size:
        row_bytes = actor.spec.inputs * np.dtype(observation[1]).itemsize + 4 * actor.action_size + 8
        checks.fits_in_memory(f"buffer_size={settings.buffer_size:,}", row_bytes * settings.buffer_size)
    shared: Tree = {
        "num_envs": settings.num_envs,
        "gamma": settings.gamma,
        "alpha": settings.priority_alpha if settings.prioritized_replay else None,
        "seed": run.derived_seed("replay"),
    }
    states: Tree = {"obs": observation, **({"mask": ((choices,), bool)} if choices else {})}
    fields = {**states, "action": action}
    if remembering:
        windows = run.settings_of(WindowSettings)
        length = windows.sequence_length
        shape = WindowShape(length // 2 if windows.burn_in is None else windows.burn_in, length, settings.n_step)
        checks.fits_in_memory(f"sequence_length={length:,}", 64 * (actor.spec.inputs + actor.state_size) * length)
        return WindowBuffer(settings.buffer_size, fields, shape, remembering, **shared)
    shared |= {"with_next": list(states), "n_step": settings.n_step}
    if goals and settings.hindsight:
        share = settings.hindsight_goals / (settings.hindsight_goals + 1)
        return HindsightBuffer(settings.buffer_size, fields, goals, strategy=settings.hindsight, share=share, **shared)
    return TransitionBuffer(settings.buffer_size, fields, **shared)


class Replay:
    """With recurrent networks, `remembering` gives them."""

    def __init__(
        self,
        run: Run[OffPolicySettings],
        engine: Engine,
        explorer: Explorer,
        remembering: Callable[[], Remembering] | None = None,
    ) -> None:
        self._run = run
        self._engine = engine
        self._holds_unmasked_steps = False
        self.explorer = explorer
        self._choices = MaskCodec(run.policy.action_space).size
        self._goals = goals_of(run, engine) if run.settings.hindsight else None
        self.buffer = _new_buffer(run, self._choices, remembering, self._goals)
        run.add(self, "replay")
        self.warm_up = run.learned.add(WarmUp(run))
        self.unfinished = run.learned.add(Unfinished(run))
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        """The buffer holds single rewards, so another gamma or n_step holds for its old steps too."""
        run = self._run
        settings = run.settings
        checks.fits_in_memory(f"batch_size={settings.batch_size:,}", 64 * run.actor.spec.inputs * settings.batch_size)
        run.steps_per_iteration = None if settings.train_every % settings.num_envs else settings.train_every
        self.buffer.gamma = settings.gamma
        if isinstance(self.buffer, TransitionBuffer):
            self.buffer.n_step = settings.n_step

    def state_dict(self) -> Tree:
        return self.buffer.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        if isinstance(self.buffer, TransitionBuffer):
            state = state | {"settings": state["settings"] | {"gamma": self.buffer.gamma, "n_step": self.buffer.n_step}}
        self.buffer.load_state_dict(state)

    def end_episodes(self) -> None:
        self.buffer.end_episodes()

    def fill(self, watch: Callable[..., None] | None = None, stops: Callable[[Batch], bool] | None = None) -> Cycle:
        """Explores up to the next multiple of train_every steps. `watch` is as in a Behaviour.

        `stops` gets each step of the environments as a batch of its own, and says whether to end there.
        """
        run = self._run
        cycle = Cycle(run, run.steps)
        end = (run.steps // run.settings.train_every + 1) * run.settings.train_every
        while run.steps < end:
            behaviour = self.explorer.behaviour(self.warm_up.goes_on)._replace(watch=watch)
            steps = 1 if stops else math.ceil((end - run.steps) / run.settings.num_envs)
            try:
                rollout = Rollout(*self._engine.collect(run.actor, steps, behaviour))
                self.store(rollout.batch)
            except BaseException:
                self.buffer.end_episodes()  # Whatever comes next does not follow from the stored steps.
                raise
            run.count(rollout)
            if stops and stops(rollout.batch):
                break
        cycle.end = run.steps
        return cycle

    def store_demonstrations(self, batches: Iterable[Batch], has_masks: bool) -> None:
        """The run's own steps do not go on from them."""
        for batch in batches:
            self.store(batch)
        self.end_episodes()
        self.unfinished.end_episodes()
        self._run.adopt_observation_stats()
        self._holds_unmasked_steps = not has_masks

    def store(self, batch: Batch) -> None:
        if self._holds_unmasked_steps and not batch.masks[batch.valid].all():
            self._holds_unmasked_steps = False
            warnings.warn(
                "the environment forbids some actions, but the demonstrations have no extra 'action_masks',"
                " so every action counts as allowed in their steps",
                stacklevel=2,
            )
        if isinstance(self.buffer, WindowBuffer):
            self.buffer.add(batch)
            return
        masks = {"mask": batch.masks, "next_mask": batch.next_masks} if self._choices else {}
        if not batch.masks.size:
            masks = dict.fromkeys(masks, np.ones((*batch.valid.shape, self._choices), bool))
        self.buffer.add(
            obs=batch.observations,
            next_obs=batch.next_observations,
            action=batch.samples,
            reward=batch.rewards,
            terminated=batch.terminated,
            truncated=batch.truncated,
            valid=None if batch.valid.all() else batch.valid,
            **masks,
            **kept_info(self._engine),
        )
        if self._goals:
            count_reached_goals(self._run, self._goals, batch)
        if self._run.source.compiled:
            self.unfinished.add(batch)

    def updates_earned(self, cycle: Cycle) -> int:
        """Counting the thresholds crossed keeps the ratio of updates to steps, however many environments there are."""
        settings = self._run.settings
        every = settings.train_every
        crossed = self._run.steps // every - max(int(cycle.start), settings.learning_starts - 1) // every
        return max(crossed, 0) * settings.gradient_steps

    def samples(self, cycle: Cycle, updates: int) -> Iterator[Sample]:
        """For that many updates after the cycle's steps. Usually one sample holds them all."""
        run = self._run
        settings = run.settings
        start = int(cycle.start)
        if not updates:
            return
        # The length is fixed, so that a step compiles once, and bounded, for large observations.
        longest = math.ceil(settings.num_envs / settings.train_every) * settings.gradient_steps
        length = min(longest, max(1, BYTES_PER_SAMPLE // (8 * settings.batch_size * run.actor.spec.inputs)))
        positions = start + np.arange(updates + 1) * (run.steps - start) // updates
        for first in range(0, updates, length):
            yield self._sample(positions[first : first + length + 1], length, cycle)

    def _sample(self, positions: np.ndarray, length: int, cycle: Cycle) -> Sample:
        run = self._run
        drawn = self.buffer.sample(
            run.settings.batch_size, beta=run.scheduled(run.settings.priority_beta), batches=length
        )
        if not run.source.may_give_masks:
            drawn = {name: column for name, column in drawn.items() if not name.endswith("mask")}
        columns = {column: drawn[field] for field, column in COLUMNS.items() if field in drawn}
        minibatches = Minibatches(columns, len(positions) - 1, run.updates)
        positions = positions[np.minimum(np.arange(length + 1), minibatches.count)]
        return Sample(run, minibatches, positions, cycle, [run.updates], drawn.get("indices"), drawn.get("mask"))

    def prioritize(self, sample: Sample, outputs: Outputs) -> None:
        """By the errors that the updates found, if priorities are kept."""
        if sample.indices is None:
            return
        count = sample.minibatches.count
        errors = outputs["errors"] + PRIORITY_FLOOR
        if isinstance(self.buffer, WindowBuffer):
            self.buffer.update_priorities(sample.indices[:count], errors, sample.minibatches.columns["shares"][:count])
        else:
            self.buffer.update_priorities(sample.indices[:count].ravel(), errors.ravel())

    def refresh_largest_priority(self) -> None:
        """New steps get the largest priority that any has had. From here on, only the present ones count for that."""
        assert isinstance(self.buffer, TransitionBuffer)
        refresh_largest_priority(self.buffer)

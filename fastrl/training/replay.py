"""The replay buffer of the off-policy algorithms: filling it, and drawing each iteration's minibatches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import TransitionBuffer
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ObservationCodec
from fastrl.graphs.seam import Outputs
from fastrl.rollouts.engines import Engine
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.baselines import FittingSettings
from fastrl.training.exploration import Explorer
from fastrl.training.fields import same_as, setting
from fastrl.training.run import Rollout, Run
from fastrl.training.sequences import SequenceBuffer
from fastrl.training.settings import GradientSettings, GrowthSettings, ImageSettings, MemorySettings, RunSettings
from fastrl.updates.transitions import Minibatches

PRIORITY_FLOOR = 1e-6
BYTES_PER_SAMPLE = 2**26
# From a buffer's fields to a step's columns.
_COLUMNS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "discount": "discounts",
    "weights": "weights",
    "next_mask": "next_masks",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(GrowthSettings, ImageSettings, GradientSettings, RunSettings):
    """What every algorithm with a replay buffer has."""

    total_steps: int = same_as(RunSettings, "total_steps", 100_000)
    num_envs: int = same_as(RunSettings, "num_envs", 1)
    activation: str = same_as(RunSettings, "activation", "relu")
    observation_clip: float = same_as(RunSettings, "observation_clip", 5.0)
    min_observation_std: float = same_as(RunSettings, "min_observation_std", 0.01)
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 1e-3)
    layer_norm: bool = setting(False, f.flag, "Normalise each hidden layer.")
    buffer_size: int = setting(1_000_000, f.count, "Steps that the replay buffer keeps.")
    learning_starts: int = setting(1000, checks.integer, "Steps of random actions before the first update.")
    train_every: int = setting(64, f.count, "Steps, summed over environments, between runs of updates.")
    gradient_steps: int = setting(64, f.count, "Updates in each run.")
    batch_size: int = setting(128, f.count, "Transitions in each update.")
    gamma: float = setting(0.99, f.fraction, "Discount.")
    n_step: int = setting(1, f.count, "Rewards summed before the target network takes over.")
    tau: float = setting(0.01, functools.partial(f.positive, maximum=1), "How far a target network moves at a time.")
    max_grad_norm: float | None = setting(None, f.optional(f.positive), "Limit on each network's gradient norm.")
    prioritized_replay: bool = setting(False, f.flag, "Replay transitions with large errors more often.")
    priority_alpha: float = setting(0.6, f.fraction, "Exponent of the errors in the replay probabilities.")
    priority_beta: Schedule = setting("linear:0.4,1", f.share_schedule, "How fully weights undo the replay's bias.")

    def check_together(self) -> None:
        if not (isinstance(self, MemorySettings) and self.recurrent):
            return
        if self.n_step > 1 or self.prioritized_replay or getattr(self, "param_noise", False):
            raise ValueError("recurrent cannot be combined with n_step, prioritized_replay or param_noise")
        if self.learning_starts < (needed := self.sequence_length * self.num_envs):
            raise ValueError(
                f"learning_starts must be at least sequence_length * num_envs = {needed}, for one whole sequence"
            )


class Cycle:
    """One iteration's steps, and the metrics of the updates that follow them."""

    def __init__(self, run: Run[OffPolicySettings]) -> None:
        self.start = run.steps
        self.learning_rate = run.scheduled(run.settings.learning_rate)
        self._recorded: dict[str, list[float]] = {}

    def record(self, outputs: Mapping[str, np.ndarray | float]) -> None:
        for name, values in outputs.items():
            self._recorded.setdefault(name, []).append(float(np.mean(values)))

    def means(self, *names: str) -> Metrics:
        """NaN for those that nothing has recorded."""
        recorded = {name: self._recorded.get(name, [math.nan]) for name in names}
        return {name: sum(values) / len(values) for name, values in recorded.items()}


class Sample(NamedTuple):
    """What a run of updates needs."""

    minibatches: Minibatches
    positions: np.ndarray  # update i stands for the environment steps from positions[i] to positions[i + 1]
    learning_rate: float
    rng: np.random.Generator  # for any noise
    indices: np.ndarray | None  # where priorities are kept
    masks: np.ndarray | None  # the actions that each observation allowed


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


def _new_buffer(run: Run[OffPolicySettings], choices: int) -> TransitionBuffer | SequenceBuffer:
    settings = run.settings
    actor = run.actor
    observation = observation_field(run)
    row_bytes = actor.spec.inputs * np.dtype(observation[1]).itemsize + 4 * actor.action_size + 8
    checks.fits_in_memory(f"buffer_size={settings.buffer_size:,}", row_bytes * settings.buffer_size)
    checks.fits_in_memory(f"batch_size={settings.batch_size:,}", 64 * actor.spec.inputs * settings.batch_size)
    seed = run.derived_seed("replay")
    if actor.spec.recurrent:
        length = run.settings_of(MemorySettings).sequence_length
        return SequenceBuffer(
            settings.buffer_size, length, observation, actor.action_size, settings.num_envs, settings.gamma, seed
        )
    states: Tree = {"obs": observation, **({"mask": ((choices,), bool)} if choices else {})}
    return TransitionBuffer(
        settings.buffer_size,
        {**states, "action": ((actor.action_size,), np.float32)},
        with_next=list(states),
        num_envs=settings.num_envs,
        n_step=settings.n_step,
        gamma=settings.gamma,
        alpha=settings.priority_alpha if settings.prioritized_replay else None,
        seed=seed,
    )


class Replay:
    def __init__(self, run: Run[OffPolicySettings], engine: Engine, explorer: Explorer) -> None:
        settings = run.settings
        self._run = run
        self._engine = engine
        self._explorer = explorer
        self._choices = MaskCodec(run.policy.action_space).size
        self.buffer = run.add(_new_buffer(run, self._choices), "replay")
        self.warm_up = run.learned.add(WarmUp(run))
        run.steps_per_iteration = None if settings.train_every % settings.num_envs else settings.train_every

    def fill(self, watch: Callable[..., None] | None = None) -> Cycle:
        """Explores up to the next multiple of train_every steps. `watch` is as in a Behaviour."""
        run = self._run
        cycle = Cycle(run)
        end = (run.steps // run.settings.train_every + 1) * run.settings.train_every
        while run.steps < end:
            behaviour = self._explorer.behaviour(self.warm_up.goes_on)._replace(watch=watch)
            steps = math.ceil((end - run.steps) / run.settings.num_envs)
            try:
                rollout = Rollout(*self._engine.collect(run.actor, steps, behaviour))
                self._store(rollout.batch)
            except BaseException:
                self.buffer.end_episodes()  # Whatever comes next does not follow from the stored steps.
                raise
            run.count(rollout)
        return cycle

    def _store(self, batch: Batch) -> None:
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
        )

    def samples(self, cycle: Cycle) -> Iterator[Sample]:
        """For the updates that the cycle's steps have earned. Usually one sample holds them all."""
        run = self._run
        settings = run.settings
        every = settings.train_every
        # Counting the thresholds crossed keeps the ratio of updates to steps, however many environments there are.
        updates = (
            run.steps // every - max(cycle.start, settings.learning_starts - 1) // every
        ) * settings.gradient_steps
        if updates <= 0:
            return
        # The length is fixed, so that a step compiles once, and bounded, for large observations.
        longest = math.ceil(settings.num_envs / every) * settings.gradient_steps
        length = min(longest, max(1, BYTES_PER_SAMPLE // (8 * settings.batch_size * run.actor.spec.inputs)))
        positions = cycle.start + np.arange(updates + 1) * (run.steps - cycle.start) // updates
        for first in range(0, updates, length):
            yield self._sample(positions[first : first + length + 1], length, cycle.learning_rate)

    def _sample(self, positions: np.ndarray, length: int, learning_rate: float) -> Sample:
        run = self._run
        drawn = self.buffer.sample(
            run.settings.batch_size, beta=run.scheduled(run.settings.priority_beta), batches=length
        )
        if run.source.compiled:  # Its masks allow everything.
            drawn = {name: column for name, column in drawn.items() if not name.endswith("mask")}
        columns = {column: drawn[field] for field, column in _COLUMNS.items() if field in drawn}
        minibatches = Minibatches(columns, len(positions) - 1, run.updates)
        positions = positions[np.minimum(np.arange(length + 1), minibatches.count)]
        rng = run.rng("updates", run.updates)
        return Sample(minibatches, positions, learning_rate, rng, drawn.get("indices"), drawn.get("mask"))

    def prioritize(self, sample: Sample, outputs: Outputs) -> None:
        """By the errors that the updates found, if priorities are kept."""
        if isinstance(self.buffer, TransitionBuffer) and sample.indices is not None:
            indices = sample.indices[: sample.minibatches.count].ravel()
            self.buffer.update_priorities(indices, outputs["errors"].ravel() + PRIORITY_FLOOR)

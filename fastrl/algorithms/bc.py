"""Behaviour cloning (Pomerleau 1989): a policy that is fitted to demonstrated actions, without playing a step."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from gymnasium import Space

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext import heads
from fastrl.envs.spaces import boxes_of, is_bounded
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Product, grouped_choices, masked_choices
from fastrl.networks.forward import unflatten
from fastrl.policies.policy import Policy
from fastrl.storage.demonstrations.steps import MASKS, Demonstrations, demonstrations_to_tree
from fastrl.storage.history import Metrics
from fastrl.training import demonstrations as demos
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.baselines import FittingSettings
from fastrl.training.fields import same_as, setting
from fastrl.training.own_code import LossTermSettings, NetworkSettings
from fastrl.training.policy_gradient import PolicyAdam
from fastrl.training.run import Run
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    ImageSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    SamplingSettings,
    check_action_head,
)
from fastrl.updates.descent import DescentScalars, adam_scalars, descend, measure
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyModel, outputs_of
from fastrl.updates.policy_gradient import with_terms
from fastrl.updates.tables import Minibatch, Pieces, Table

# Of the observations that are gathered for one scan.
BYTES_PER_TABLE = 2**26


@dataclasses.dataclass(frozen=True, kw_only=True)
class BCSettings(
    demos.DemonstrationSettings,
    LossTermSettings,
    KeySettings,
    NetworkSettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    GradientSettings,
    RunSettings,
):
    total_steps: int = setting(
        20_000, f.count, "The number of updates to train for. Schedules are spread over this length.", change=f.ANY_TIME
    )
    num_envs: int = same_as(RunSettings, "num_envs", 1)
    hidden: tuple[int, ...] = same_as(RunSettings, "hidden", (256, 256))
    activation: str = same_as(RunSettings, "activation", "relu")
    min_observation_std: float = same_as(RunSettings, "min_observation_std", 1e-3)
    layer_norm: bool = same_as(SamplingSettings, "layer_norm")
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 3e-4)
    batch_size: int = same_as(FittingSettings, "batch_size", 256)
    max_grad_norm: float | None = same_as(FittingSettings, "max_grad_norm", None)
    gradient_steps: int = setting(500, f.repeats, "The number of updates in each iteration.", change=f.ANY_TIME)
    action_head: str | None = setting(
        None,
        f.optional(check_action_head),
        "How outputs become Box actions: tanh, tanh_gaussian, scaled, continuous or uniform:K. None means tanh for"
        " bounded actions, and otherwise scaled.",
    )
    validation_split: float = setting(
        0.1, f.fraction, "The share of demonstrated episodes that is held out to measure validation_loss."
    )

    def check_together(self) -> None:
        if self.validation_split == 1:
            raise ValueError("validation_split must be below 1, or nothing is left to learn from")


@dataclasses.dataclass(frozen=True)
class BCLoss:
    """-log p of the choices, plus the squared error's mean over the other entries, with the bounds at -1 and 1."""

    policy: PolicyModel
    head: int
    discrete: int
    terms: Terms | None = None

    def _squared_error(self, outputs: Tensor, demonstrated: Tensor) -> Tensor:
        actions = tf.tanh(outputs) if self.head >= heads.TANH else outputs
        return tf.reduce_mean(tf.square(actions - demonstrated), axis=1)

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        spec = self.policy.spec
        counts = self.policy.choice_counts
        named = unflatten(spec, weights)
        outputs = outputs_of(spec, named, batch)[:, : sum(counts)]
        if self.head == heads.CHOICES:
            errors = -masked_choices(outputs, counts, batch.masks).log_prob(batch.actions)
        elif entries := self.discrete:
            scores = sum(counts[:entries])
            choices = Product(grouped_choices(outputs[:, :scores], counts[:entries], batch.masks))
            errors = self._squared_error(outputs[:, scores:], batch.actions[:, entries:])
            errors -= choices.log_prob(batch.actions[:, :entries])
        else:
            errors = self._squared_error(outputs, batch.actions)
        loss = Loss.of(batch.mean(errors), cloning_loss=batch.mean(errors))
        return with_terms(self.terms, loss, weights, batch) if self.terms else loss


class Examples(NamedTuple):
    """A row for each step, episode after episode."""

    inputs: np.ndarray
    starts: np.ndarray  # of an episode
    columns: dict[str, np.ndarray]

    def only(self, flagged: np.ndarray) -> "Examples":
        starts = self.starts[flagged]
        starts[:1] = True
        return Examples(self.inputs[flagged], starts, {name: each[flagged] for name, each in self.columns.items()})


def examples_of(run: Run, given: Demonstrations) -> Examples:
    starts = demos.episode_steps_of(given.lengths) == 0
    inputs = demos.rows_for(run, given.observations, len(starts))
    if frames := run.actor.frames:
        inputs = frames.along(inputs, ~starts)
    columns = {"actions": demos.samples_for(run, given)}
    masks = demos.masks_for(run, len(starts), given.observations, action_masks=given.extras.get(MASKS))
    if masks is not None:
        head = run.actor.head
        chosen = columns["actions"][:, : head.discrete].astype(np.int64) + head.edges[: head.discrete]
        if not (allowed := np.take_along_axis(masks, chosen, axis=1).all(axis=1)).all():
            raise ValueError(f"the demonstrations' action in row {allowed.argmin():,} is one that its mask forbids")
        columns["masks"] = masks
    return Examples(inputs, starts, columns)


def held_out(lengths: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Flags the steps of whole episodes, since neighbours are much alike. Of too few episodes, it is the last steps."""
    episodes = round(share * len(lengths))
    if 0 < episodes < len(lengths):
        return np.repeat(rng.permutation(len(lengths)) < episodes, lengths)
    steps = int(lengths.sum())
    if share and steps < 2:
        raise ValueError("a single step cannot be split; give more demonstrations, or validation_split=0")
    return np.arange(steps) >= max(steps - math.ceil(share * steps), 1)


class Cloner:
    """Its state is how far it has got through the passes over the training examples."""

    def __init__(self, run: Run[BCSettings], training: Examples, validation: Examples) -> None:
        self._run = run
        self._training = training
        self._validation = validation
        self._length = run.settings.sequence_length if run.actor.spec.recurrent else 1
        self._cycle = demos.ExpertCycle(len(training.inputs), run.settings.seed)
        self._taken = 0
        self._adam = run.learned.add(PolicyAdam(run, run))
        self._loss = BCLoss(PolicyModel.of(run.actor), run.actor.head.kind, run.actor.head.discrete, run.terms)

    def _memories(self, examples: Examples, rows: np.ndarray) -> np.ndarray:
        """Those that the present weights have at these rows, from the starts of their episodes."""
        actor = self._run.actor
        episodes = examples.starts.cumsum()
        needed = np.flatnonzero(np.isin(episodes, episodes[rows]))
        follows = ~examples.starts[needed]
        trace = actor.spec.trace(
            actor.weights, actor.scaling, examples.inputs[needed], self._run.threads, None, follows
        )
        return trace.memories[needed.searchsorted(rows)]

    def _table(self, examples: Examples, rows: np.ndarray, **further: np.ndarray) -> Table:
        """Those rows as one environment's steps."""
        actor = self._run.actor
        columns = {name: column[rows] for name, column in examples.columns.items()} | further
        if actor.spec.recurrent:
            columns |= {"memories": self._memories(examples, rows), "starts": examples.starts[rows]}
        columns = {name: column[:, None] for name, column in columns.items()}
        length = self._length if actor.spec.recurrent else None
        return Table(examples.inputs[rows][:, None], actor.scaling, np.ones((len(rows), 1), bool), columns, length)

    def _term_columns(self, rows: int) -> dict[str, np.ndarray]:
        run = self._run
        if not run.terms:
            return {}
        columns = {"term_weights": np.tile(run.term_weights(run.steps), (rows, 1))}
        if "term_noise" in run.terms.columns:
            shape = rows, run.actor.spec.inputs
            columns["term_noise"] = run.rng("term noise", run.updates).standard_normal(shape, np.float32)
        return columns

    def _descend(self, updates: int, width: int) -> Metrics:
        """Each minibatch has `width` sequences, which may begin at any step."""
        run = self._run
        settings = run.settings
        firsts = self._cycle.take(self._taken, updates * width).reshape(updates, 1, width)
        rows = (firsts + np.arange(self._length)[:, None]).ravel() % len(self._training.inputs)
        table = self._table(self._training, rows, **self._term_columns(len(rows)))
        minibatches = Pieces.of(np.arange(len(rows), dtype=np.int32).reshape(updates, -1), len(rows) // updates)
        adam = adam_scalars(run.scheduled(settings.learning_rate), settings.max_grad_norm)
        scalars = DescentScalars(adam, run.updates, None)
        state, metrics = descend(run.runner, self._loss, table, minibatches, self._adam.state, scalars)
        self._adam.adopt(state, updates, metrics)
        self._taken += firsts.size
        return metrics

    def learn(self, updates: int) -> Metrics:
        run = self._run
        width = max(run.settings.batch_size // self._length, 1)
        minibatch_bytes = 4 * width * self._length * (run.actor.spec.inputs + run.actor.spec.memory_size + 8)
        checks.fits_in_memory("a minibatch of that batch_size and sequence_length", 16 * minibatch_bytes)
        most = max(BYTES_PER_TABLE // minibatch_bytes, 1)
        counts = [min(most, updates - first) for first in range(0, updates, most)]
        scans = [self._descend(count, width) for count in counts]
        metrics = {name: float(np.average([scan[name] for scan in scans], weights=counts)) for name in scans[0]}
        return metrics | {"epochs": self._taken * self._length / len(self._training.inputs)}

    def validate(self) -> Metrics:
        run = self._run
        if not (count := len(self._validation.inputs)):
            return {}
        loss = dataclasses.replace(self._loss, terms=None)
        measured = measure(run.runner, loss, self._table(self._validation, np.arange(count)), run.weights, None)
        return {"validation_loss": measured["cloning_loss"]}

    def state_dict(self) -> Tree:
        return {"examples_taken": self._taken}

    def load_state_dict(self, state: Tree) -> None:
        self._taken = state["examples_taken"]


def _usual_head(space: Space) -> str:
    boxes = boxes_of(space)
    return "tanh" if boxes and all(is_bounded(box).all() for box in boxes) else "scaled"


class BC(Agent[BCSettings]):
    """Behaviour cloning from `demonstrations`, for every action space. Its steps are updates.

    The environment gives the spaces, and is played only in evaluations.

    The loss is -log p of a discrete action, among those that a mask allows. For a Box it is the mean squared error,
    with the bounds at -1 and 1. Mixed actions have the sum of both. Only the action without noise is fitted.
    Observations are standardised by the statistics of the training steps, or by those of an `initial_policy`.

    The seed chooses the episodes that are held out. If `validation_split` rounds to none or all of them, that share of
    the steps is held out from the end. Minibatches are drawn in shuffled passes. With `recurrent`, they hold sequences
    that start from the memory that the policy has there. A checkpoint holds the demonstrations.

    Each iteration logs `cloning_loss`, the `validation_loss` after its updates, and the `epochs` so far.
    `episode_return` is NaN.
    """

    name = "bc"
    settings_class = BCSettings
    uses_clusters = False
    restored_arguments = demos.RESTORED_DEMONSTRATIONS

    def build(self, run: Run[BCSettings]) -> None:
        settings = run.settings
        given = demos.named_demonstrations(run, "BC")
        both = run.open_engine().spaces
        head = settings.action_head or _usual_head(both[1])
        run.start(
            Policy(*both, **run.architecture, layer_norm=settings.layer_norm, action_head=head, seed=settings.seed)
        )
        if run.terms and (lacking := run.terms.columns & {"next_observations", "rewards"}):
            raise ValueError(f"BC's batches have no {' or '.join(sorted(lacking))}, which loss_terms read")
        examples = examples_of(run, given)
        is_held_out = held_out(given.lengths, settings.validation_split, run.rng("validation"))
        training = examples.only(~is_held_out)
        if settings.normalize_observations and not run.initial_policy:
            run.observation_stats.update(training.inputs)
            run.adopt_observation_stats()
        self.cloner = run.learned.add(Cloner(run, training, examples.only(is_held_out)))
        masks = {name: column for name, column in given.extras.items() if name == MASKS}
        stored = Demonstrations(given.observations, given.actions, lengths=given.lengths, extras=masks)
        run.attachments["demonstrations"] = lambda: demonstrations_to_tree(stored)
        run.keep_in_step(self._count_updates_as_steps)

    def _count_updates_as_steps(self) -> None:
        self.run.steps_per_iteration = self.settings.gradient_steps

    def iterate(self, run: Run[BCSettings]) -> Metrics:
        metrics = self.cloner.learn(run.settings.gradient_steps) | self.cloner.validate()
        metrics["learning_rate"] = run.scheduled(run.settings.learning_rate)
        run.steps = run.updates
        return metrics

"""Baselines predict returns. Each is a part of what a run learns."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.spec import NetworkSpec, check_hidden
from fastrl.policies.actor import Actor
from fastrl.rollouts.records import trace_batch
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.settings import SamplingSettings
from fastrl.training.trainees import Trainee
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import DescentScalars, adam_scalars, descend, moments_of, new_moments
from fastrl.updates.losses import Loss, LossFunction
from fastrl.updates.models import values_of
from fastrl.updates.tables import Minibatch, Table

# From a policy's spec and the algorithm's value_hidden, to the spec of a value network beside it.
SpecOf = Callable[[NetworkSpec, tuple[int, ...] | None], NetworkSpec]
RIDGE = 1e-5
FEATURE_CLIP = 10.0
_FITTED_NETWORK = f.when("baseline", "network", "shared")


def _has_minibatches(settings: object) -> bool:
    """For a network that is no linear baseline, for cloning an expert, or for an inference network."""
    if getattr(settings, "baseline", None) != "linear" or getattr(settings, "optimizer", None) == "adam":
        return True
    return bool(getattr(settings, "cloning_epochs", 0)) or hasattr(settings, "inference_hidden")


_MINIBATCHES = f.Need("minibatches, as with optimizer='adam' or baseline='network'", _has_minibatches)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaselineSettings:
    baseline: str = setting(
        "network",
        f.one_of(("network", "shared", "linear")),
        "What predicts the returns: network (a separate one), shared (an output of the policy's network, in the units"
        " of any scaled rewards) or linear (ridge regression on fixed features).",
    )
    value_hidden: tuple[int, ...] | None = setting(
        None, f.optional(check_hidden), "The sizes of the value network's hidden layers. None means the same as hidden."
    )
    gamma: float = setting(0.99, f.fraction, "The discount factor.", change=f.ANY_TIME)
    normalize_rewards: bool = setting(True, f.flag, "Divide rewards by the standard deviation of their running return.")

    def check_together(self) -> None:
        if self.baseline != "network" and self.value_hidden is not None:
            raise ValueError(f"value_hidden needs baseline='network', got baseline={self.baseline!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FittingSettings:
    """Adam over minibatches."""

    learning_rate: Schedule = setting(
        3e-4,
        f.positive_schedule,
        "The learning rate: a number, or a schedule such as linear:START,END.",
        change=f.ANY_TIME,
    )
    batch_size: int = setting(
        128,
        f.count,
        "The largest number of steps in a minibatch. Steps are divided evenly: 65 with a batch_size of 64 give 33 and"
        " 32.",
        needs=_MINIBATCHES,
        change=f.ANY_TIME,
    )
    epochs: int = setting(
        10,
        f.repeats,
        "The number of passes, in minibatches, over each iteration's steps.",
        needs=_MINIBATCHES,
        change=f.ANY_TIME,
    )
    max_grad_norm: float | None = setting(
        0.5,
        f.optional(f.positive),
        "The norm at which Adam's gradient is clipped. None turns clipping off.",
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueRateSettings:
    value_learning_rate: Schedule | None = setting(
        None,
        f.optional(f.positive_schedule),
        "The learning rate of a value network that is fitted separately. None means the same as learning_rate.",
        needs=_FITTED_NETWORK,
        change=f.ANY_TIME,
    )


class AdamFit:
    """Fits a network beside the policy, at the value network's rate. Its state's keys start with `name`."""

    def __init__(self, run: Run, trainee: Trainee, name: str, size: int) -> None:
        self._run = run
        self._trainee = trainee
        self._name = name
        self._moments = new_moments(size)
        self._updates = 0

    def fit(self, loss: LossFunction, table: Table, weights: np.ndarray) -> tuple[np.ndarray, Metrics]:
        run = self._run
        fitting = run.settings_of(FittingSettings)
        rate = run.scheduled(run.settings_of(ValueRateSettings).value_learning_rate or fitting.learning_rate)
        rng = self._trainee.rng(f"{self._name} minibatches", self._updates)
        minibatches = table.shuffled(rng, fitting.batch_size, fitting.epochs)
        scalars = DescentScalars(adam_scalars(rate, fitting.max_grad_norm), self._updates, None)
        state, metrics = descend(run.runner, loss, table, minibatches, AdamState(weights, *self._moments), scalars)
        del metrics["gradient_norm"]
        run.require_finite(state, metrics)
        self._moments = moments_of(state)
        self._updates += minibatches.count
        return state.weights, metrics

    def state_dict(self) -> Tree:
        return {f"{self._name}_adam": self._moments, f"{self._name}_updates": self._updates}

    def load_state_dict(self, state: Tree) -> None:
        self._moments = state[f"{self._name}_adam"]
        self._updates = state[f"{self._name}_updates"]


class Values(NamedTuple):
    """The predictions for each step's observation and for its true successor."""

    now: np.ndarray
    next: np.ndarray
    columns: dict[str, np.ndarray]  # what a fit needs besides the batch and the returns


def _unseen_successors(batch: Batch) -> np.ndarray:
    """Elsewhere the successor is the next row, or follows a termination and does not count."""
    unseen = batch.truncated.copy()
    unseen[:-1] |= ~(batch.valid[1:] | batch.terminated[:-1])
    unseen[-1] = True
    return unseen & batch.valid


def _spread(batch: Batch, at_valid: np.ndarray, at_unseen: np.ndarray, **columns: np.ndarray) -> Values:
    values = np.zeros(batch.valid.shape, at_valid.dtype)
    values[batch.valid] = at_valid
    next_values = np.roll(values, -1, axis=0)
    next_values[_unseen_successors(batch)] = at_unseen
    return Values(values, next_values, columns)


def _valid_rows(array: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """array[valid], without a copy where all is valid."""
    return array.reshape(valid.size, *array.shape[2:]) if valid.all() else array[valid]


def _outputs(
    spec: NetworkSpec, weights: np.ndarray, actor: Actor, batch: Batch, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of a network that has the actor's memory, or none: at the valid rows, and at the unseen successors."""
    rows = _valid_rows(batch.observations, batch.valid)
    now = spec.trace(weights, actor.scaling, rows, threads, _valid_rows(batch.memories, batch.valid)).outputs
    unseen = _unseen_successors(batch)
    later = spec.trace(weights, actor.scaling, batch.next_observations[unseen], threads, batch.next_memories[unseen])
    return now, later.outputs


def _last_output(spec: NetworkSpec, weights: np.ndarray, actor: Actor, batch: Batch, threads: int) -> Values:
    now, later = _outputs(spec, weights, actor, batch, threads)
    return _spread(batch, now[:, -1], later[:, -1])


def best_allowed(q: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each row's largest Q among the actions that its mask allows. An episode's last mask may allow none."""
    if not masks.size:
        return q.max(axis=1)
    return q.max(axis=1, where=masks | ~masks.any(axis=1, keepdims=True), initial=-np.inf)


def greedy_values(actor: Actor, batch: Batch, threads: int) -> Values:
    """Of an actor whose outputs are the Q of each action."""
    now, later = _outputs(actor.spec, actor.weights, actor, batch, threads)
    later_masks = batch.next_masks[_unseen_successors(batch)]
    return _spread(batch, best_allowed(now, _valid_rows(batch.masks, batch.valid)), best_allowed(later, later_masks))


class LinearBaseline:
    """Ridge regression on [o, o^2, t, t^2, t^3, 1], with o clipped to +-10 and t the step's index over 100."""

    def __init__(self, run: Run, like: NetworkSpec, spec_of: SpecOf) -> None:
        if like.encoder:
            raise ValueError("baseline='linear' does not take images; use 'network'")
        seen = spec_of(dataclasses.replace(like, torso=None), ())
        self._columns = seen.columns if seen.spans else slice(None)
        size = 2 * seen.seen + 4
        checks.fits_in_memory(f"baseline='linear' on {like.inputs:,} inputs", 32 * size**2)
        self._run = run
        self.weights = np.zeros(size)

    def _features(self, observations: np.ndarray, steps: np.ndarray) -> np.ndarray:
        clipped = np.clip(observations[:, self._columns].astype(np.float64), -FEATURE_CLIP, FEATURE_CLIP)
        time = steps / 100
        return np.column_stack([clipped, clipped**2, time, time**2, time**3, np.ones(len(time))])

    def values(self, actor: Actor, batch: Batch) -> Values:
        unseen = _unseen_successors(batch)
        now = self._features(batch.observations[batch.valid], batch.episode_steps[batch.valid])
        later = self._features(batch.next_observations[unseen], batch.episode_steps[unseen] + 1)
        return _spread(batch, now @ self.weights, later @ self.weights)

    def fit(self, batch: Batch, table: Table) -> Metrics:
        features = self._features(batch.observations[batch.valid], batch.episode_steps[batch.valid])
        returns = table.columns["returns"][batch.valid]
        gram = features.T @ features + RIDGE * np.eye(len(self.weights))
        self.weights = np.linalg.lstsq(gram, features.T @ returns)[0]
        loss = float(np.mean(np.square(features @ self.weights - returns)))
        self._run.require_finite(self.weights, loss)
        return {"value_loss": loss}

    def state_dict(self) -> Tree:
        return {"value_weights": self.weights}

    def load_state_dict(self, state: Tree) -> None:
        self.weights = state["value_weights"]


class ValueHead:
    """The policy's own last output, which the policy's learner fits."""

    def __init__(self, run: Run) -> None:
        self._threads = run.threads

    def values(self, actor: Actor, batch: Batch) -> Values:
        return _last_output(actor.spec, actor.weights, actor, batch, self._threads)

    def fit(self, batch: Batch, table: Table) -> Metrics:
        return {}

    def state_dict(self) -> Tree:
        return {}

    def load_state_dict(self, state: Tree) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class ValueLoss:
    spec: NetworkSpec

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        error = batch.mean(tf.square(values_of(self.spec, weights, batch) - batch.returns))
        return Loss.of(error, value_loss=error)


class ValueNetwork:
    """A network of its own. It is fitted by its own Adam, or else `jointly` by the policy's learner."""

    def __init__(
        self, run: Run, trainee: Trainee, spec: NetworkSpec, lanes: int, jointly: bool, rng: np.random.Generator
    ) -> None:
        self.spec = spec
        self.jointly = jointly
        self.weights = self.spec.initial_weights(rng, 1.0, orthogonal=run.settings_of(SamplingSettings).orthogonal_init)
        self._threads = run.threads
        self._memories = np.zeros((lanes, self.spec.memory_size), np.float32)
        self._adam = None if jointly else AdamFit(run, trainee, "value", self.spec.size)

    def values(self, actor: Actor, batch: Batch) -> Values:
        """Call it once for a batch, since a recurrent network's memories move on."""
        spec = self.spec
        if not spec.recurrent:
            return _last_output(spec, self.weights, actor, batch, self._threads)
        trace = trace_batch(spec, self.weights, actor.scaling, batch.observations, batch, self._memories, self._threads)
        unseen = _unseen_successors(batch)
        memories = np.where(batch.valid.sum(axis=0)[:, None] > 0, trace.next_memories[-1], self._memories)
        times, lanes = np.nonzero(unseen & ~batch.truncated)  # An episode may pause before the batch's last row.
        memories[lanes] = trace.next_memories[times, lanes]
        self._memories = memories
        successors = batch.next_observations[unseen]
        later = spec.trace(self.weights, actor.scaling, successors, self._threads, trace.next_memories[unseen])
        return _spread(batch, trace.outputs[batch.valid][:, -1], later.outputs[:, -1], value_memories=trace.memories)

    def fit(self, batch: Batch, table: Table) -> Metrics:
        if self._adam is None:
            return {}
        self.weights, metrics = self._adam.fit(ValueLoss(self.spec), table, self.weights)
        return metrics

    def end_episodes(self) -> None:
        self._memories = np.zeros_like(self._memories)

    def state_dict(self) -> Tree:
        memories = {"value_memories": self._memories} if self.spec.recurrent else {}
        return {"value_weights": self.weights, **memories, **(self._adam.state_dict() if self._adam else {})}

    def load_state_dict(self, state: Tree) -> None:
        self.weights = state["value_weights"]
        self._memories = state.get("value_memories", self._memories)
        if self._adam:
            self._adam.load_state_dict(state)


Baseline = LinearBaseline | ValueHead | ValueNetwork


def new_baseline(
    run: Run,
    trainee: Trainee,
    *,
    jointly: bool,
    lanes: int | None = None,
    like: NetworkSpec | None = None,
    rng: np.random.Generator | None = None,
    spec_of: SpecOf | None = None,
) -> Baseline:
    """The one that the settings ask for. `jointly` says whether the policy's learner can fit it too.

    By default it has batches of num_envs `lanes`, and sees what a network `like` the trainee's sees.
    `spec_of` replaces `run.value_spec`.
    """
    settings = run.settings_of(BaselineSettings)
    kind = settings.baseline
    spec_of = spec_of or run.value_spec
    like = like or trainee.actor.spec
    if kind == "linear":
        return LinearBaseline(run, like, spec_of)
    if kind == "network":
        lanes = lanes or run.settings.num_envs
        spec = spec_of(like, settings.value_hidden)
        return ValueNetwork(run, trainee, spec, lanes, jointly, rng or trainee.rng("value weights"))
    if not jointly:
        raise ValueError(
            "baseline='shared' needs PPO, or NPO with optimizer='adam': fitted on its own, it would move the policy"
        )
    return ValueHead(run)

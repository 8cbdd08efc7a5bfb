"""Baselines predict returns. What they learn lives in the `state` that they are given."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.on_policy.settings import BaselineSettings
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.rollouts.records import trace_batch
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from fastrl.graphs.tables import Table

RIDGE = 1e-5
FEATURE_CLIP = 10.0


class Values(NamedTuple):
    """The predictions for each step's observation and for its true successor."""

    now: np.ndarray
    next: np.ndarray
    columns: dict[str, np.ndarray]  # what a fit needs besides the batch and the returns


def _unseen_successors(batch: Batch) -> np.ndarray:
    """Elsewhere the successor is the next row, or follows a termination and does not count."""
    unseen = batch.truncated.copy()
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


class LinearBaseline:
    """Ridge regression on [o, o^2, t, t^2, t^3, 1], with o clipped to +-10 and t the step's index over 100."""

    def __init__(self, inputs: int) -> None:
        self._size = 2 * inputs + 4
        checks.fits_in_memory(f"baseline='linear' on {inputs:,} inputs", 32 * self._size**2)

    def initial_state(self, rng: np.random.Generator | None = None) -> Tree:
        return {"value_weights": np.zeros(self._size)}

    @staticmethod
    def _features(observations: np.ndarray, steps: np.ndarray) -> np.ndarray:
        clipped, time = np.clip(observations.astype(np.float64), -FEATURE_CLIP, FEATURE_CLIP), steps / 100
        return np.column_stack([clipped, clipped**2, time, time**2, time**3, np.ones(len(time))])

    def values(self, state: Tree, batch: Batch, actor: Actor) -> Values:
        valid, unseen = batch.valid, _unseen_successors(batch)
        now = self._features(batch.observations[valid], batch.episode_steps[valid])
        later = self._features(batch.next_observations[unseen], batch.episode_steps[unseen] + 1)
        return _spread(batch, now @ state["value_weights"], later @ state["value_weights"])

    def fit(self, state: Tree, batch: Batch, table: "Table", rate: float) -> Metrics:
        valid = batch.valid
        features = self._features(batch.observations[valid], batch.episode_steps[valid])
        returns = table.columns["returns"][valid]
        gram = features.T @ features + RIDGE * np.eye(self._size)
        state["value_weights"] = np.linalg.lstsq(gram, features.T @ returns)[0]
        return {"value_loss": float(np.mean(np.square(features @ state["value_weights"] - returns)))}


class NetworkBaseline:
    """A network's last output. It is fitted `apart`, or else by the policy's own optimiser."""

    def __init__(self, chosen: BaselineSettings, like: NetworkSpec, threads: int, apart: bool, lanes: int) -> None:
        self._chosen, self._threads, self._apart, self._lanes = chosen, threads, apart, lanes
        self._shared = chosen.baseline == "shared"
        hidden = like.hidden if chosen.value_hidden is None else chosen.value_hidden
        self.spec = like if self._shared else dataclasses.replace(like, hidden=hidden, outputs=1, log_stds=0)

    def initial_state(self, rng: np.random.Generator | None = None) -> Tree:
        if self._shared:
            return {}
        rng = rng or seeds.generator(self._chosen.seed, "value weights")
        state = {"value_weights": self.spec.initial_weights(rng, 1.0, orthogonal=self._chosen.orthogonal_init)}
        optimizer = {"value_adam": np.zeros((2, self.spec.size), np.float32), "value_updates": 0}
        if self.spec.recurrent:
            state["value_memories"] = np.zeros((self._lanes, self.spec.memory_size), np.float32)
        return state | optimizer if self._apart else state

    def values(self, state: Tree, batch: Batch, actor: Actor) -> Values:
        weights = actor.weights if self._shared else state["value_weights"]
        spec, scaling, unseen, columns = self.spec, actor.scaling, _unseen_successors(batch), {}
        if "value_memories" in state:
            trace = trace_batch(spec, weights, scaling, batch.observations, batch, state["value_memories"])
            now, after, columns = trace.outputs[batch.valid], trace.next_memories, {"value_memories": trace.memories}
            state["value_memories"] = after[-1].copy()
        else:
            rows, before = _valid_rows(batch.observations, batch.valid), _valid_rows(batch.memories, batch.valid)
            now, after = spec.trace(weights, scaling, rows, self._threads, before).outputs, batch.next_memories
        later = spec.trace(weights, scaling, batch.next_observations[unseen], self._threads, after[unseen]).outputs
        return _spread(batch, now[:, -1], later[:, -1], **columns)

    def fit(self, state: Tree, batch: Batch, table: "Table", rate: float) -> Metrics:
        from fastrl.graphs.descent import Adam
        from fastrl.graphs.npo import ValueLoss

        chosen = self._chosen
        adam = Adam(state["value_adam"], state["value_updates"], rate, chosen.max_grad_norm)
        rng = seeds.generator(chosen.seed, "value minibatches", adam.updates)
        order = table.shuffled(rng, chosen.batch_size, chosen.epochs)
        state["value_weights"], metrics = adam.descend(ValueLoss(self.spec), table, state["value_weights"], {}, order)
        state["value_adam"], state["value_updates"] = adam.moments, adam.updates
        return {"value_loss": metrics["value_loss"]}


def new_baseline(
    chosen: BaselineSettings, like: NetworkSpec, threads: int, lanes: int, apart: bool = True
) -> LinearBaseline | NetworkBaseline:
    """A baseline that sees what a network `like` the policy's sees, in batches of that many columns."""
    if chosen.baseline != "network" and chosen.value_hidden is not None:
        raise ValueError(f"value_hidden needs baseline='network', got baseline={chosen.baseline!r}")
    if chosen.baseline == "shared" and apart:
        raise ValueError(
            "baseline='shared' needs PPO, or NPO with optimizer='adam': fitted on its own, it would move the policy"
        )
    if chosen.baseline == "linear":
        if like.encoder:
            raise ValueError("baseline='linear' does not take images; use 'network'")
        return LinearBaseline(like.inputs)
    return NetworkBaseline(chosen, like, threads, apart, lanes)


def explained_variance(errors: np.ndarray, returns: np.ndarray, valid: np.ndarray) -> float:
    spread = returns[valid].var()
    return float(1 - errors[valid].var() / spread) if spread else math.nan

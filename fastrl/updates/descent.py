"""Gradients of a loss over a table, and Adam's steps on them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.runner import Runner
from fastrl.graphs.seam import Outputs
from fastrl.storage.history import Metrics
from fastrl.updates.adam import AdamScalars, AdamState, norm_of
from fastrl.updates.losses import LossFunction, gradient_of
from fastrl.updates.tables import Minibatch, Pieces, Table, has_convolutions, total

ADAM_EPSILON = 1e-5
RADAM_EPSILON = 1e-8


class Gradient(NamedTuple):
    """Of a loss's mean over a whole table."""

    vector: np.ndarray
    loss: float
    metrics: Metrics

    @property
    def norm(self) -> float:
        return math.sqrt(np.square(self.vector, dtype=np.float64).sum())


@dataclasses.dataclass(frozen=True)
class AddGradient:
    loss: LossFunction

    def __call__(
        self, so_far: Tensor, batch: Minibatch, scalars: tuple[Tensor, object]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weights, loss_scalars = scalars
        gradient, loss = gradient_of(self.loss, weights, batch, loss_scalars)
        return so_far + gradient, {"total": loss.total, **loss.metrics}


def whole_gradient(runner: Runner, loss: LossFunction, table: Table, weights: np.ndarray, scalars: object) -> Gradient:
    vector, outputs = table.scan(runner, AddGradient(loss), np.zeros_like(weights), table.whole, (weights, scalars))
    metrics = {name: float(total(pieces)) for name, pieces in outputs.items()}
    return Gradient(vector, metrics.pop("total"), metrics)


@dataclasses.dataclass(frozen=True)
class _Measure:
    loss: LossFunction

    def __call__(self, state: None, batch: Minibatch, scalars: tuple[Tensor, object]) -> tuple[None, dict[str, Tensor]]:
        weights, loss_scalars = scalars
        return None, self.loss(weights, batch, loss_scalars).metrics


def measure(runner: Runner, loss: LossFunction, table: Table, weights: np.ndarray, scalars: object) -> Metrics:
    """The loss's metrics over a whole table."""
    _, outputs = table.scan(runner, _Measure(loss), None, table.whole, (weights, scalars))
    return {name: float(total(pieces)) for name, pieces in outputs.items()}


class DescentScalars(NamedTuple):
    adam: AdamScalars
    updates_before: int
    loss: object  # the loss's own scalars


@dataclasses.dataclass(frozen=True)
class AdamStep:
    """One step of Adam on a minibatch's loss or, if `rectified`, of RAdam."""

    loss: LossFunction
    rectified: bool = False

    def __call__(
        self, state: AdamState, batch: Minibatch, scalars: DescentScalars
    ) -> tuple[AdamState, dict[str, Tensor]]:
        gradient, loss = gradient_of(self.loss, state.weights, batch, scalars.loss)
        step, epsilon = (state.rectified_step, RADAM_EPSILON) if self.rectified else (state.step, ADAM_EPSILON)
        state = step(gradient, scalars.updates_before + batch.number, scalars.adam, epsilon)
        return state, loss.metrics | {"gradient_norm": norm_of(gradient)}


@dataclasses.dataclass(frozen=True)
class _AdamOnGradient:
    """The state's three vectors are the rows of one array."""

    def __call__(self, rows: Tensor, scalars: tuple[Tensor, Tensor, AdamScalars]) -> tuple[Tensor, dict[str, Tensor]]:
        state = AdamState(*tf.unstack(rows))
        return tf.stack(state.step(*scalars, ADAM_EPSILON)), {}


def adam_scalars(
    learning_rate: float, max_grad_norm: float | None, betas: tuple[float, float] | None = None
) -> AdamScalars:
    """No limit is an infinite one, so that both share a compiled step."""
    return AdamScalars(learning_rate, max_grad_norm or math.inf, betas)


def means_of(outputs: Outputs) -> Metrics:
    """Over a scan's steps."""
    return {name: float(total(steps)) / len(steps) for name, steps in outputs.items()}


def descend(
    runner: Runner, loss: LossFunction, table: Table, minibatches: Pieces, state: AdamState, scalars: DescentScalars
) -> tuple[AdamState, Metrics]:
    """A step of Adam for each minibatch. The metrics are the means of the loss's, and of the gradient's norm."""
    state, outputs = table.scan(runner, AdamStep(loss), state, minibatches, scalars)
    return state, means_of(outputs)


def descend_once(
    runner: Runner, loss: LossFunction, table: Table, state: AdamState, scalars: DescentScalars
) -> tuple[AdamState, Metrics]:
    """As `descend`, but one step on the whole table."""
    gradient = whole_gradient(runner, loss, table, state.weights, scalars.loss)
    arguments = gradient.vector, scalars.updates_before + 1, scalars.adam
    rows, _ = runner.call(_AdamOnGradient(), np.stack(state), arguments, xla=not has_convolutions(loss))
    return AdamState(*rows), gradient.metrics | {"gradient_norm": gradient.norm}


def new_moments(size: int) -> np.ndarray:
    """Adam's two moving means as rows, which is how on-policy learners store them."""
    return np.zeros((2, size), np.float32)


def moments_of(state: AdamState) -> np.ndarray:
    return np.stack([state.mean, state.square])

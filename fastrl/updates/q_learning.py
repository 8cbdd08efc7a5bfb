"""The update of deep Q-learning.

Where an action has several entries, the network has an output for each choice of each entry, and Q is the mean of the
chosen ones (Seyde et al. 2023, arXiv 2210.12566). The best action is then the best choice of each entry.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import Weights, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.inputs import Inputs, inputs_of
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import ADAM_EPSILON, Transitions, at_actions, only_allowed, polyak


class DQNState(NamedTuple):
    q: AdamState
    q_target: Tensor


class DQNScalars(NamedTuple):
    adam: AdamScalars
    huber_delta: float
    output_offset: Tensor = None


def dueling_layer(matrix: Tensor, offset: Tensor | None) -> Tensor:
    """The first half of the last layer gives V, and the second half advantages of mean 0.

    `matrix` and `offset` are (features, outputs), or (features, outputs, quantiles).
    """
    mean = tf.reduce_mean(matrix, axis=1, keepdims=True)
    features = np.indices(matrix.shape, sparse=True)[0]
    folded = tf.where(features < matrix.shape[0] // 2, mean, matrix - mean)
    return folded if offset is None else folded + offset


@dataclasses.dataclass(frozen=True)
class DQNStep:
    """One update. The batch brings `tau`, how far the target network then moves, which is mostly 0."""

    spec: NetworkSpec
    double: bool
    dueling: bool
    choice_counts: tuple[int, ...] | None = None  # of each entry of an action; None means a single entry

    def acting_weights(self, weights: Tensor, scalars: DQNScalars) -> Weights:
        named = unflatten(self.spec, weights)
        if self.dueling:
            named["out/w"] = dueling_layer(named["out/w"], scalars.output_offset)
        return named

    def q(self, weights: Tensor, inputs: Inputs, scalars: DQNScalars) -> Tensor:
        return inputs.outputs(self.spec, self.acting_weights(weights, scalars))

    def of_actions(self, outputs: Tensor, actions: Tensor) -> Tensor:
        total = at_actions(outputs, actions, self.choice_counts)
        return total if actions.shape[1] == 1 else total / actions.shape[1]

    def best_actions(self, q: Tensor, masks: Tensor | None) -> Tensor:
        entries = tf.split(only_allowed(q, masks), list(self.choice_counts or [self.spec.outputs]), axis=1)
        return tf.concat([tf.argmax(entry, 1, tf.int32)[:, None] for entry in entries], axis=1)

    def targets(self, state: DQNState, next_inputs: Inputs, batch: Transitions, scalars: DQNScalars) -> Tensor:
        """reward + discount * Q_target(s', the best action that s' allows)"""
        next_q = self.q(state.q_target, next_inputs, scalars)
        ranking = self.q(state.q.weights, next_inputs, scalars) if self.double else next_q
        return batch.targets(self.of_actions(next_q, self.best_actions(ranking, next_inputs.masks)))

    def huber_loss(
        self, weights: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor, scalars: DQNScalars
    ) -> Loss:
        q = self.of_actions(self.q(weights, inputs, scalars), batch.actions)
        errors = tf.abs(q - targets)
        quadratic = tf.minimum(errors, scalars.huber_delta)
        loss = batch.weighted_mean(quadratic * (errors - 0.5 * quadratic))
        own = Loss.of(loss, value_loss=loss, q_mean=batch.mean(q), errors=errors)
        return batch.with_terms(own, self.acting_weights(weights, scalars))

    def __call__(self, state: DQNState, batch: Transitions, scalars: DQNScalars) -> tuple[DQNState, dict[str, Tensor]]:
        inputs, next_inputs = inputs_of(batch)
        targets = self.targets(state, next_inputs, batch, scalars)
        gradient, loss = gradient_of(self.huber_loss, state.q.weights, inputs, batch, targets, scalars)
        q = state.q.step(gradient, batch.number, scalars.adam, ADAM_EPSILON)
        return DQNState(q, polyak(state.q_target, q.weights, batch.tau)), loss.metrics

"""DQN that learns quantiles of the return (Dabney et al. 2018, arXiv 1710.10044).

Q is the mean of the quantiles. That is linear, so it folds into the output layer, and the policy is a plain Q network.

Parameter noise and `loss_terms` see that plain network too. A priority is the error of the mean. `double_q` chooses the
target's action as it does without quantiles, whereas the paper has it off.

The loss turns linear at an error of 1, and `huber_delta` does not apply. Where returns differ by much less than 1, the
outputs therefore lie closer to the mean than true quantiles do.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.updates.adam import AdamState
from fastrl.updates.inputs import Inputs, inputs_of
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.q_learning import DQNScalars, DQNStep, dueling_layer
from fastrl.updates.quantiles import quantile_huber_loss
from fastrl.updates.transitions import ADAM_EPSILON, Transitions, polyak


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantileSettings:
    quantiles: int | None = setting(
        None,
        f.optional(f.count),
        "The number of quantiles of the return to learn for each action (QR-DQN). None learns only the mean.",
    )

    def check_together(self) -> None:
        if self.quantiles and isinstance(self, OffPolicySettings):
            pairs = self.quantiles**2 * self.batch_size
            checks.fits_in_memory(f"quantiles={self.quantiles:,} with batch_size={self.batch_size:,}", 16 * pairs)


class QuantileState(NamedTuple):
    plain_q: Tensor  # the network of the quantiles' means; it acts, so it comes first
    q: AdamState
    q_target: Tensor


@dataclasses.dataclass(frozen=True)
class QuantileStep:
    """Algorithm 1. The network has `count` neighbouring outputs in place of each one of the `plain` step's."""

    plain: DQNStep
    count: int

    @property
    def spec(self) -> NetworkSpec:
        return dataclasses.replace(self.plain.spec, outputs=self.plain.spec.outputs * self.count)

    @property
    def _hidden_size(self) -> int:
        """The weights before the output layer, which ends the flat vector."""
        features, outputs = self.plain.spec.shapes["out/w"]
        return self.plain.spec.size - (features + 1) * outputs

    def first_state(self, plain_q: np.ndarray) -> QuantileState:
        """Every quantile starts at that network's Q. Their levels draw them apart."""
        hidden, output = np.split(plain_q, [self._hidden_size])
        weights = np.empty(self.spec.size, np.float32)
        np.concatenate([hidden, output.repeat(self.count)], out=weights)
        return QuantileState(plain_q, AdamState.start(weights), weights)

    def output_layers(self, weights: np.ndarray) -> np.ndarray:
        """Each quantile's, as (quantiles, features + 1, outputs). The last row is the bias."""
        return weights[self._hidden_size :].reshape(-1, self.plain.spec.outputs, self.count).transpose(2, 0, 1)

    def averaged(self, weights: Tensor) -> Tensor:
        """The weights of the plain network whose outputs are the quantiles' means."""
        hidden, output = tf.split(weights, [self._hidden_size, self.spec.size - self._hidden_size])
        return tf.concat([hidden, tf.reduce_mean(tf.reshape(output, [-1, self.count]), axis=1)], axis=0)

    def quantiles(self, weights: Tensor, inputs: Inputs, scalars: DQNScalars) -> Tensor:
        """(rows, outputs, quantiles)"""
        shape = [-1, self.plain.spec.outputs, self.count]
        named = unflatten(self.spec, weights)
        if self.plain.dueling:
            offset = None if scalars.output_offset is None else scalars.output_offset[:, :, None]
            named["out/w"] = tf.reshape(dueling_layer(tf.reshape(named["out/w"], shape), offset), named["out/w"].shape)
        return tf.reshape(inputs.outputs(self.spec, named), shape)

    def targets(self, state: QuantileState, next_inputs: Inputs, batch: Transitions, scalars: DQNScalars) -> Tensor:
        """reward + discount * each of the target's quantiles, at the allowed action with the best mean."""
        plain = self.plain
        later = self.quantiles(state.q_target, next_inputs, scalars)
        ranking = plain.q(state.plain_q, next_inputs, scalars) if plain.double else tf.reduce_mean(later, axis=2)
        return batch.targets(plain.of_actions(later, plain.best_actions(ranking, next_inputs.masks)))

    def loss(self, weights: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor, scalars: DQNScalars) -> Loss:
        quantiles = self.plain.of_actions(self.quantiles(weights, inputs, scalars), batch.actions)
        loss = batch.weighted_mean(quantile_huber_loss(quantiles, targets))
        q = tf.reduce_mean(quantiles, axis=1)
        own = Loss.of(loss, value_loss=loss, q_mean=batch.mean(q), errors=tf.abs(q - tf.reduce_mean(targets, axis=1)))
        return batch.with_terms(own, self.plain.acting_weights(self.averaged(weights), scalars))

    def __call__(
        self, state: QuantileState, batch: Transitions, scalars: DQNScalars
    ) -> tuple[QuantileState, dict[str, Tensor]]:
        inputs, next_inputs = inputs_of(batch)
        targets = self.targets(state, next_inputs, batch, scalars)
        gradient, loss = gradient_of(self.loss, state.q.weights, inputs, batch, targets, scalars)
        q = state.q.step(gradient, batch.number, scalars.adam, ADAM_EPSILON)
        return QuantileState(self.averaged(q.weights), q, polyak(state.q_target, q.weights, batch.tau)), loss.metrics

"""The networks of DDPG, TD3 and SAC inside a step. Actions run from -1 to 1 throughout."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl._base.schedules import Numbers
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import Past, forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.players import Players
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.losses import Loss
from fastrl.updates.transitions import ADAM_EPSILON, Transitions


class Inputs(NamedTuple):
    """Scaled observations. For recurrent networks they are interleaved sequences, of which the first rows may only
    lead up to those that count."""

    rows: Tensor
    sequences: int = 0
    lead_in: int = 0

    def outputs(self, spec: NetworkSpec, weights: Tensor) -> Tensor:
        if not spec.recurrent:
            return forward(spec, unflatten(spec, weights), self.rows)
        count = self.rows.shape[0]
        past = Past(tf.zeros((count // self.sequences, self.sequences)), tf.zeros((count, spec.memory_size)))
        return forward(spec, unflatten(spec, weights), self.rows, past)[self.lead_in :]


class ActorCriticScalars(NamedTuple):
    actor: AdamScalars
    critics: AdamScalars
    tau: float
    value_l2: float | None
    imitation_coef: Numbers | None  # None without an expert


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """An actor, and critics whose weights follow each other in one flat vector."""

    actor: NetworkSpec
    critic: NetworkSpec
    critic_count: int
    players: Players | None = None
    summary: NetworkSpec | None = None  # a recurrent critic's view of the past; its weights follow each critic's
    sequence_length: int = 0

    @property
    def action_size(self) -> int:
        return self.critic.inputs - self.actor.inputs - self.actor.recurrent_size

    def inputs(self, batch: Transitions) -> tuple[Inputs, Inputs]:
        """For the observations, and for their successors."""
        now = batch.scaled(batch.observations)
        following = batch.scaled(batch.next_observations)
        if self.summary is None:
            return Inputs(now), Inputs(following)
        count = now.shape[0] // self.sequence_length
        # A successor's past begins with its sequence's first observation.
        return Inputs(now, count), Inputs(tf.concat([now[:count], following], axis=0), count, count)

    def action(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """The actor's, without noise."""
        return tf.tanh(inputs.outputs(self.actor, weights)[:, : self.action_size])

    def q(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> list[Tensor]:
        """Each critic's estimates, of shape (rows,)."""
        estimates = []
        for own in tf.split(weights, self.critic_count):
            seen = [inputs.rows]
            if self.summary:
                own, summary = tf.split(own, [self.critic.size, self.summary.size])
                seen = [inputs.rows[inputs.lead_in :], inputs.outputs(self.summary, summary)]
            outputs = forward(self.critic, unflatten(self.critic, own), tf.concat([*seen, actions], axis=1))
            estimates.append(outputs[:, 0])
        return estimates

    def least_q(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> Tensor:
        return tf.minimum(*self.q(weights, inputs, actions))

    def mean(self, values: Tensor, batch: Transitions) -> Tensor:
        """Without the padding of sequences, but also without the weights of priorities."""
        return batch.weighted_mean(values) if self.summary else tf.reduce_mean(values)

    def bellman_error(self, weights: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor) -> Loss:
        """The sum over the critics of mean (Q(s, a) - target)^2."""
        estimates = self.q(weights, inputs, batch.actions)
        loss = batch.weighted_mean(tf.add_n([tf.square(q - targets) for q in estimates]))
        errors = tf.add_n([tf.abs(q - targets) for q in estimates]) / self.critic_count
        return Loss.of(loss, value_loss=loss / self.critic_count, q_mean=self.mean(estimates[0], batch), errors=errors)

    def step_critics(
        self, state: AdamState, gradient: Tensor, number: Tensor, scalars: ActorCriticScalars
    ) -> AdamState:
        """Adam's step, with any L2 penalty on the hidden layers' weights."""
        if scalars.value_l2 is not None:
            decayed = np.zeros(state.weights.shape[0] // self.critic_count, np.float32)
            for layer in self.critic.layer_names[:-1]:
                self.critic.named(decayed[: self.critic.size])[f"{layer}/w"][:] = 1
            gradient += scalars.value_l2 * np.tile(decayed, self.critic_count) * state.weights
        return state.step(gradient, number, scalars.critics, ADAM_EPSILON)

    def step_actor(self, state: AdamState, gradient: Tensor, number: Tensor, scalars: AdamScalars) -> AdamState:
        """Adam's step, which leaves any players unconnected."""
        if self.players:
            gradient *= self.players.connections()
        return state.step(gradient, number, scalars, ADAM_EPSILON)

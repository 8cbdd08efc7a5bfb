"""The networks of DDPG, TD3 and SAC inside a step. Actions run from -1 to 1 throughout."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl._base.schedules import Numbers
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.players import Players
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.inputs import Inputs
from fastrl.updates.losses import Loss
from fastrl.updates.transitions import ADAM_EPSILON, Transitions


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

    @property
    def action_size(self) -> int:
        return self.critic.inputs - self.actor.inputs - self.actor.recurrent_size

    def action(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """The actor's, without noise."""
        return tf.tanh(inputs.outputs(self.actor, weights)[:, : self.action_size])

    def outputs(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> list[Tensor]:
        """Each critic's, of shape (rows, 1) or (rows, quantiles)."""
        estimates = []
        for i, own in enumerate(tf.split(weights, self.critic_count)):
            seen = [inputs.rows]
            if self.summary:
                own, summary = tf.split(own, [self.critic.size, self.summary.size])
                seen.append(inputs.outputs(self.summary, summary, 1 + i))
            estimates.append(forward(self.critic, unflatten(self.critic, own), tf.concat([*seen, actions], axis=1)))
        return estimates

    def q(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> list[Tensor]:
        """Each critic's estimates, of shape (rows,)."""
        return [outputs[:, 0] for outputs in self.outputs(weights, inputs, actions)]

    def least_q(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> Tensor:
        return tf.minimum(*self.q(weights, inputs, actions))

    def bellman_error(self, weights: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor) -> Loss:
        """The sum over the critics of mean (Q(s, a) - target)^2."""
        estimates = self.q(weights, inputs, batch.actions)
        loss = batch.weighted_mean(tf.add_n([tf.square(q - targets) for q in estimates]))
        errors = tf.add_n([tf.abs(q - targets) for q in estimates]) / self.critic_count
        return Loss.of(loss, value_loss=loss / self.critic_count, q_mean=batch.mean(estimates[0]), errors=errors)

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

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


class Windows(NamedTuple):
    """What recurrent networks read: interleaved windows of scaled observations, time first."""

    rows: Tensor
    past: Past  # Its memories have an axis for the networks: the actor, then each critic's summary.
    wanted: slice  # of the rows after the burn-in


class Inputs(NamedTuple):
    """Scaled observations, and for recurrent networks the windows that they are part of."""

    rows: Tensor
    windows: Windows | None = None

    def outputs(self, spec: NetworkSpec, weights: Tensor, network: int = 0) -> Tensor:
        if self.windows is None:
            return forward(spec, unflatten(spec, weights), self.rows)
        rows, past, wanted = self.windows
        return forward(spec, unflatten(spec, weights), rows, past._replace(memories=past.memories[:, network]))[wanted]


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

    def inputs(self, batch: Transitions) -> tuple[Inputs, Inputs]:
        """For the observations, and for their successors."""
        rows = batch.scaled(batch.observations)
        if self.summary is None:
            return Inputs(rows), Inputs(batch.scaled(batch.next_observations))
        length, count = batch.starts.shape
        burn_in = length - 1 - batch.actions.shape[0] // count
        past = Past(tf.cast(batch.starts, tf.float32), batch.memories, burn_in)

        def inputs_at(wanted: slice) -> Inputs:
            return Inputs(rows[burn_in * count :][wanted], Windows(rows, past, wanted))

        return inputs_at(slice(None, -count)), inputs_at(slice(count, None))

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

    def mean(self, values: Tensor, batch: Transitions) -> Tensor:
        """Over the rows that are steps to learn from, without the weights of priorities."""
        return tf.reduce_mean(values * batch.shares if self.summary else values)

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

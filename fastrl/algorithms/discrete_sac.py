"""What SAC does with Discrete actions (Christodoulou 2019, arXiv 1910.07207).

The actor gives a softmax and each critic a Q for every action, so expectations are sums rather than samples.
"""

import dataclasses
import math

import numpy as np
from gymnasium import spaces

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.spec import NetworkSpec
from fastrl.options import expert
from fastrl.policies.policy import Policy, Query
from fastrl.training import q_queries
from fastrl.training.action_spaces import unsupported
from fastrl.training.actor_critic import ActorAndCritics, ActorCriticSettings
from fastrl.training.run import Run
from fastrl.training.windows import Remembering
from fastrl.updates.actor_critic import ActorCritic
from fastrl.updates.inputs import Inputs
from fastrl.updates.losses import Loss
from fastrl.updates.soft_actor_critic import SACScalars, SACState, SoftStep
from fastrl.updates.transitions import Transitions, at_actions, only_allowed

# The default target, as a share of a uniform choice's entropy.
ENTROPY_SHARE = 0.89


@dataclasses.dataclass(frozen=True)
class DiscreteActorCritic(ActorCritic):
    """Its critics read only observations, so with memory each is a recurrent network like the actor."""

    def every_q(self, weights: Tensor, inputs: Inputs) -> list[Tensor]:
        """Each critic's, of shape (rows, actions)."""
        each = tf.split(weights, self.critic_count)
        return [inputs.outputs(self.critic, own, 1 + i) for i, own in enumerate(each)]

    def q(self, weights: Tensor, inputs: Inputs, actions: Tensor) -> list[Tensor]:
        return [at_actions(q, actions) for q in self.every_q(weights, inputs)]


def soft_value(logits: Tensor, q: Tensor, alpha: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's sum of p (Q - alpha log p) over the allowed actions (eq. 10), and its entropy."""
    log_probs = tf.nn.log_softmax(only_allowed(logits, masks))
    probs = tf.exp(log_probs)
    if masks is not None:  # 0 log 0 is 0, and so is its slope.
        log_probs = tf.where(masks, log_probs, 0.0)
    entropy = -tf.reduce_sum(probs * log_probs, axis=1)
    return tf.reduce_sum(probs * q, axis=1) + alpha * entropy, entropy


@dataclasses.dataclass(frozen=True)
class DiscreteSACStep(SoftStep):
    def value(self, actor: Tensor, critics: Tensor, alpha: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The soft value by the lesser critic of each action, and the entropy."""
        assert isinstance(self.model, DiscreteActorCritic)
        q = tf.minimum(*self.model.every_q(critics, inputs))
        return soft_value(inputs.outputs(self.model.actor, actor), q, alpha, inputs.masks)

    def soft_targets(self, state: SACState, alpha: Tensor, next_inputs: Inputs, batch: Transitions) -> Tensor:
        next_value, _ = self.value(state.actor.weights, state.critics_target, alpha, next_inputs)
        return batch.targets(next_value)

    def policy_loss(
        self, actor: Tensor, critics: Tensor, alpha: Tensor, inputs: Inputs, batch: Transitions, scalars: SACScalars
    ) -> Loss:
        """The actor maximises the soft value (eq. 12)."""
        value, entropy = self.value(actor, critics, alpha, inputs)
        loss = -batch.mean(value)
        return batch.with_terms(Loss.of(loss, policy_loss=loss, entropy=batch.mean(entropy)), actor)

    def target_entropy(self, inputs: Inputs, batch: Transitions, scalars: SACScalars) -> Tensor:
        """A mask lowers it in proportion to the largest entropy that it leaves."""
        actions = self.model.actor.outputs
        if inputs.masks is None or actions == 1:
            return scalars.target_entropy
        # An episode's last observation, which a window holds, may allow nothing.
        allowed = tf.maximum(tf.reduce_sum(tf.cast(inputs.masks, tf.float32), axis=1), 1.0)
        return scalars.target_entropy * batch.mean(tf.math.log(allowed)) / math.log(actions)


def checked_target_entropy(given: float | None, actions: int) -> float:
    """Out of the reachable range, the temperature would rise or fall for ever."""
    largest = math.log(actions)
    if given is None:
        return ENTROPY_SHARE * largest
    if not 0 <= given < largest:
        raise ValueError(
            f"with {actions} discrete actions, target_entropy must be at least 0 and below"
            f" log({actions}) = {largest:.4g}, got {given}"
        )
    return given


def softmax_policy(run: Run[ActorCriticSettings], algorithm: str) -> Policy:
    settings = run.settings
    action_space = run.envs.spaces[1]
    if not isinstance(action_space, spaces.Discrete):
        raise unsupported(algorithm, "Box or Discrete actions", action_space)
    for name, is_given in (("expert", expert.has_expert(run)), ("players", settings.players > 1)):
        if is_given:
            raise ValueError(f"{name} needs Box actions, got {action_space}")
    return Policy(*run.envs.spaces, **run.architecture, layer_norm=settings.layer_norm, seed=settings.seed)


class DiscreteActorAndCritics(ActorAndCritics[SACState]):
    advises = False

    def new_model(self, critic_count: int) -> DiscreteActorCritic:
        actor = self.run.actor.spec
        critic = self.run.value_spec(actor, self.run.settings.value_hidden)
        return DiscreteActorCritic(actor, dataclasses.replace(critic, outputs=actor.outputs), critic_count)

    def _critics(self) -> list[tuple[NetworkSpec, np.ndarray]]:
        return [(self.model.critic, own) for own in np.split(self.nets.state.critics.weights, self.model.critic_count)]

    def remembering(self) -> Remembering:
        actor = self.run.actor
        return Remembering([(actor.spec, actor.weights), *self._critics()], actor.scaling)

    def _every_q(self, rows: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lesser critic's for each action, and the critics' next memories, side by side."""
        each_memories = np.split(memories, self.model.critic_count, axis=1)
        traces = [
            spec.trace(weights, self.run.actor.scaling, rows, 1, own)
            for (spec, weights), own in zip(self._critics(), each_memories, strict=True)
        ]
        return np.min([trace.outputs for trace in traces], axis=0), np.hstack([trace.next_memories for trace in traces])

    def remembered_q(
        self, rows: np.ndarray, samples: np.ndarray, memories: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        q, memories = self._every_q(rows, memories)
        return np.take_along_axis(q, samples.astype(np.int64), axis=1)[:, 0], memories

    def q(self, query: Query, actions: object) -> np.ndarray:
        """Of the given actions, or else of every action."""
        q, _ = self._every_q(query.rows, np.zeros((len(query.rows), 0), np.float32))
        return q_queries.of_choices(self.run, query, q, actions)

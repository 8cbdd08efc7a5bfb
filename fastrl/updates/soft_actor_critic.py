"""The order of soft actor-critic's update, whatever the actions are (Haarnoja et al. 2018, arXiv 1812.05905)."""

import abc
import dataclasses
from typing import NamedTuple

from fastrl.graphs.library import Tensor, tf
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamState
from fastrl.updates.inputs import Inputs, inputs_of
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import ADAM_EPSILON, Transitions, polyak


class SACState(NamedTuple):
    actor: AdamState
    critics: AdamState
    critics_target: Tensor
    log_entropy_coef: AdamState  # the log of the paper's temperature alpha


class SACScalars(NamedTuple):
    shared: ActorCriticScalars
    target_entropy: float
    tune_entropy: float  # 1 or 0


@dataclasses.dataclass(frozen=True)
class SoftStep(abc.ABC):
    """One gradient step of algorithm 1."""

    model: ActorCritic

    @abc.abstractmethod
    def soft_targets(self, state: SACState, alpha: Tensor, next_inputs: Inputs, batch: Transitions) -> Tensor:
        """The soft Bellman targets (eqs. 3 and 5)."""

    def value_loss(self, critics: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor) -> Loss:
        return self.model.bellman_error(critics, inputs, batch, targets)

    @abc.abstractmethod
    def policy_loss(
        self, actor: Tensor, critics: Tensor, alpha: Tensor, inputs: Inputs, batch: Transitions, scalars: SACScalars
    ) -> Loss:
        """mean(alpha log p - Q) (eq. 9), with the "entropy" among its metrics."""

    def target_entropy(self, inputs: Inputs, batch: Transitions, scalars: SACScalars) -> Tensor:
        return scalars.target_entropy

    def __call__(self, state: SACState, batch: Transitions, scalars: SACScalars) -> tuple[SACState, dict[str, Tensor]]:
        model = self.model
        shared = scalars.shared
        inputs, next_inputs = inputs_of(batch)
        alpha = tf.exp(state.log_entropy_coef.weights[0])

        targets = self.soft_targets(state, alpha, next_inputs, batch)
        gradient, value_loss = gradient_of(self.value_loss, state.critics.weights, inputs, batch, targets)
        critics = model.step_critics(state.critics, gradient, batch.number, shared)

        gradient, policy_loss = gradient_of(
            self.policy_loss, state.actor.weights, critics.weights, alpha, inputs, batch, scalars
        )
        actor = model.step_actor(state.actor, gradient, batch.number, shared.actor)

        # The temperature falls while the entropy is above its target (eq. 18, by log alpha).
        surplus = scalars.tune_entropy * (policy_loss.metrics["entropy"] - self.target_entropy(inputs, batch, scalars))
        log_alpha = state.log_entropy_coef.step(surplus[None], batch.number, shared.actor, ADAM_EPSILON)

        critics_target = polyak(state.critics_target, critics.weights, shared.tau)
        metrics = value_loss.metrics | policy_loss.metrics | {"entropy_coef": alpha}
        return SACState(actor, critics, critics_target, log_alpha), metrics

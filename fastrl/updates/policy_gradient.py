"""What the policy-gradient losses have besides their first term."""

import dataclasses
from typing import NamedTuple, Protocol

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import Past, unflatten
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.tables import Minibatch


class PolicyLoss(Protocol):
    """A frozen dataclass."""

    @property
    def model(self) -> PolicyAndValue: ...

    @property
    def scalars(self) -> type[tuple]:
        """The NamedTuple that it is called with. Its fields are named as the settings that fill them."""

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: Tensor) -> Loss: ...


class Coefficients(NamedTuple):
    entropy_coef: float
    value_coef: float = 0.0


@dataclasses.dataclass(frozen=True)
class EntropyBonus:
    sampled: bool = False
    softplus: bool = False

    def __call__(self, entropy: Tensor, log_prob: Tensor, ratio: Tensor) -> Tensor:
        """For each row."""
        bonus = -log_prob if self.sampled else entropy
        if self.softplus:
            bonus = tf.nn.softplus(bonus)
        # Without the ratio, the gradient of -log p would be zero on average, and not the entropy's.
        return ratio * bonus if self.sampled else bonus


class Likelihood(NamedTuple):
    """What a model makes of each row of a minibatch."""

    log_prob: Tensor
    log_ratio: Tensor
    ratio: Tensor  # the action's probability over that which it had when it was taken
    entropy: Tensor
    values: Tensor | None

    @classmethod
    def of(cls, model: PolicyAndValue, weights: Tensor, batch: Minibatch) -> "Likelihood":
        actions, values = model(weights, batch)
        log_prob = actions.log_prob(batch.actions)
        log_ratio = log_prob - batch.log_probs
        return cls(log_prob, log_ratio, tf.exp(log_ratio), actions.entropy(), values)

    def loss(self, gain: Tensor, bonus: EntropyBonus, batch: Minibatch, scalars: Coefficients) -> Loss:
        """-mean(gain), less the entropy bonus, plus any value loss."""
        policy_loss = batch.mean(-gain)
        total = policy_loss - scalars.entropy_coef * batch.mean(bonus(self.entropy, self.log_prob, self.ratio))
        value_loss = None
        if self.values is not None:
            value_loss = batch.mean(tf.square(self.values - batch.returns))
            total += scalars.value_coef * value_loss
        return Loss.of(
            total,
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=batch.mean(self.entropy),
            approx_kl=batch.mean(self.ratio - 1 - self.log_ratio),
        )


def with_terms(terms: Terms, loss: Loss, weights: Tensor, batch: Minibatch) -> Loss:
    """`weights` begin with the policy's."""
    spec = terms.view.spec
    past = Past(batch.starts, batch.memories) if spec.recurrent else None
    return terms.added_to(loss, unflatten(spec, weights[: spec.size]), batch, batch.mean, past)


@dataclasses.dataclass(frozen=True)
class LossWithTerms:
    """A policy's loss, plus the user's own terms."""

    loss: PolicyLoss
    terms: Terms

    @property
    def model(self) -> PolicyAndValue:
        return self.loss.model

    @property
    def scalars(self) -> type[tuple]:
        return self.loss.scalars

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: Tensor) -> Loss:
        return with_terms(self.terms, self.loss(weights, batch, scalars), weights, batch)

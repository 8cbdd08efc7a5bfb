"""The losses of the NPO family."""

import dataclasses
from typing import Any

from fastrl.graphs.distributions import Choices, Gaussian, distribution
from fastrl.graphs.networks import Past, Tensor, Weights, forward, unflatten
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Rows, mean
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor


def outputs_of(spec: NetworkSpec, weights: Weights, rows: Rows, memories: str = "memories") -> Tensor:
    """A recurrent network reads its own column of `memories`."""
    past = Past(rows["starts"], rows[memories], "unrolled" in rows) if spec.recurrent else None
    return forward(spec, weights, rows["inputs"], past)


@dataclasses.dataclass(frozen=True)
class PolicyModel:
    """A policy in the graph."""

    spec: NetworkSpec
    choice_counts: tuple[int, ...]

    @classmethod
    def of(cls, actor: Actor) -> "PolicyModel":
        return cls(actor.spec, tuple((actor.head.edges[1:] - actor.head.edges[:-1]).tolist()))

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def parts(self) -> tuple[str, ...]:
        return ("",)

    def actions(self, flat: Tensor, rows: Rows) -> tuple[Gaussian | Choices, Tensor]:
        """The distribution of each row's action, and all of the network's outputs."""
        weights = unflatten(self.spec, flat)
        outputs = outputs_of(self.spec, weights, rows)
        scores = outputs[:, : sum(self.choice_counts)]
        return distribution(scores, weights, self.choice_counts, rows.get("masks")), outputs

    def distributions(self, flat: Tensor, rows: Rows) -> list[Any]:
        return [self.actions(flat, rows)[0]]

    def penalty(self, flat: Tensor, rows: Rows, knobs: Knobs) -> Tensor:
        """What the model itself adds to the loss."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class PolicyObjective:
    """What the losses that move a policy have in common."""

    policy: PolicyModel

    @property
    def convolutional(self) -> bool:
        return self.policy.spec.convolutional

    @property
    def parts(self) -> tuple[str, ...]:
        return self.policy.parts

    def distributions(self, flat: Tensor, rows: Rows) -> list[Any]:
        return self.policy.distributions(flat[: self.policy.size], rows)


@dataclasses.dataclass(frozen=True)
class ValueLoss:
    spec: NetworkSpec
    figures = ("value_loss",)

    @property
    def convolutional(self) -> bool:
        return self.spec.convolutional

    def values(self, flat: Tensor, rows: Rows) -> Tensor:
        return outputs_of(self.spec, unflatten(self.spec, flat), rows, "value_memories")[:, 0]

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        error = mean(tf.square(self.values(flat, rows) - rows["returns"]), rows)
        return error, [error]


@dataclasses.dataclass(frozen=True)
class Surrogate(PolicyObjective):
    """-mean(A log p), -mean(A p / p_old) or its clipped form, less the entropy bonus, plus any value loss.

    `value` is a network whose weights follow the policy's in the flat vector, or "shared" for the policy's
    own last output.
    """

    kind: str
    sampled_entropy: bool = False
    softplus_entropy: bool = False
    value: NetworkSpec | str | None = None

    @property
    def figures(self) -> tuple[str, ...]:
        clipped = ["clip_fraction"] if self.kind == "surrogate_clip" else []
        return ("policy_loss", *(["value_loss"] if self.value else []), "entropy", "approx_kl", *clipped)

    def predict(self, flat: Tensor, rows: Rows) -> tuple[Any, Tensor]:
        """The distribution of each row's action, and its value if there is a `value`."""
        own, rest = self._split(flat)
        return self._predict(own, rest, rows)

    def _split(self, flat: Tensor) -> list[Tensor]:
        return tf.split(flat, [self.policy.size, flat.shape[0] - self.policy.size])

    def _predict(self, own: Tensor, rest: Tensor, rows: Rows) -> tuple[Any, Tensor]:
        actions, outputs = self.policy.actions(own, rows)
        return actions, ValueLoss(self.value).values(rest, rows) if isinstance(self.value, NetworkSpec) else outputs[
            :, -1
        ]

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        own, rest = self._split(flat)
        actions, values = self._predict(own, rest, rows)
        log_prob, advantages = actions.log_prob(rows["samples"]), rows["advantages"]
        log_ratio = log_prob - rows["log_probs"]
        ratio = tf.exp(log_ratio)
        gain = (log_prob if self.kind == "vanilla" else ratio) * advantages
        terms = {"entropy": actions.entropy(), "approx_kl": ratio - 1 - log_ratio}
        if self.kind == "surrogate_clip":
            limit = knobs["clip_range"]
            gain = tf.minimum(gain, tf.clip_by_value(ratio, 1 - limit, 1 + limit) * advantages)
            terms["clip_fraction"] = tf.cast(tf.abs(ratio - 1) > limit, ratio.dtype)
        means = {name: mean(term, rows) for name, term in {"policy_loss": -gain, **terms}.items()}

        bonus = -log_prob if self.sampled_entropy else terms["entropy"]
        bonus = tf.nn.softplus(bonus) if self.softplus_entropy else bonus
        # Without the ratio, the gradient of -log p would be zero on average, and not the entropy's.
        bonus = ratio * bonus if self.sampled_entropy else bonus
        total = means["policy_loss"] - knobs["entropy_coef"] * mean(bonus, rows) + self.policy.penalty(own, rows, knobs)

        if self.value:
            means["value_loss"] = mean(tf.square(values - rows["returns"]), rows)
            total += knobs["value_coef"] * means["value_loss"]
        return total, [means[name] for name in self.figures]

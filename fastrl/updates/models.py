"""Policies and value functions inside a step, as functions of a flat vector and a minibatch."""

import dataclasses
from typing import Protocol

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Distribution, distribution
from fastrl.networks.forward import Past, Weights, forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.updates.tables import Minibatch


def outputs_of(spec: NetworkSpec, weights: Weights, batch: Minibatch, memories: str = "memories") -> Tensor:
    """A recurrent network reads its own column of `memories`."""
    past = Past(batch.starts, getattr(batch, memories)) if spec.recurrent else None
    return forward(spec, weights, batch.inputs, past)


class Stochastic(Protocol):
    def distributions(self, weights: Tensor, batch: Minibatch) -> dict[str, Distribution]:
        """All that the weights decide for each row, by the prefix of their metrics' names. A bound is on the first."""


class Acting(Stochastic, Protocol):
    @property
    def size(self) -> int:
        """The length of its flat vector."""

    def __call__(self, weights: Tensor, batch: Minibatch) -> tuple[Distribution, Tensor]:
        """The distribution of each row's action, and all of the network's outputs."""


@dataclasses.dataclass(frozen=True)
class PolicyModel:
    spec: NetworkSpec
    choice_counts: tuple[int, ...]

    @classmethod
    def of(cls, actor: Actor) -> "PolicyModel":
        return cls(actor.spec, tuple(np.diff(actor.head.edges).tolist()))

    @property
    def size(self) -> int:
        return self.spec.size

    def __call__(self, weights: Tensor, batch: Minibatch) -> tuple[Distribution, Tensor]:
        named = unflatten(self.spec, weights)
        outputs = outputs_of(self.spec, named, batch)
        scores = outputs[:, : sum(self.choice_counts)]
        return distribution(scores, named, self.choice_counts, batch.masks), outputs

    def distributions(self, weights: Tensor, batch: Minibatch) -> dict[str, Distribution]:
        return {"": self(weights, batch)[0]}


def values_of(spec: NetworkSpec, weights: Tensor, batch: Minibatch) -> Tensor:
    return outputs_of(spec, unflatten(spec, weights), batch, "value_memories")[:, 0]


@dataclasses.dataclass(frozen=True)
class PolicyAndValue:
    """A policy, and any value function that the same optimiser moves."""

    policy: Acting
    value_network: NetworkSpec | None = None  # its weights follow the policy's in the flat vector
    value_head: bool = False  # whether the policy's own last output is the value

    def __call__(self, weights: Tensor, batch: Minibatch) -> tuple[Distribution, Tensor | None]:
        """The distribution of each row's action, and its value if there is one."""
        if self.value_network is None:
            actions, outputs = self.policy(weights, batch)
            return actions, outputs[:, -1] if self.value_head else None
        policy_weights, value_weights = tf.split(weights, [self.policy.size, self.value_network.size])
        actions, _ = self.policy(policy_weights, batch)
        return actions, values_of(self.value_network, value_weights, batch)

    def distributions(self, weights: Tensor, batch: Minibatch) -> dict[str, Distribution]:
        return self.policy.distributions(weights[: self.policy.size], batch)

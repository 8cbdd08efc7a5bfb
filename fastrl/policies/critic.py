"""The value of continuous actions, computed without TensorFlow."""

import dataclasses

import numpy as np

from fastrl._base import checks
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.networks.spec import InputScaling, NetworkSpec, check_hidden
from fastrl.policies.actor import Actor

MAX_CRITICS = 64


def critic_spec(actor: Actor, hidden: tuple[int, ...]) -> NetworkSpec:
    """A network on the actor's scaled inputs, then any summary of the past, then the action from -1 to 1."""
    policy = actor.spec
    inputs = policy.inputs + policy.recurrent_size + actor.action_size
    return NetworkSpec(inputs, hidden, 1, policy.activation, layer_norm=policy.layer_norm, encoder=policy.encoder)


def summary_spec(actor: Actor) -> NetworkSpec | None:
    """The recurrent network by which a recurrent actor's critic sums up the observations so far."""
    return dataclasses.replace(actor.spec, outputs=actor.spec.recurrent_size) if actor.spec.recurrent else None


@dataclasses.dataclass(frozen=True, eq=False)
class Critic:
    """The smallest estimate of one or more networks, whose weights are the rows of `weights`.

    Where their outputs are `quantiles`, it is the mean of all those.
    """

    spec: NetworkSpec
    weights: np.ndarray
    scaling: InputScaling
    quantiles: int | None = None

    def q(self, rows: np.ndarray, unit_actions: np.ndarray) -> np.ndarray:
        shift, scale, clip = self.scaling
        inputs = np.concatenate([np.clip((rows - shift) * scale, -clip, clip), unit_actions], axis=1)
        as_given = InputScaling.identity(self.spec.inputs)
        outputs = np.hstack([self.spec.predict(flat, as_given, inputs, 1) for flat in self.weights])
        return outputs.mean(axis=1) if self.quantiles else outputs.min(axis=1)

    def to_tree(self) -> Tree:
        tree = {"hidden": self.spec.hidden, "weights": self.weights.copy()}
        return tree | {"quantiles": self.quantiles} if self.quantiles else tree

    @classmethod
    def from_tree(cls, tree: Tree, actor: Actor) -> "Critic":
        spec = critic_spec(actor, check_hidden("the critic's hidden", tree["hidden"]))
        quantiles = checks.integer("the critic's quantiles", tree["quantiles"], 1) if "quantiles" in tree else None
        spec = dataclasses.replace(spec, outputs=quantiles or 1)
        count = checks.integer("the number of critics", len(tree["weights"]), 1, MAX_CRITICS)
        weights = checked_like(np.zeros((count, spec.size), np.float32), tree["weights"], "the critic's weights")
        return cls(spec, weights, actor.scaling, quantiles)

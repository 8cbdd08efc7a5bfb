"""The value of continuous actions, computed without TensorFlow."""

import dataclasses

import numpy as np

from fastrl._base import checks
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.networks.encoder import Encoder
from fastrl.networks.spec import InputScaling, NetworkSpec, check_hidden
from fastrl.networks.torso import Torso
from fastrl.policies.actor import Actor

MAX_CRITICS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Critic:
    """The smallest estimate of one or more networks, whose weights are the rows of `weights`.

    They read the actor's scaled inputs, then any summary of the past, then the action from -1 to 1.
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
        tree: Tree = {"hidden": self.spec.hidden, "weights": self.weights.copy()}
        tree |= {"network": self.spec.torso.to_tree()} if self.spec.torso else {}
        return tree | {"quantiles": self.quantiles} if self.quantiles else tree

    @classmethod
    def from_tree(cls, tree: Tree, actor: Actor) -> "Critic":
        hidden = check_hidden("the critic's hidden", tree["hidden"])
        torso = Torso.from_tree(tree["network"]) if "network" in tree else None
        quantiles = checks.integer("the critic's quantiles", tree["quantiles"], 1) if "quantiles" in tree else None
        policy = actor.spec
        encoder = Encoder(policy.encoder.images, (), 0) if torso and policy.encoder else policy.encoder
        shape = policy.inputs + actor.action_size, hidden, quantiles or 1, policy.activation
        spec = NetworkSpec(*shape, layer_norm=policy.layer_norm, encoder=encoder, torso=torso)
        count = checks.integer("the number of critics", len(tree["weights"]), 1, MAX_CRITICS)
        weights = checked_like(np.zeros((count, spec.size), np.float32), tree["weights"], "the critic's weights")
        return cls(spec, weights, actor.scaling, quantiles)

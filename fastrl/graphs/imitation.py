"""The losses of imitation: the critic's, the recognition model's, and behaviour cloning."""

import dataclasses
from collections.abc import Callable

from fastrl.graphs.distributions import Choices, Gaussian
from fastrl.graphs.networks import Tensor, forward, unflatten
from fastrl.graphs.npo import PolicyObjective
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Rows, mean
from fastrl.networks.pairs import PairNetwork
from fastrl.networks.spec import NetworkSpec

SLOPE_EPSILON = 1e-8


def pair_scores(network: PairNetwork, flat: Tensor, x: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
    """`drop` is applied to every hidden layer."""

    def stack(spec: NetworkSpec, own: Tensor, x: Tensor, ends_hidden: bool) -> Tensor:
        weights = unflatten(spec, own)
        for name in spec.layer_names:
            x = tf.matmul(x, weights[f"{name}/w"]) + weights[f"{name}/b"]
            x = drop(tf.maximum(x, 0.0)) if ends_hidden or name != "out" else x
        return x

    *own, joint = tf.split(flat, network.sizes)
    if any(network.branches):
        halves = zip(network.branches, own, tf.split(x, network.inputs, axis=1), strict=True)
        x = tf.concat([stack(branch, part, half, True) if branch else half for branch, part, half in halves], axis=1)
    return stack(network.joint, joint, x, False)[:, 0]


@dataclasses.dataclass(frozen=True)
class CriticLoss:
    """Tells rows["expert"] from the policy's rows["inputs"], with any penalty at the points rows["blend"] between."""

    network: PairNetwork
    wasserstein: bool
    penalized: bool
    dropout: bool
    convolutional = False
    figures = ("loss", "expert_score", "policy_score", "gradient_penalty")

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        layers = 0

        def drop(x: Tensor) -> Tensor:
            nonlocal layers
            if not self.dropout:
                return x
            layers += 1
            seed = tf.stack([tf.cast(rows["seeds"][0], tf.int32), layers])
            kept = tf.random.stateless_uniform(x.shape, seed, dtype=x.dtype) >= knobs["dropout"]
            return tf.where(kept, x / (1 - knobs["dropout"]), tf.zeros_like(x))

        both = tf.concat([rows["expert"], rows["inputs"]], axis=0)
        expert, policy = tf.split(pair_scores(self.network, flat, both, drop), 2)
        loss = mean(policy - expert if self.wasserstein else tf.nn.softplus(policy) + tf.nn.softplus(-expert), rows)
        penalty = tf.zeros_like(loss)
        if self.penalized:
            between = rows["inputs"] + rows["blend"][:, None] * (rows["expert"] - rows["inputs"])
            with tf.GradientTape() as tape:
                tape.watch(between)
                scores = pair_scores(self.network, flat, between, drop)
            slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(scores, between)), axis=1) + SLOPE_EPSILON)
            penalty = mean(tf.square(slopes - 1), rows)
            loss += knobs["gradient_penalty"] * penalty
        return loss, [loss, mean(expert, rows), mean(policy, rows), penalty]


@dataclasses.dataclass(frozen=True)
class RecognitionLoss:
    """-log q of rows["codes"], which are one-hot or, with `log_std_range`, Gaussian."""

    spec: NetworkSpec
    log_std_range: tuple[float, float] | None
    convolutional = False
    figures = ("loss",)

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        outputs = forward(self.spec, unflatten(self.spec, flat), rows["inputs"])
        if self.log_std_range:
            (low, high), (center, raw) = self.log_std_range, tf.split(outputs, 2, axis=1)
            log_q = Gaussian(center, low + (high - low) * tf.sigmoid(raw)).log_prob(rows["codes"])
        else:
            log_q = tf.reduce_sum(Choices(outputs, (self.spec.outputs,)).log_probs[:, 0] * rows["codes"], axis=1)
        loss = -mean(log_q, rows)
        return loss, [loss]


class CloningLoss(PolicyObjective):
    """-log p of the expert's rows["samples"]. Any deviation stays, since the policy must go on exploring."""

    figures = ("loss",)

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        actions = self.policy.actions(flat, rows)[0]
        if isinstance(actions, Gaussian):
            actions = Gaussian(actions.mean, tf.stop_gradient(actions.log_std))
        loss = -mean(actions.log_prob(rows["samples"]), rows)
        return loss, [loss]

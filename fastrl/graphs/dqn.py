"""One update of DQN, and of its feedback network."""

import dataclasses

from fastrl.graphs.networks import Tensor, forward, unflatten
from fastrl.graphs.off_policy import Tensors, Update, descend, follow, gradient_of, weighted_mean
from fastrl.graphs.runtime import tf
from fastrl.networks.spec import NetworkSpec


def _at(scores: Tensor, actions: Tensor) -> Tensor:
    """Each row's score for the action in `actions`, which is (rows, 1)."""
    chosen = tf.equal(actions, tf.cast(tf.range(scores.shape[1]), actions.dtype))
    return tf.reduce_sum(tf.where(chosen, scores, tf.zeros_like(scores)), axis=1)


@dataclasses.dataclass(frozen=True)
class QLearner:
    spec: NetworkSpec
    double: bool
    dueling: bool
    figure_count = 3

    def q(self, flat: Tensor, inputs: Tensor) -> Tensor:
        weights = unflatten(self.spec, flat)
        if self.dueling:
            # The first half of the last layer gives V, and the second half advantages of mean 0.
            output, value_units = weights["out/w"], weights["out/w"].shape[0] // 2
            mean = tf.reduce_mean(output, axis=1, keepdims=True)
            weights["out/w"] = tf.where(tf.range(output.shape[0])[:, None] < value_units, mean, output - mean)
        return forward(self.spec, weights, inputs)

    def targets(self, nets: Tensors, rows: Tensors) -> Tensor:
        later = self.q(nets["q_target"], rows["next_obs"])
        ranking = self.q(nets["q"], rows["next_obs"]) if self.double else later
        if "next_mask" in rows:
            ranking = tf.where(rows["next_mask"], ranking, -1e30)
        return rows["reward"] + rows["discount"] * _at(later, tf.argmax(ranking, 1, tf.int32)[:, None])

    def update(self, nets: Tensors, rows: Tensors, knobs: Tensors) -> Update:
        targets, delta = self.targets(nets, rows), knobs["huber_delta"]

        def huber(flat: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            q = _at(self.q(flat, rows["obs"]), rows["action"])
            errors = tf.abs(q - targets)
            inner = tf.minimum(errors, delta)
            return weighted_mean(inner * (errors - 0.5 * inner), rows), (q, errors)

        def misprediction(flat: Tensor) -> tuple[Tensor, None]:
            scores = forward(self.spec, unflatten(self.spec, flat), rows["feedback_obs"])
            errors = _at(scores, rows["feedback_action"]) - rows["feedback_score"]
            return knobs["has_feedback"] * tf.reduce_mean(tf.square(errors)), None

        gradient, loss, (q, errors) = gradient_of(huber, nets["q"])
        changed, feedback_loss = descend(nets, "q", gradient, knobs), 0.0
        changed["q_target"] = follow(nets["q_target"], changed["q"], rows["tau"])
        if "feedback" in nets:
            gradient, feedback_loss, _ = gradient_of(misprediction, nets["feedback"])
            changed |= descend(nets, "feedback", gradient, knobs)
        return Update(changed, [loss, tf.reduce_mean(q), feedback_loss], errors)

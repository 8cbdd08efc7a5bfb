"""The policy fit of REPS."""

import dataclasses

from fastrl.graphs.networks import Tensor, unflatten
from fastrl.graphs.npo import PolicyObjective
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Rows, mean


@dataclasses.dataclass(frozen=True)
class WeightedLikelihood(PolicyObjective):
    """-mean(importance * log p), plus policy_l2 times the average of each weight tensor's mean square."""

    figures = ("policy_loss", "entropy")

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        actions, _ = self.policy.actions(flat, rows)
        squares = [tf.reduce_mean(tf.square(part)) for part in unflatten(self.policy.spec, flat).values()]
        penalty = knobs["policy_l2"] * tf.add_n(squares) / len(squares)
        loss = mean(penalty - rows["importance"] * actions.log_prob(rows["samples"]), rows)
        return loss, [loss, mean(actions.entropy(), rows)]

"""The losses of the reward sources' networks."""

import dataclasses

from fastrl.graphs.distributions import Choices
from fastrl.graphs.networks import Tensor, forward, unflatten
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Rows, mean
from fastrl.networks.spec import NetworkSpec


@dataclasses.dataclass(frozen=True)
class _OfNetwork:
    spec: NetworkSpec

    @property
    def convolutional(self) -> bool:
        return self.spec.convolutional

    def outputs(self, flat: Tensor, rows: Rows) -> Tensor:
        return forward(self.spec, unflatten(self.spec, flat), rows["inputs"])


class SquaredError(_OfNetwork):
    """From rows["targets"], as a mean over the outputs."""

    figures = ("loss",)

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        error = mean(tf.reduce_mean(tf.square(self.outputs(flat, rows) - rows["targets"]), axis=1), rows)
        return error, [error]


class CrossEntropy(_OfNetwork):
    """Against rows["labels"], weighted by rows["importance"]."""

    figures = ("loss", "accuracy")

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        logits, labels = self.outputs(flat, rows), rows["labels"]
        error = -mean(Choices(logits, (self.spec.outputs,)).log_prob(labels[:, None]) * rows["importance"], rows)
        right = tf.equal(tf.cast(tf.argmax(logits, axis=1), labels.dtype), labels)
        return error, [error, mean(tf.cast(right, logits.dtype) * rows["importance"], rows)]

"""What a loss is, and its gradient."""

from collections.abc import Callable
from typing import NamedTuple

from fastrl.graphs.library import Tensor, tf


class Loss(NamedTuple):
    total: Tensor  # what is minimised
    metrics: dict[str, Tensor]

    @classmethod
    def of(cls, total: Tensor, /, **metrics: Tensor | None) -> "Loss":
        """Metrics that are None are left out."""
        return cls(total, {name: value for name, value in metrics.items() if value is not None})


# A frozen dataclass that is called as loss(weights, batch, scalars).
LossFunction = Callable[..., Loss]


def gradient_of(loss: LossFunction, weights: Tensor, *arguments: object) -> tuple[Tensor, Loss]:
    """Of `loss(weights, *arguments)`, by a flat vector of weights."""
    with tf.GradientTape() as tape:
        tape.watch(weights)
        result = loss(weights, *arguments)
    return tape.gradient(result.total, weights), result

"""How far a policy has moved, by KL(old || new)."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.runner import Runner
from fastrl.graphs.seam import Outputs
from fastrl.storage.history import Metrics
from fastrl.updates.models import Stochastic
from fastrl.updates.tables import Minibatch, Table, total


def kl_outputs(model: Stochastic, old: Tensor, new: Tensor, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
    """A piece's part of the mean KL of the model's first distribution, and the outputs that `Divergence.of` reads."""
    before = model.distributions(old, batch)
    after = model.distributions(new, batch)
    by_row = tf.stack([before[prefix].kl(after[prefix]) for prefix in before])  # type: ignore[arg-type]
    means = tf.reduce_sum(by_row * batch.shares, axis=1)
    largest = tf.reduce_max(by_row * tf.sign(batch.shares), axis=1)
    outputs = {}
    for i, prefix in enumerate(before):
        outputs[f"{prefix}mean_kl"] = means[i]
        outputs[f"{prefix}largest_kl"] = largest[i]
    return means[0], outputs


class Divergence(NamedTuple):
    kl: np.float32  # the mean KL of the first distribution, which is what a bound is on
    metrics: Metrics  # the mean and the largest KL of each distribution

    @classmethod
    def of(cls, outputs: Outputs) -> "Divergence":
        metrics = {}
        for name, pieces in outputs.items():
            if name.endswith("mean_kl"):
                metrics[name] = float(total(pieces))
            elif name.endswith("largest_kl"):
                metrics[name] = float(pieces.max(initial=0))
        return cls(np.float32(next(iter(metrics.values()))), metrics)


@dataclasses.dataclass(frozen=True)
class _MeasureKL:
    model: Stochastic

    def __call__(self, state: None, batch: Minibatch, weights: tuple[Tensor, Tensor]) -> tuple[None, dict[str, Tensor]]:
        return None, kl_outputs(self.model, *weights, batch)[1]


def measure_kl(runner: Runner, model: Stochastic, table: Table, old: np.ndarray, new: np.ndarray) -> Metrics:
    _, outputs = table.scan(runner, _MeasureKL(model), None, table.whole, (old, new))
    return Divergence.of(outputs).metrics

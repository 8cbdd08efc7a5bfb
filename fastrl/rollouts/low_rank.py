"""Low-rank perturbations of an actor's weights, as slices of a noise table."""

import numpy as np

from fastrl._base.buffers import frozen
from fastrl._ext import low_rank as kernels
from fastrl._ext.dense import INPUTS, NORMALISED, OUTPUTS
from fastrl.policies.actor import Actor


class LowRank:
    """Each matrix gets A B' / sqrt(rank), whose entries have a variance of 1, and each bias gets ordinary noise."""

    def __init__(self, actor: Actor, rank: int) -> None:
        spec = actor.spec
        if not actor.is_plain or actor.network.layers[:, NORMALISED].any() or spec.log_stds:
            raise ValueError(
                "low-rank noise needs a deterministic policy that is a plain chain of dense layers without layer_norm,"
                " and sees the whole observation"
            )
        self.rank = rank
        self._layers = actor.network.layers
        self._weight_count = spec.size
        shapes = self._layers[:-1, [INPUTS, OUTPUTS]].tolist()  # Python's integers, which no rank can overflow.
        self.slice_size: int = sum(rank * (inputs + outputs) + outputs for inputs, outputs in shapes)

    def weighted_sum(self, noise: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The sum of weights[i] times the perturbation whose slice starts at offsets[i], as a read-only flat vector."""
        total = np.zeros(self._weight_count, np.float32)
        kernels.sum_perturbations(self._layers, self.rank, noise, offsets, weights.astype(np.float32), total)
        return frozen(total, np.float32)

    def perturbation(self, noise: np.ndarray, offset: int) -> np.ndarray:
        return self.weighted_sum(noise, np.array([offset]), np.ones(1))

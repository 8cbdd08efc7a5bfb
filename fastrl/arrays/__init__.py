"""Compiled building blocks for any training loop. NumPy arrays in and out; no TensorFlow and no Numba."""

from fastrl.arrays.actions import ActionBins, ActionNormalizer, ActionRangeNormalizer
from fastrl.arrays.evolution import NoiseTable, centered_ranks
from fastrl.arrays.returns import center_advantages, discounted_sums, gae, n_step_returns
from fastrl.arrays.statistics import RewardScaler, RunningStats

__all__ = [
    "ActionBins",
    "ActionNormalizer",
    "ActionRangeNormalizer",
    "NoiseTable",
    "RewardScaler",
    "RunningStats",
    "center_advantages",
    "centered_ranks",
    "discounted_sums",
    "gae",
    "n_step_returns",
]

"""Compiled building blocks for any training loop. NumPy arrays in and out; no TensorFlow and no Numba.

The submodules `batching`, `integers` and `shapes` hold small utilities in plain NumPy.
"""

from fastrl.arrays import batching, integers, shapes
from fastrl.arrays.actions import ActionBins, ActionNormalizer, ActionRangeNormalizer
from fastrl.arrays.evolution import NoiseTable, centered_ranks
from fastrl.arrays.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from fastrl.arrays.paths import (
    history_windows,
    pad_paths,
    path_lengths,
    split_at_ends,
    split_padded,
    split_paths,
    unpad_paths,
)
from fastrl.arrays.probabilities import sample_categorical, sigmoid, softmax
from fastrl.arrays.replay.buffers import PrioritizedReplayBuffer, ReplayBuffer
from fastrl.arrays.replay.path_buffer import PathBuffer
from fastrl.arrays.replay.transitions import TransitionBuffer
from fastrl.arrays.returns import center_advantages, discounted_sums, gae, n_step_returns
from fastrl.arrays.rewards import RewardHandler, RewardStream
from fastrl.arrays.statistics import RewardScaler, RunningStats

__all__ = [
    "ActionBins",
    "ActionNormalizer",
    "ActionRangeNormalizer",
    "GaussianNoise",
    "NoiseTable",
    "OrnsteinUhlenbeckNoise",
    "PathBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RewardHandler",
    "RewardScaler",
    "RewardStream",
    "RunningStats",
    "TransitionBuffer",
    "batching",
    "center_advantages",
    "centered_ranks",
    "discounted_sums",
    "gae",
    "history_windows",
    "integers",
    "n_step_returns",
    "pad_paths",
    "path_lengths",
    "sample_categorical",
    "shapes",
    "sigmoid",
    "softmax",
    "split_at_ends",
    "split_padded",
    "split_paths",
    "unpad_paths",
]

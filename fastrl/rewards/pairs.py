"""Observations and actions as the critic and the recognition model read them."""

import math

import numpy as np
from gymnasium import spaces

from fastrl.arrays import ActionRangeNormalizer, RunningStats
from fastrl.envs.spaces import ActionCodec, ObservationCodec, is_bounded
from fastrl.policies.images import WHITE
from fastrl.rewards.source import Context

ACTION_NORMALIZATIONS = ("range", "standardized", "none")
CLIP = 10.0
MIN_STD = 1e-4


class Pairs:
    """Rows of an observation and an action. Choices are one-hot, and are never scaled. Pixels are divided by 255.

    Each column has running statistics of its own. Actions without bounds are standardised instead of taking a range.
    """

    def __init__(self, context: Context, normalize_observations: bool, action_normalization: str) -> None:
        space = context.action_space
        self._shape = ActionCodec(space).shape
        self._one_hot = None
        self._range = None
        self.sizes = context.observation_size, spaces.flatdim(space)
        standardised = isinstance(space, spaces.Box) and action_normalization != "none"
        if not isinstance(space, spaces.Box):
            self._one_hot = ObservationCodec(space)
        elif action_normalization == "range" and is_bounded(space).all():
            self._range = ActionRangeNormalizer(space.low.ravel(), space.high.ravel())
            standardised = False
        self._standardised = np.repeat([normalize_observations, standardised], self.sizes)
        self.pixels = math.prod(context.image_shape or (0,))
        self._standardised[: self.pixels] = False
        self.stats = RunningStats(sum(self.sizes))

    def rows(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """What `stats` counts, and `scaled` takes."""
        count = len(observations)
        actions = actions.reshape(count, -1)
        if self._one_hot:
            actions = self._one_hot.encode(actions.reshape(count, *self._shape), (count,))
        elif self._range:
            actions = self._range(actions)
        rows = np.concatenate([observations, actions], axis=1, dtype=np.float32)
        rows[:, : self.pixels] /= WHITE
        return rows

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        if not self.stats.count:
            return np.where(self._standardised, 0, rows)
        mean = self.stats.mean.astype(np.float32)
        scale = 1 / np.maximum(self.stats.std, MIN_STD).astype(np.float32)
        with np.errstate(over="ignore"):
            return np.where(self._standardised, ((rows - mean) * scale).clip(-CLIP, CLIP), rows)

"""Observations and actions as the critic and the recognition model read them."""

import numpy as np
from gymnasium import spaces

from fastrl.arrays import ActionRangeNormalizer, RunningStats
from fastrl.envs.spaces import Action, ActionCodec, ActionLeaf, ObservationCodec, is_bounded
from fastrl.policies.readings import STANDARDISED
from fastrl.rewards.source import Context, pixel_scales

ACTION_NORMALIZATIONS = ("range", "standardized", "none")
CLIP = 10.0
MIN_STD = 1e-4


class _ActionPart:
    """One array within an action."""

    def __init__(self, leaf: ActionLeaf, normalization: str) -> None:
        space = leaf.space
        self._leaf = leaf
        self._one_hot = None
        self._range = None
        self.size = spaces.flatdim(space)
        self.is_standardised = isinstance(space, spaces.Box) and normalization != "none"
        if not isinstance(space, spaces.Box):
            self._one_hot = ObservationCodec(space)
        elif normalization == "range" and is_bounded(space).all():
            self._range = ActionRangeNormalizer(space.low.ravel(), space.high.ravel())
            self.is_standardised = False

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """From rows of whole actions."""
        own = actions[:, self._leaf.columns]
        if self._one_hot:
            return self._one_hot.encode(own.reshape(len(own), *self._leaf.shape), (len(own),))
        return self._range(own) if self._range else own


class Pairs:
    """Rows of an observation and an action. Choices are one-hot, and are never scaled. Pixels have the policy's scale.

    Each column has running statistics of its own. Actions without bounds are standardised instead of taking a range.
    """

    def __init__(self, context: Context, normalize_observations: bool, action_normalization: str) -> None:
        self._actions = ActionCodec(context.action_space)
        self._parts = [_ActionPart(leaf, action_normalization) for leaf in self._actions.leaves]
        sizes = [part.size for part in self._parts]
        self.sizes = context.observation_size, sum(sizes)
        standardised = [normalize_observations, *(part.is_standardised for part in self._parts)]
        self._standardised = np.repeat(standardised, [context.observation_size, *sizes])
        scales = pixel_scales(context)
        self.pixels = len(scales)
        self._standardised[: self.pixels] &= scales == STANDARDISED
        self._divisors = np.where(scales == STANDARDISED, 1, scales)
        self.stats = RunningStats(sum(self.sizes))

    def rows(self, observations: np.ndarray, actions: Action) -> np.ndarray:
        """What `stats` counts, and `scaled` takes. The actions are flat rows, or a batch as `Steps` have it."""
        count = len(observations)
        flat = (
            actions.reshape(count, -1) if isinstance(actions, np.ndarray) else self._actions.encode(actions, (count,))
        )
        columns = [part.columns(flat) for part in self._parts]
        rows = np.concatenate([observations, *columns], axis=1, dtype=np.float32)
        rows[:, : self.pixels] /= self._divisors
        return rows

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        if not self.stats.count:
            return np.where(self._standardised, 0, rows)
        mean = self.stats.mean.astype(np.float32)
        scale = 1 / np.maximum(self.stats.std, MIN_STD).astype(np.float32)
        with np.errstate(over="ignore"):
            return np.where(self._standardised, ((rows - mean) * scale).clip(-CLIP, CLIP), rows)

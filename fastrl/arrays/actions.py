"""Maps between what a network gives and what an environment takes."""

import reprlib

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import reductions
from fastrl.arrays import _inputs


class ActionBins:
    """Turns K scores per action dimension into the value of the first best bin.

    `spec` is "uniform:K", or "custom:c0,c1,..." with points that rise from -1 (`low`) to 1 (`high`).
    """

    def __init__(self, spec: str, low: ArrayLike, high: ArrayLike) -> None:
        low, high, self._dtype = _bounds(low, high)
        self._shape = low.shape
        self._values = _between(low.reshape(-1, 1), high.reshape(-1, 1), _bin_shares(spec, low.size))

    @property
    def values(self) -> np.ndarray:
        """Each bin's action value: float64 (A, K), where A is the flattened action size."""
        return self._values.copy()

    def __call__(self, scores: ArrayLike) -> np.ndarray:
        """Actions shaped like the bounds, from scores (..., A * K) or else (..., A, K)."""
        scores = _inputs.floats("scores", scores)
        size, bins = self._values.shape
        if scores.shape[-1:] == (size * bins,):
            leading = scores.shape[:-1]
        elif scores.shape[-2:] == (size, bins):
            leading = scores.shape[:-2]
        else:
            raise ValueError(
                f"scores must have shape (..., {size * bins}) or (..., {size}, {bins}), got {scores.shape}"
            )
        scores = scores.reshape(-1, size, bins)
        actions = np.empty((len(scores), size))
        reductions.best_bins(scores, self._values, actions)
        return actions.astype(self._dtype, copy=False).reshape(leading + self._shape)


class ActionNormalizer:
    """(action - mean) / std. A dimension whose std is 0 gives 0."""

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        self._mean, self._std = _paired(
            mean=_inputs.floats("mean", mean, dtype=np.float64), std=_inputs.non_negative("std", std)
        )

    def __call__(self, actions: ArrayLike) -> np.ndarray:
        actions = _actions(actions, self._mean.shape)
        return _ratio(actions - self._mean, self._std).astype(actions.dtype)

    def unnormalize(self, actions: ArrayLike) -> np.ndarray:
        actions = _actions(actions, self._mean.shape)
        return (actions * self._std + self._mean).astype(actions.dtype)


class ActionRangeNormalizer:
    """Maps [low, high] to [-1, 1] and back, clipped. A dimension with no range gives 0."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self._low, self._high, self._dtype = _bounds(low, high)

    def __call__(self, actions: ArrayLike) -> np.ndarray:
        actions = _actions(actions, self._low.shape)
        low = self._low / 2
        high = self._high / 2
        return np.clip(_ratio(actions - (low + high), high - low), -1, 1).astype(actions.dtype)

    def unnormalize(self, actions: ArrayLike) -> np.ndarray:
        """Actions within the bounds, and in their dtype."""
        unit = np.clip(_actions(actions, self._low.shape).astype(np.float64), -1, 1)
        return _between(self._low, self._high, (unit + 1) / 2).astype(self._dtype)


def _actions(actions: ArrayLike, shape: _inputs.Shape) -> np.ndarray:
    actions = _inputs.floats("actions", actions)
    _inputs.leading_shape("actions", actions, shape)
    return actions


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator != 0)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    # This form hits both bounds exactly and cannot overflow.
    return np.clip(low * (1 - share) + high * share, low, high)


def _paired(**pair: np.ndarray) -> list[np.ndarray]:
    """float64 copies of one shape. A single number stands for every dimension."""
    first, second = pair.values()
    if first.ndim and second.ndim and first.shape != second.shape:
        raise ValueError(f"{' and '.join(pair)} must have one shape, got {first.shape} and {second.shape}")
    return [np.array(array, np.float64, order="C") for array in np.broadcast_arrays(first, second)]


def _bounds(low: ArrayLike, high: ArrayLike) -> tuple[np.ndarray, np.ndarray, type[np.floating]]:
    low = _inputs.floats("low", low)
    high = _inputs.floats("high", high)
    dtype = _inputs.float_type(low, high)
    low, high = _paired(low=low, high=high)
    if not low.size:
        raise ValueError(f"low and high must not be empty, got shape {low.shape}")
    if (low > high).any():
        raise ValueError(f"low must not be above high, got {_inputs.first_of(low, low > high)}")
    return low, high, dtype


def _bin_shares(spec: str, size: int) -> np.ndarray:
    """Where each bin lies, from 0 at the lower bound to 1 at the upper."""
    expected = "spec must be 'uniform:K' with K of 2 or more, or 'custom:-1,...,1' with rising points"
    if not isinstance(spec, str):
        raise TypeError(f"{expected}, got {reprlib.repr(spec)}")
    kind, _, detail = spec.partition(":")
    try:
        count = int(detail) if kind == "uniform" else 0
        points = [float(point) for point in detail.split(",")] if kind == "custom" else []
    except ValueError:
        count = 0
        points = []
    checks.fits_in_memory(f"spec {spec!r:.40}", 32 * size * max(count, len(points)))
    if count >= 2:
        return np.linspace(0, 1, count)
    if points and points[0] == -1 and points[-1] == 1 and (np.diff(points) > 0).all():
        return (np.array(points) + 1) / 2
    raise ValueError(f"{expected}, got {spec!r:.80}")

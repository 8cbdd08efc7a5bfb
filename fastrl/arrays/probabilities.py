"""From scores to probabilities, and from probabilities to choices."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import reductions
from fastrl.arrays import _inputs


def softmax(logits: ArrayLike, *, axis: int = -1, mask: ArrayLike | None = None) -> np.ndarray:
    """Probabilities along `axis`, computed in float64; 0 where `mask` is false or a logit is -inf."""
    logits = _inputs.with_rows("logits", logits)
    axis = checks.integer("axis", axis, -logits.ndim, logits.ndim - 1)
    return _inputs.dense(_softmax(logits, axis, mask) if logits.size else logits.copy(), _inputs.float_type(logits))


def sample_categorical(
    rng: np.random.Generator,
    *,
    logits: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> np.ndarray:
    """One index along the last axis for each row, never one where `mask` is false.

    Give either `logits` or `probabilities`, which are rescaled to add up to 1.
    """
    rng = _inputs.generator(rng)
    if (logits is None) == (probabilities is None):
        raise TypeError(f"expected either logits or probabilities, got {'neither' if logits is None else 'both'}")
    if logits is not None:
        weights = _softmax(_inputs.with_rows("logits", logits), -1, mask)
    else:
        weights = _masked(_inputs.with_rows("probabilities", probabilities), mask, 0)
        weights = _inputs.non_negative("probabilities", weights)
        totals = weights @ np.ones(weights.shape[-1])
        if (wrong := (totals == 0) | (totals == np.inf)).any():
            found = _inputs.first_of(np.asarray(totals), wrong)
            raise ValueError(f"each row's allowed probabilities must have a finite sum above 0, got {found}")
    rows = _rows(weights)
    choices = np.empty(len(rows), np.int64)
    reductions.draw_categories(rows, rng.random(len(rows)), choices)
    return choices.reshape(weights.shape[:-1])


def sigmoid(x: ArrayLike) -> np.ndarray:
    """1 / (1 + exp(-x)), without overflow and accurate in both tails."""
    x = _inputs.floats("x", x)
    small = np.exp(-np.abs(x, dtype=np.float64))
    return (np.where(x >= 0, 1, small) / (1 + small)).astype(x.dtype)


def _softmax(logits: np.ndarray, axis: int, mask: ArrayLike | None) -> np.ndarray:
    result = np.array(_masked(logits, mask, -np.inf).swapaxes(axis, -1), np.float64, order="C")
    failed = reductions.softmax(_rows(result))
    if failed >= 0:
        allowed = _masked(logits, mask, 0)
        _inputs.require_finite("logits", np.where(allowed == -np.inf, 0, allowed))
        raise ValueError(f"logits and mask must allow a choice in every row, but row {failed} has none")
    return result.swapaxes(axis, -1)


def _masked(array: np.ndarray, mask: ArrayLike | None, fill: float) -> np.ndarray:
    if mask is None:
        return array
    mask = _inputs.flags("mask", mask)
    if not mask.ndim or mask.shape != array.shape[-mask.ndim :]:
        raise ValueError(f"mask must have shape {array.shape} or its last axes, got {mask.shape}")
    return np.where(mask, array, fill)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

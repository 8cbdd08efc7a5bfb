"""A policy's input statistics: checking them, and moving them to the rows of another space."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._ext.rollout import Batch
from fastrl.envs.spaces import numeric
from fastrl.networks.spec import InputScaling
from fastrl.policies.actor import Actor
from fastrl.policies.images import Frames, Image, columns_of
from fastrl.policies.inputs import parts_of, spans_of
from fastrl.policies.readings import STANDARDISED

# Values that stay this far below their scale hardly reach the network.
_DIM = 1 / 16


def checked_vector(name: str, values: ArrayLike, size: int) -> np.ndarray:
    """Read-only, finite and float32."""
    array = numeric(name, values)
    if array.shape != (size,):
        raise ValueError(f"{name} has shape {array.shape}, expected ({size},)")
    with np.errstate(over="ignore"):
        vector = frozen(array, np.float32)
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} must be finite in float32, got {array[~np.isfinite(vector)][0]}")
    return vector


def scaling_of(actor: Actor, mean: ArrayLike, std: ArrayLike, clip: float | None) -> tuple[InputScaling, np.ndarray]:
    """With the deviations that it divides by. Pixels keep their own."""
    shift = checked_vector("mean", numeric("mean", mean).ravel(), actor.spec.inputs)
    spread = checked_vector("std", numeric("std", std).ravel(), actor.spec.inputs)
    if actor.images:
        shift, spread = (frozen(each, np.float32) for each in _pixel_statistics(actor.images, shift, spread))
    if spread.min() < 1e-30:
        raise ValueError(f"std must be above 0, got {spread.min()}")
    limit = math.inf if clip is None else checks.real("clip", clip, positive=True)
    return InputScaling(shift, frozen(1 / spread, np.float32), limit), spread


def on_rows_of(
    actor: Actor, std: np.ndarray, space: Space, images: tuple[Image, ...], keys: Sequence[str] | None
) -> tuple[Actor, np.ndarray]:
    """The actor and its deviations for the rows of a space with those images. It sees only the parts `keys`."""
    if actor.extend:
        raise ValueError("an expert cannot be combined with parts of the observation that the policy does not see")
    parts = parts_of(space, images)
    spec = dataclasses.replace(actor.spec, inputs=parts[-1].stop, spans=spans_of(parts_of(space, images, keys), parts))
    moved = dataclasses.replace(actor, spec=spec, frames=Frames.if_needed(space, images), images=images)
    mean = np.zeros(spec.inputs)
    spread = np.ones(spec.inputs)
    mean[spec.columns] = actor.scaling.shift[actor.spec.columns]
    spread[spec.columns] = std[actor.spec.columns]
    scaling, spread = scaling_of(moved, mean, spread, None if math.isinf(actor.scaling.clip) else actor.scaling.clip)
    return dataclasses.replace(moved, scaling=scaling), spread


def _pixel_statistics(images: Sequence[Image], mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With each channel's scale in place of its pixels' statistics. One that has none pools them instead."""
    mean = mean.copy()
    std = std.copy()
    for image, columns in zip(images, columns_of(images), strict=True):
        means, stds = (each[columns].reshape(-1, image.shape[2]) for each in (mean, std))
        shifts = np.zeros_like(image.scales)
        spreads = image.scales.copy()
        if (pooled := image.scales == STANDARDISED).any():
            own_means, own_stds = (each[:, pooled].astype(np.float64) for each in (means, stds))
            shifts[pooled] = own_means.mean(axis=0)
            spreads[pooled] = np.sqrt(own_means.var(axis=0) + np.square(own_stds).mean(axis=0))
        mean[columns] = np.tile(shifts, len(means))
        std[columns] = np.tile(spreads, len(stds))
    return mean, std


def warn_of_unsuited_scales(actor: Actor, first_batch: Batch) -> None:
    """Spaces often declare bounds that their values are far from."""
    clip = actor.scaling.clip
    for image, columns in zip(actor.images, columns_of(actor.images), strict=True):
        if (image.scales == STANDARDISED).any():
            continue
        peaks = np.abs(first_batch.observations[first_batch.valid, columns]).max(axis=0, initial=0)
        reach = (peaks * actor.scaling.scale[columns]).max()
        if 0 < reach < _DIM or reach > clip:
            effect = "which leaves the network little to see" if reach < _DIM else f"and are clipped at {clip:g}"
            warnings.warn(
                f"once scaled, the first values of {image.leaf.name} reach {reach:.2g}, {effect}; set image_scale to"
                " their largest value, or to 'statistics'",
                stacklevel=2,
            )

"""A policy's input statistics: checking them, and moving them to the rows of another space."""

import dataclasses
import math

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl.envs.spaces import numeric
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.policies.images import WHITE, Frames
from fastrl.policies.inputs import parts_of, spans_of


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


def scaling_of(
    spec: NetworkSpec, mean: ArrayLike, std: ArrayLike, clip: float | None
) -> tuple[InputScaling, np.ndarray]:
    """With the deviations that it divides by. Pixels keep their own."""
    shift = checked_vector("mean", numeric("mean", mean).ravel(), spec.inputs)
    spread = checked_vector("std", numeric("std", std).ravel(), spec.inputs)
    if spec.encoder:
        is_pixel = np.arange(spec.inputs) < spec.encoder.pixels
        shift = frozen(np.where(is_pixel, 0, shift), np.float32)
        spread = frozen(np.where(is_pixel, WHITE, spread), np.float32)
    if spread.min() < 1e-30:
        raise ValueError(f"std must be above 0, got {spread.min()}")
    limit = math.inf if clip is None else checks.real("clip", clip, positive=True)
    return InputScaling(shift, frozen(1 / spread, np.float32), limit), spread


def on_rows_of(actor: Actor, std: np.ndarray, space: Space, seen: Space) -> tuple[Actor, np.ndarray]:
    """The actor and its deviations for the rows of a space of which it sees, and scales, only the parts `seen`."""
    if actor.extend:
        raise ValueError("an expert cannot be combined with parts of the observation that the policy does not see")
    frames = None
    image = None
    if encoder := actor.spec.encoder:
        image = encoder.image
        frames = Frames(space, image[:2], actor.frames.count if actor.frames else 1)
    parts = parts_of(space, image)
    spec = dataclasses.replace(actor.spec, inputs=parts[-1].stop, spans=spans_of(parts_of(seen, image), parts))
    mean = np.zeros(spec.inputs)
    spread = np.ones(spec.inputs)
    mean[spec.columns] = actor.scaling.shift[actor.spec.columns]
    spread[spec.columns] = std[actor.spec.columns]
    scaling, spread = scaling_of(spec, mean, spread, None if math.isinf(actor.scaling.clip) else actor.scaling.clip)
    frames = frames if frames and frames.changes_rows else None
    return dataclasses.replace(actor, spec=spec, frames=frames, scaling=scaling), spread

"""From flat observations to a network's inputs: moving, resizing and stacking their images.

Resizing averages areas. Resized uint8 images are rounded to whole numbers. So that a lone 1 among zeros survives that,
an image with a small upper bound is first multiplied by as much as fits in a byte, and so is its scale.

Stacked frames become further channels, oldest first, and an episode's first frame fills the stack. A batch holds the
resized, stacked frames as uint8 if the whole observation is uint8, and otherwise as float32.
"""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl.envs.spaces import Leaf, ObservationCodec
from fastrl.networks.encoder import check_convolutions, smallest_side
from fastrl.policies.readings import WHITE, Reading, as_planes, planes_shape


def check_image_size(name: str, value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(f"{name} must be (height, width), got {reprlib.repr(value)}")
    return checks.integer(f"the height in {name}", value[0], 1), checks.integer(f"the width in {name}", value[1], 1)


def _overlaps(new: int, old: int) -> np.ndarray:
    """How much of each old pixel lies in each new one, in whole numbers that add up to `old` in every row."""
    edges = np.arange(new + 1)[:, None] * old
    old_edges = np.arange(old + 1) * new
    shared = np.minimum(edges[1:], old_edges[1:]) - np.maximum(edges[:-1], old_edges[:-1])
    return shared.clip(0).astype(np.float64)


class Image:
    """One part of an observation, as the network gets it: (height, width, `count` * channels).

    Resizing averages over areas. The `frames` of a part with four axes are channels, and all go from oldest to newest.
    """

    def __init__(self, leaf: Leaf, reading: Reading, size: tuple[int, int] | None, count: int) -> None:
        self.leaf = leaf
        self.reading = reading
        self.count = count
        self.frames, self._colours, height, width = planes_shape(leaf.shape, reading.channels_first)
        self._original = height, width
        self.size = size or self._original
        self.shape = (*self.size, count * self.frames * self._colours)
        self.pixels = math.prod(self.shape)
        checks.fits_in_memory(
            f"image_size={self.size}, frame_stack={count}", 64 * (self.pixels + max(self.size) * max(leaf.shape))
        )
        self.resizers = _overlaps(self.size[0], height), _overlaps(self.size[1], width)
        self.resizes = self.size != self._original
        self.is_moved = reading.channels_first or self.frames > 1
        self.gain = 1.0
        if self.resizes and isinstance(leaf.space, spaces.Box) and leaf.space.dtype == np.uint8:
            # Averages of small values, such as 0 and 1, would not survive their rounding to bytes.
            self.gain = max(WHITE // max(*reading.scales, int(leaf.space.high.max()), 1), 1.0)
        # What each channel is divided by, or STANDARDISED.
        self.scales = (self.gain * np.resize(reading.scales, self.shape[2])).astype(np.float32)

    def newest(self, rows: np.ndarray) -> np.ndarray:
        """From flat observations: (rows, height, width, 1, frames, colours)."""
        planes = as_planes(rows[:, self.leaf.columns], self.leaf.shape, self.reading.channels_first)
        if self.resizes:
            sums = self.resizers[0] @ planes.astype(np.float64, order="C") @ self.resizers[1].T
            planes = sums / math.prod(self._original)
            if self.leaf.space.dtype == np.uint8:
                planes = np.rint(planes if self.gain == 1 else np.minimum(planes * self.gain, WHITE))
            planes = planes.astype(rows.dtype)
        return planes.transpose(0, 3, 4, 1, 2)[:, :, :, None]

    def older(self, pixels: np.ndarray) -> np.ndarray:
        """In the same form, what stays of a stack when a frame is added."""
        return pixels.reshape(len(pixels), *self.size, self.count, self.frames, self._colours)[:, :, :, 1:]


def side_asked_for(convolutions: Any, image_size: object, frame_stack: object, join_after: object) -> int | None:
    """The least height and width of an image under those arguments of a policy. None if they ask for no images."""
    stacks = checks.integer("frame_stack", frame_stack, 1) > 1
    joins = checks.integer("join_after", join_after) > 0
    if convolutions is not None and image_size is None:
        return smallest_side(check_convolutions("convolutions", convolutions))
    return 1 if image_size is not None or stacks or joins else None


def images_of(space: Space, readings: Sequence[Reading], size: object, count: object) -> tuple[Image, ...]:
    """With a policy's image_size and frame_stack."""
    leaves = ObservationCodec(space).leaves
    checked_size = None if size is None else check_image_size("image_size", size)
    checked_count = checks.integer("frame_stack", count, 1)
    return tuple(Image(leaves[reading.part], reading, checked_size, checked_count) for reading in readings)


def columns_of(images: Sequence[Image]) -> list[slice]:
    """Where each lies among a network's inputs."""
    ends = np.cumsum([image.pixels for image in images]).tolist()
    return [slice(end - image.pixels, end) for image, end in zip(images, ends, strict=True)]


class Frames:
    """From flat observations to rows of the images' pixels, followed by the other inputs."""

    def __init__(self, space: Space, images: Sequence[Image]) -> None:
        self._images = images
        self._columns = columns_of(images)
        self.count = images[0].count
        self.pixels = self._columns[-1].stop
        edges = [0, *(edge for image in images for edge in (image.leaf.columns.start, image.leaf.columns.stop))]
        gaps = zip(edges[::2], [*edges[1::2], ObservationCodec(space).size], strict=True)
        self._others = [slice(start, stop) for start, stop in gaps]
        self.inputs = self.pixels + sum(each.stop - each.start for each in self._others)

    @classmethod
    def if_needed(cls, space: Space, images: Sequence[Image]) -> "Frames | None":
        """None where observations already are the network's inputs."""
        places = zip(images, columns_of(images), strict=True)
        is_needed = any(image.is_moved or image.resizes or image.leaf.columns != own for image, own in places)
        return cls(space, images) if is_needed else None

    def _joined(self, stacks: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        pixels = [stack.reshape(len(rows), image.pixels) for stack, image in zip(stacks, self._images, strict=True)]
        return np.ascontiguousarray(np.concatenate([*pixels, *(rows[:, each] for each in self._others)], axis=1))

    def first(self, rows: np.ndarray) -> np.ndarray:
        """The inputs at the start of an episode, where the first frame fills the stack."""
        return self._joined([image.newest(rows).repeat(self.count, axis=3) for image in self._images], rows)

    def following(self, before: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The inputs one step after those `before`, of which only the pixels are read."""
        places = zip(self._images, self._columns, strict=True)
        stacks = [np.concatenate([image.older(before[:, own]), image.newest(rows)], axis=3) for image, own in places]
        return self._joined(stacks, rows)

    def along(self, rows: np.ndarray, follows: np.ndarray) -> np.ndarray:
        """The inputs for whole episodes, whose rows after the first are flagged as `follows`."""
        checks.fits_in_memory(f"{len(rows):,} steps of {self.inputs:,} inputs", 16 * len(rows) * self.inputs)
        inputs = self.first(rows)
        later = np.flatnonzero(follows)
        for _ in range(self.count - 1):  # Each round reaches one frame further back.
            inputs[later] = self.following(inputs[later - 1], rows[later])
        return inputs

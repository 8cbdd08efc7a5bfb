"""Image observations: finding the image, and resizing and stacking it."""

import math
import reprlib

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl.envs.spaces import Leaf, ObservationCodec
from fastrl.networks.encoder import Convolutions, Encoder, check_convolutions

WHITE = 255.0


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


def image_leaves(codec: ObservationCodec) -> list[Leaf]:
    boxes = (leaf for leaf in codec.leaves if isinstance(leaf.space, spaces.Box))
    return [leaf for leaf in boxes if leaf.space.dtype == np.uint8 and len(leaf.shape) in (2, 3)]


def has_one_image(space: Space) -> bool:
    return len(image_leaves(ObservationCodec(space))) == 1


class Frames:
    """From flat observations to rows of (height, width, frames * channels) pixels, followed by the other inputs.

    The image is the observation's one uint8 Box of two or three axes. Of three, the channels are the first if that
    is shorter than the last. Resizing averages over areas. Frames go from oldest to newest.
    """

    def __init__(self, space: Space, size: tuple[int, int] | None, count: int) -> None:
        codec = ObservationCodec(space)
        images = image_leaves(codec)
        if len(images) != 1:
            raise ValueError(
                "convolutions, image_size, frame_stack and join_after need observations with one image"
                f" (a uint8 Box of 2 or 3 axes), but {space} has {len(images)}"
            )
        shape = images[0].shape
        self._columns = images[0].columns
        self._channels_first = len(shape) == 3 and shape[0] < shape[2]
        height, width, self._channels = (*shape[1:], shape[0]) if self._channels_first else (*shape, 1)[:3]
        self._original = (height, width)
        self.size = size or (height, width)
        self.count = count
        self.image = (*self.size, self._channels * count)
        self.pixels = math.prod(self.image)
        self.inputs = self.pixels + codec.size - math.prod(shape)
        checks.fits_in_memory(
            f"image_size={self.size}, frame_stack={count}", 64 * (self.pixels + max(self.size) * max(shape))
        )
        self._resizers = [_overlaps(*pair) for pair in zip(self.size, self._original, strict=True)]
        self.resizes = self.size != self._original
        self.changes_rows = self._channels_first or self._columns.start > 0 or self.resizes or count > 1

    def _frames(self, rows: np.ndarray) -> np.ndarray:
        """(rows, height, width, 1, channels)"""
        pixels = rows[:, self._columns]
        height, width = self._original
        if self._channels_first:
            planes = pixels.reshape(len(rows), self._channels, height, width)
        else:
            planes = pixels.reshape(len(rows), height, width, self._channels).transpose(0, 3, 1, 2)
        if self.resizes:
            sums = self._resizers[0] @ planes.astype(np.float64, order="C") @ self._resizers[1].T
            planes = np.rint(sums / (height * width)).astype(rows.dtype)
        return planes.transpose(0, 2, 3, 1)[:, :, :, None]

    def _joined(self, stacks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        others = rows[:, : self._columns.start], rows[:, self._columns.stop :]
        return np.ascontiguousarray(np.concatenate([stacks.reshape(len(rows), self.pixels), *others], axis=1))

    def first(self, rows: np.ndarray) -> np.ndarray:
        """The inputs at the start of an episode, where the first frame fills the stack."""
        return self._joined(self._frames(rows).repeat(self.count, axis=3), rows)

    def following(self, before: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The inputs one step after those `before`, of which only the pixels are read."""
        stacks = before[:, : self.pixels].reshape(len(rows), *self.size, self.count, self._channels)
        return self._joined(np.concatenate([stacks[:, :, :, 1:], self._frames(rows)], axis=3), rows)

    def along(self, rows: np.ndarray, follows: np.ndarray) -> np.ndarray:
        """The inputs for whole episodes, whose rows after the first are flagged as `follows`."""
        checks.fits_in_memory(f"{len(rows):,} steps of {self.inputs:,} inputs", 16 * len(rows) * self.inputs)
        inputs = self.first(rows)
        later = np.flatnonzero(follows)
        for _ in range(self.count - 1):  # Each round reaches one frame further back.
            inputs[later] = self.following(inputs[later - 1], rows[later])
        return inputs


def image_parts(
    space: Space, convolutions: str | Convolutions | None, image_size: object, frame_stack: object, join_after: object
) -> tuple[Frames | None, Encoder | None]:
    """What a policy's arguments ask for. There are no Frames where observations already are the network's inputs."""
    count = checks.integer("frame_stack", frame_stack, 1)
    depth = checks.integer("join_after", join_after)
    if convolutions is None and image_size is None and count == 1 and depth == 0:
        return None, None
    layers = () if convolutions is None else check_convolutions("convolutions", convolutions)
    frames = Frames(space, None if image_size is None else check_image_size("image_size", image_size), count)
    return frames if frames.changes_rows else None, Encoder(frames.image, layers, depth)

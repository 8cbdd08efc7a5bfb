"""Which parts of an observation are images, where their channels lie, and what their values are divided by.

An image is a Box or a MultiBinary with two to four axes. Without `image_keys`, the images are all the uint8 ones, or
else all those with three or four axes, or else all those with two. A further part is an image too if it has the same
height and width as one of those, such as a depth map beside a camera. So is one with three or four axes that the
convolutions fit. An action mask is passed over unless there is nothing else.

Two axes are the height and the width. Three have the channels at one end. With four, the first axis holds frames, which
become further channels. Without `channel_axis`, two equal neighbours are the height and the width, and failing that the
channels are the shorter end. A warning says how the shape was read unless the channels are clearly the shortest axis.

Each channel is divided by the largest magnitude that its bounds allow, and `normalize_observations` leaves it alone. A
channel without bounds, or with one beyond 65,536, is standardised by one running mean and deviation for all its pixels.
Without `normalize_observations`, such a channel stays as it is.
"""

import contextlib
import dataclasses
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.spaces import Leaf, ObservationCodec

WHITE = 255.0
# The scale of a channel that is standardised by running statistics.
STANDARDISED = 0.0
AN_IMAGE = "a Box or MultiBinary of 2 to 4 axes"
# A bound beyond this is a type's limit rather than the brightest pixel.
_LARGEST_BOUND = 2**16
_AXES = {"first": "first", "last": "last", "0": "first", "-1": "last"}
_MOST_COLOURS = 3

ChannelAxis = str | tuple[str, ...]
ImageScale = float | str | tuple[float | str, ...]
ItemT = TypeVar("ItemT")


class Reading(NamedTuple):
    """How a policy reads one image. Files store it, so that no later rule changes what a policy sees."""

    part: int  # its index among the observation's arrays
    channels_first: bool
    scales: tuple[float, ...]  # one for all channels, or one for each


def _one_or_several(name: str, value: object, check: Callable[[str, Any], ItemT]) -> ItemT | tuple[ItemT, ...]:
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not items:
        return check(name, items)
    checked = tuple(check(name, item) for item in items)
    return checked if len(checked) > 1 else checked[0]


def _axis(name: str, value: object) -> str:
    return _AXES.get(str(value)) or checks.choice(name, value, ("first", "last"))


def _scale(name: str, value: object) -> float | str:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if isinstance(value, str):
        return checks.choice(f"{name}, which may also be a number,", value, ("bounds", "statistics"))
    return checks.real(name, value, 1e-20, 1e20)


def check_channel_axis(name: str, value: object) -> ChannelAxis:
    return _one_or_several(name, value, _axis)


def check_image_scale(name: str, value: object) -> ImageScale:
    return _one_or_several(name, value, _scale)


def check_keys(name: str, value: object) -> tuple[str, ...]:
    listed = (value,) if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(key, str) for key in listed):
        raise TypeError(f"{name} must name one or more parts of a Dict observation, got {reprlib.repr(value)}")
    return tuple(dict.fromkeys(listed))


def name_of(leaf: Leaf) -> str:
    """As settings and users' networks name the part."""
    return "/".join(map(str, leaf.keys)) or "observation"


def as_planes(rows: np.ndarray, shape: tuple[int, ...], channels_first: bool) -> np.ndarray:
    """A view of flat images of that shape, with the axes (rows, frames, channels, height, width)."""
    frames, *others = (1, *shape)[-4:] if len(shape) > 2 else (1, *shape, 1)
    planes = rows.reshape(len(rows), frames, *others)
    return planes if channels_first and len(shape) > 2 else planes.transpose(0, 1, 4, 2, 3)


def planes_shape(shape: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
    """(frames, channels, height, width)"""
    return as_planes(np.empty(0), shape, channels_first).shape[1:]


def _can_be_image(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box | spaces.MultiBinary) and 2 <= len(leaf.shape) <= 4 and 0 not in leaf.shape


def _candidates(leaves: Sequence[Leaf]) -> list[Leaf]:
    able = [leaf for leaf in leaves if _can_be_image(leaf)]
    return [leaf for leaf in able if leaf.keys[:1] != (MASK_KEY,)] or able


def _has_plain_image(leaves: Sequence[Leaf]) -> bool:
    """Whether a part is an image beyond doubt. Floats may as well be a table of objects."""
    return any(
        leaf.space.dtype == np.uint8 or (len(leaf.shape) > 2 and not np.issubdtype(leaf.space.dtype, np.floating))
        for leaf in _candidates(leaves)
    )


def _guessed_first(shape: tuple[int, ...]) -> bool:
    """Whether the channels come first: they lie beside a square, or else at the shorter end."""
    if len(shape) == 2:
        return False
    first, middle, last = shape[-3:]
    return middle == last != first or (first != middle and first < last)


def _is_beyond_doubt(shape: tuple[int, ...]) -> bool:
    frames, channels, height, width = planes_shape(shape, _guessed_first(shape))
    side = min(height, width)
    is_few = channels <= _MOST_COLOURS or 2 * channels <= side
    return len(shape) == 2 or (channels < side and frames <= 2 * side and (height == width or is_few))


def _size_of(leaf: Leaf) -> tuple[int, ...]:
    return planes_shape(leaf.shape, _guessed_first(leaf.shape))[2:]


def _images_among(leaves: Sequence[Leaf], side: int | None) -> list[Leaf]:
    """Those of the surest kind that there is, and others that have their size, or channels and at least that side."""
    candidates = _candidates(leaves)
    of_bytes = [leaf for leaf in candidates if leaf.space.dtype == np.uint8]
    surest = of_bytes or [leaf for leaf in candidates if len(leaf.shape) > 2] or candidates
    sizes = {_size_of(leaf) for leaf in surest}
    fitting = [leaf for leaf in candidates if side and len(leaf.shape) > 2 and min(_size_of(leaf)) >= side]
    return [leaf for leaf in candidates if _size_of(leaf) in sizes or leaf in fitting]


def _scales_of(leaf: Leaf, channels_first: bool, scale: float | str) -> tuple[float, ...]:
    if not isinstance(scale, str):
        return (scale,)
    if scale == "statistics":
        return (STANDARDISED,)
    if not isinstance(leaf.space, spaces.Box):
        return (1.0,)
    bounds = np.abs(np.stack([leaf.space.low, leaf.space.high]).astype(np.float64))
    largest = as_planes(bounds, leaf.shape, channels_first).max(axis=(0, 3, 4)).ravel()
    scales = np.where(largest > _LARGEST_BOUND, STANDARDISED, np.where(largest < 1e-20, 1.0, largest)).tolist()
    return tuple(scales if len(set(scales)) > 1 else scales[:1])


def _for_each(name: str, value: Any, leaves: Sequence[Leaf]) -> Sequence[Any]:
    if not isinstance(value, tuple):
        return [value] * len(leaves)
    if len(value) != len(leaves):
        raise ValueError(f"{name} needs one value, or one for each of {list(map(name_of, leaves))}; got {value}")
    return value


def _warn_of_doubt(leaf: Leaf, channels_first: bool) -> None:
    frames, channels, height, width = planes_shape(leaf.shape, channels_first)
    stack = f"{frames} frames of " if len(leaf.shape) == 4 else ""
    taken, other = ("first", "last") if channels_first else ("last", "first")
    warnings.warn(
        f"{leaf.name} of the shape {leaf.shape} is read as {stack}{channels} channels of {height}x{width};"
        f" confirm that with channel_axis={taken!r}, or pass channel_axis={other!r}",
        stacklevel=2,
    )


def _warn_of_vectors(passed_over: Sequence[Leaf], side: int | None) -> None:
    reason = "the convolutions do not fit it" if side else "its size is not that of the images"
    for name in (leaf.name for leaf in passed_over if len(leaf.shape) > 2):
        warnings.warn(f"{name} is read as a vector, since {reason}; image_keys says which are images", stacklevel=2)


@dataclasses.dataclass(frozen=True)
class ImageChoices:
    """The settings that decide on the readings. None leaves a choice to the spaces."""

    keys: tuple[str, ...] | None = None
    channel_axis: ChannelAxis | None = None
    scale: ImageScale | None = None

    @classmethod
    def checked(cls, keys: object, channel_axis: object, scale: object) -> "ImageChoices":
        return cls(
            None if keys is None else check_keys("image_keys", keys),
            None if channel_axis is None else check_channel_axis("channel_axis", channel_axis),
            None if scale is None else check_image_scale("image_scale", scale),
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def _chosen(self, leaves: list[Leaf], side: int | None, own: int) -> list[Leaf]:
        if self.keys is None:
            return [*_images_among(leaves[:own], side), *_images_among(leaves[own:], side)]
        named = {name_of(leaf): leaf for leaf in leaves}
        chosen = [named[checks.choice("part in image_keys", key, named)] for key in self.keys]
        if wrong := [leaf for leaf in chosen if not _can_be_image(leaf)]:
            raise ValueError(f"image_keys names {name_of(wrong[0])!r}, a {wrong[0].space}, but an image is {AN_IMAGE}")
        return chosen

    def readings(self, space: Space, side: int | None, own: int, settled: int = 0) -> tuple[Reading, ...]:
        """In the order of the parts, of which a policy sees the first `own`. The first `settled` are left out."""
        leaves = ObservationCodec(space).leaves
        chosen = self._chosen(leaves, side, own)
        if not any(leaf in chosen for leaf in leaves[:own]):
            raise ValueError(
                "convolutions and the other settings for images need the policy to see at least one image"
                f" ({AN_IMAGE}), but it has none in {space}"
            )
        axes = _for_each("channel_axis", self.channel_axis, chosen)
        scales = _for_each("image_scale", self.scale or "bounds", chosen)
        if self.channel_axis and not settled and all(len(leaf.shape) == 2 for leaf in chosen):
            warnings.warn("channel_axis does nothing without an image of three or four axes", stacklevel=2)
        readings = []
        for leaf, axis, scale in zip(chosen, axes, scales, strict=True):
            if (part := leaves.index(leaf)) < settled:
                continue
            first = len(leaf.shape) > 2 and (axis == "first" if axis else _guessed_first(leaf.shape))
            if not axis and not _is_beyond_doubt(leaf.shape):
                _warn_of_doubt(leaf, first)
            readings.append(Reading(part, first, _scales_of(leaf, first, scale)))
        if self.keys is None:
            _warn_of_vectors([leaf for leaf in _candidates(leaves[settled:]) if leaf not in chosen], side)
        return tuple(sorted(readings))


def _checked_readings(leaves: Sequence[Leaf], stored: Sequence[Sequence[Any]]) -> tuple[Reading, ...]:
    """From a file."""
    readings: list[Reading] = []
    for index, first, scales in stored:
        part = checks.integer("an image's part", index, readings[-1].part + 1 if readings else 0, len(leaves) - 1)
        leaf = leaves[part]
        if not _can_be_image(leaf):
            raise ValueError(f"{leaf.name} is to be an image, which is {AN_IMAGE}, but it is a {leaf.space}")
        frames, channels, _, _ = planes_shape(leaf.shape, checks.boolean("an image's channels_first", first))
        if len(scales) not in (1, frames * channels):
            raise ValueError(f"{leaf.name} has {frames * channels} channels, but {len(scales)} scales")
        checked = tuple(checks.real("an image's scale", scale, 0, 1e20) for scale in scales)
        readings.append(Reading(part, bool(first), checked))
    return tuple(readings)


def readings_for(
    space: Space,
    choices: ImageChoices,
    side: int | None,
    has_network: bool,
    known: Sequence[Sequence[Any]] | None,
    own: int | None = None,
) -> tuple[Reading, ...]:
    """Those of a policy that sees the first `own` parts, and then any of a critic that sees more.

    Those that are `known` from a trained policy stay. Otherwise there are none unless a setting is among the `choices`
    or asks for images of at least some `side`, or the policy has a network of the user's own.
    """
    leaves = ObservationCodec(space).leaves
    seen = leaves[:own]
    if known:
        further = choices.readings(space, side, len(seen), settled=len(seen)) if len(seen) < len(leaves) else ()
        return *_checked_readings(seen, known), *further
    if side or choices or (has_network and known is None and _has_plain_image(seen)):
        return choices.readings(space, side, len(seen))
    return ()


def first_release_readings(space: Space) -> tuple[Reading, ...]:
    """Of an image policy whose file names none: its uint8 Box, with the channels at the shorter end."""
    return tuple(
        Reading(part, len(leaf.shape) == 3 and leaf.shape[0] < leaf.shape[2], (WHITE,))
        for part, leaf in enumerate(ObservationCodec(space).leaves)
        if _can_be_image(leaf) and leaf.space.dtype == np.uint8 and len(leaf.shape) < 4
    )

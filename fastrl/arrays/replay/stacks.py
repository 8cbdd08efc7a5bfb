"""Where a buffer's fields hold stacks of frames: the argument `frames`."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl.arrays import _inputs
from fastrl.arrays.replay.schema import Field

# For each field its axis of frames or, where only parts of it are images, the (start, shape, axis) of each.
Frames = Mapping[str, int | Sequence[tuple[int, Sequence[int], int]]]
# Below these sizes, numbers and places in a pool cost about what sharing saves.
LEAST_PLANE = 32
LEAST_IMAGE_BYTES = 192


class Stack(NamedTuple):
    """An image among a field's flattened values, with its frames along the `axis` of its `shape`."""

    start: int
    shape: _inputs.Shape
    axis: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def frame_size(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis]

    @property
    def planes(self) -> tuple[int, int, int]:
        """Its shape as (groups, pixels, depth). A plane has one group and depth, and a frame is made of planes."""
        before = math.prod(self.shape[: self.axis])
        count = self.shape[self.axis]
        after = math.prod(self.shape[self.axis + 1 :])
        return (before * count, after, 1) if after >= before else (1, before, count * after)


def likely_stack(start: int, shape: _inputs.Shape) -> Stack:
    """For an image of which only the shape is known. A wrong guess costs memory, and changes no value.

    The picture is a square of neighbouring axes, or else the largest pair of them. Frames come before or after it.
    """
    if len(shape) == 2:
        has_flat_frames = shape[1] >= 8 * shape[0]
        return Stack(start, shape if has_flat_frames else (1, *shape), 0)
    pairs = [(height == width and height * width >= LEAST_PLANE, height * width) for height, width in pairwise(shape)]
    return Stack(start, shape, 2 if pairs[0] > max(pairs[1:]) else 0)


def worth_sharing(stacks: Iterable[Stack], dtype: DTypeLike) -> list[Stack]:
    """Those that take less memory in a pool than in a field of that type. One with tiny planes counts as one frame."""
    itemsize = np.dtype(dtype).itemsize
    chosen = []
    for stack in stacks:
        size = stack.stop - stack.start
        shared = stack if stack.planes[1] >= LEAST_PLANE else Stack(stack.start, (1, size), 0)
        if size * itemsize >= LEAST_IMAGE_BYTES and shared.frame_size < size * itemsize:
            chosen.append(shared)
    return chosen


def parse_frames(frames: object, fields: Mapping[str, Field]) -> dict[str, list[Stack]]:
    if frames is None:
        return {}
    if not isinstance(frames, Mapping):
        raise TypeError(f"frames must be a dict of field name: axis, got {reprlib.repr(frames)}")
    for name in frames:
        checks.choice("field in frames", name, fields)
    parsed = {name: _parse_stacks(name, frames[name], field) for name, field in fields.items() if name in frames}
    return {name: stacks for name, stacks in parsed.items() if stacks}


def _parse_stacks(name: str, given: object, field: Field) -> list[Stack]:
    what = f"frames[{name!r:.60}]"
    entries = given if isinstance(given, list | tuple) else [(0, field.shape, given)]
    stacks = [_parse_stack(what, entry) for entry in entries]
    if stacks and field.dtype not in (np.uint8, np.float32):
        raise TypeError(f"{what} needs a field of uint8 or float32, got {field.dtype}")
    size = math.prod(field.shape)
    for stack, limit in zip(stacks, [*(stack.start for stack in stacks[1:]), size], strict=False):
        if stack.stop > limit:
            raise ValueError(
                f"{what} must be images that follow each other within the field's {size:,} values,"
                f" got {reprlib.repr(given)}"
            )
    return stacks


def _parse_stack(what: str, entry: Any) -> Stack:
    if not isinstance(entry, list | tuple) or len(entry) != 3:
        raise TypeError(f"{what} must be an axis or a list of (start, shape, axis), got {reprlib.repr(entry)} in it")
    start = checks.integer(f"the start in {what}", entry[0])
    shape = _inputs.shape_of(f"the shape in {what}", entry[1], 1)
    if len(shape) < 2:
        raise ValueError(f"{what} needs an image of at least 2 axes, got the shape {shape}")
    axis = checks.integer(f"the axis in {what}", entry[2], -len(shape), len(shape) - 1)
    return Stack(start, shape, axis % len(shape))


def describe(stacks: Mapping[str, Sequence[Stack]]) -> dict[str, list[list[object]]]:
    return {name: [[start, list(shape), axis] for start, shape, axis in each] for name, each in stacks.items()}

"""Arrays as strided windows on buffers, so that slicing, transposing and broadcasting cost nothing."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastrl.graphs.player.kernel.codes import BLOCK

Shape = tuple[int, ...]
# From this width on, the rows of a matrix fill vectors well enough.
_WIDE = 48


class Role(enum.Enum):
    CONSTANT = enum.auto()
    FIXED = enum.auto()  # an argument or an output of the step
    TEMPORARY = enum.auto()
    REGISTER = enum.auto()  # never leaves the map that computes it


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int
    role: Role
    pitch: int  # the length of its contiguous rows
    values: np.ndarray | None = None  # of a constant


class View(NamedTuple):
    """An axis of length 1 has the stride 0, so that views of the same floats are equal."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_size(self) -> int:
        return math.prod(length for length, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def number(self) -> float | None:
        """The value of all elements, if it is known."""
        values = self.buffer.values
        return float(values[self.offset]) if values is not None and not any(self.strides) else None

    def picked(self, axes: Sequence[int | None]) -> "View":
        """Those axes in that order, with a new one for each None. An axis that is left out stays at its first index."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return View(self.buffer, self.offset, shape, strides)

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        stride = self.strides[axis]
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * step if length > 1 else 0, *self.strides[axis + 1 :])
        return View(self.buffer, self.offset + start * stride, shape, strides)

    def broadcast(self, shape: Shape) -> "View":
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def unbroadcast(self) -> "View":
        shape = tuple([length if stride else 1 for length, stride in zip(self.shape, self.strides, strict=True)])
        return View(self.buffer, self.offset, shape, self.strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if that takes a copy."""
        runs: list[tuple[int, int]] = []  # the length and the stride of evenly spaced stretches, innermost last
        for length, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == length * stride:
                runs[-1] = runs[-1][0] * length, stride
            elif length > 1:
                runs.append((length, stride))
        strides = [0] * len(shape)
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1:
                length, strides[axis] = runs.pop()
                if length % shape[axis]:
                    return None
                if length > shape[axis]:
                    runs.append((length // shape[axis], strides[axis] * shape[axis]))
        return View(self.buffer, self.offset, shape, tuple(strides))


class Box(NamedTuple):
    """Bounds on where a view lies: in the whole buffer, and within the buffer's rows."""

    low: int
    high: int
    left: int
    right: int

    @classmethod
    def around(cls, view: View) -> "Box":
        pitch = view.buffer.pitch
        low = high = view.offset
        left = right = view.offset % pitch
        for length, stride in zip(view.shape, view.strides, strict=True):
            reach = (length - 1) * stride
            low += min(reach, 0)
            high += max(reach, 0)
            if stride % pitch:
                left += min(reach, 0)
                right += max(reach, 0)
        return cls(low, high, left, right) if left >= 0 and right < pitch else cls(low, high, 0, pitch - 1)

    def overlaps(self, other: "Box") -> bool:
        return (
            self.low <= other.high and other.low <= self.high and self.left <= other.right and other.left <= self.right
        )

    def union(self, other: "Box") -> "Box":
        low = min(self.low, other.low)
        return Box(low, max(self.high, other.high), min(self.left, other.left), max(self.right, other.right))


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1]


def best_order(shape: Shape) -> list[int]:
    """The long axes from outermost to contiguous. Narrow arrays lie by columns, so that their rows fill the vectors."""
    axes = long_axes(shape)
    if len(axes) > 1:
        rows = shape[axes[0]]
        width = shape[axes[-1]]
        if width < _WIDE and width * math.ceil(rows / BLOCK) < rows:
            return [*axes[1:], axes[0]]
    return axes


def allocate(shape: Shape, order: Sequence[int], role: Role = Role.TEMPORARY) -> View:
    """A view of a new buffer, in which the axes lie in that order."""
    strides = [0] * len(shape)
    size = 1
    order = [axis for axis in order if shape[axis] > 1]
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
    return View(Buffer(size, role, shape[order[-1]] if order else 1), 0, shape, tuple(strides))

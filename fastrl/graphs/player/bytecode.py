"""A lowered step as plain data."""

import math
from typing import NamedTuple

import numpy as np


class Place(NamedTuple):
    """Where an array lies in the arena, in C order."""

    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Places(NamedTuple):
    """The leaves of a step's arguments and results. A step overwrites the state, and leaves the other inputs alone."""

    state: tuple[Place, ...]
    batch: tuple[Place, ...]
    scalars: tuple[Place, ...]
    outputs: dict[str, Place]


class Bytecode(NamedTuple):
    """`kernel.codes` describes the three tables."""

    instructions: np.ndarray
    operands: np.ndarray
    tasks: np.ndarray
    constants: np.ndarray  # the first floats of the arena
    arena_size: int
    places: Places
    nanoseconds: int  # an estimate for one step on one thread

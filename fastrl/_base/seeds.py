"""Independent random streams, all derived from one seed."""

import zlib

import numpy as np

from fastrl._base import checks


def check_seed(seed: object) -> int:
    return checks.integer("seed", seed)


def generator(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """A generator that shares nothing with those of other purposes and indices."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), index)))


def streams(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Fresh states for the kernels' random streams. The first k do not depend on how many are drawn."""
    return rng.bit_generator.random_raw(shape)

"""The array work of evolution strategies (arXiv 1703.03864)."""

import functools
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import reductions
from fastrl.arrays import _inputs
from fastrl.arrays._shared_memory import shared_block

_CHUNK = 2**18
_open_tables: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


class NoiseTable:
    """`size` standard normal float32 numbers, of which each slice is a perturbation.

    Tables of one size and seed share their memory, across processes too, and pickle as those two numbers.
    The memory is a mapped file in /dev/shm, or else in the temporary folder, which the user's last process removes.
    On Windows, or where neither place is writable, each process holds its own copy of the same numbers.
    """

    def __init__(self, size: int, *, seed: int = 0) -> None:
        size = checks.integer("size", size, 1)
        self._seed = checks.integer("seed", seed)
        checks.fits_in_memory(f"a noise table of size {size:,}", 4 * size)
        self._noise = _table(size, self._seed)

    @property
    def size(self) -> int:
        return len(self._noise)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def noise(self) -> np.ndarray:
        """The whole table, read-only."""
        return self._noise[:]

    def get(self, offset: int, n: int) -> np.ndarray:
        """A read-only view of `n` numbers."""
        n = checks.integer("n", n, 0, self.size)
        offset = checks.integer("offset", offset, 0, self.size - n)
        return self._noise[offset : offset + n]

    def sample_offsets(self, rng: np.random.Generator, count: int, n: int) -> np.ndarray:
        """`count` uniform offsets at which a slice of length `n` fits."""
        count = checks.integer("count", count)
        checks.fits_in_memory(f"count {count:,}", 8 * count)
        last = self.size - checks.integer("n", n, 0, self.size)
        return _inputs.generator(rng).integers(last, size=count, endpoint=True)

    def weighted_sum(self, offsets: ArrayLike, weights: ArrayLike, n: int) -> np.ndarray:
        """The sum of weights[i] * get(offsets[i], n), added up in float64 and returned as float32."""
        n = checks.integer("n", n, 0, self.size)
        offsets = _inputs.integers("offsets", offsets, 0, self.size - n, ndim=1)
        weights = _inputs.floats("weights", weights, offsets.shape, np.float64)
        total = np.zeros(n)
        reductions.weighted_slices(self._noise, offsets, weights, total)
        with np.errstate(over="ignore"):
            return _inputs.floats("the weighted sum", total, dtype=np.float32)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(NoiseTable, seed=self._seed), (self.size,)

    def __repr__(self) -> str:
        return f"NoiseTable({self.size}, seed={self._seed})"


def centered_ranks(x: ArrayLike) -> np.ndarray:
    """Ranks among all entries of `x`, spread over [-0.5, 0.5]. Ties share their average rank."""
    x = _inputs.numeric("x", x)
    _inputs.require_finite("x", x)
    _, group, sizes = np.unique(x, return_inverse=True, return_counts=True)
    twice_from_middle = 2 * np.cumsum(sizes) - sizes - x.size
    ranks = twice_from_middle / (2 * max(x.size - 1, 1))
    return ranks.astype(_inputs.float_type(x))[group].reshape(x.shape)


def _table(size: int, seed: int) -> np.ndarray:
    # NumPy does not promise the same normal numbers in every version.
    name = f"noise-{size}-{seed}-numpy{np.__version__}"
    table = _open_tables.get(name)
    if table is None:
        block = shared_block(name, 4 * size, functools.partial(_chunks, size, seed))
        memory = block or _inputs.seeded(seed).standard_normal(size, np.float32).data.toreadonly()
        table = _open_tables[name] = np.frombuffer(memory, np.float32)
    return table


def _chunks(size: int, seed: int) -> Iterator[memoryview]:
    rng = _inputs.seeded(seed)
    for start in range(0, size, _CHUNK):
        yield rng.standard_normal(min(_CHUNK, size - start), np.float32).data

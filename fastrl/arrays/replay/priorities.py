"""Proportional prioritised sampling (arXiv 1511.05952) over the rows of a ring."""

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros
from fastrl._ext.sum_tree import SumTree, level_starts
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys

MAX_PRIORITY = 1e200  # Sums of any number of these stay finite.
BYTES_PER_ROW = 11


class Priorities:
    """A row's mass is its priority to the power alpha. New rows get the largest mass so far."""

    def __init__(self, capacity: int, alpha: float) -> None:
        sums, minima, length = level_starts(capacity)
        nodes = aligned_zeros((length,), np.float64)
        self.tree = SumTree(nodes, np.array(sums, np.int64), np.array(minima, np.int64))
        self._masses = nodes[:capacity]
        self._alpha = alpha
        self._largest = 1.0

    def admit(self, added: int, count: int) -> None:
        """`count` rows have followed the first `added` into the ring."""
        capacity = len(self._masses)
        start = added % capacity
        stop = start + min(count, capacity)
        self.tree.fill(start, min(stop, capacity), self._largest)
        if stop > capacity:
            self.tree.fill(0, stop - capacity, self._largest)

    def draw(self, rng: np.random.Generator, count: int, n: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """`count` indices and importance weights, in minibatches of `n` that are each stratified."""
        if self.tree.total == 0:
            raise ValueError("cannot sample: every priority is 0; expected at least one above it")
        indices = np.empty(count, np.int64)
        weights = np.empty(count, np.float32)
        self.tree.draw(rng.random(count), n, beta, indices, weights)
        return indices, weights

    def update(self, indices: ArrayLike, priorities: ArrayLike, size: int) -> None:
        indices = _inputs.integers("indices", indices, 0, size - 1)
        masses = _bounded("priorities", priorities, indices.shape) ** self._alpha
        self._largest = max(self._largest, self.tree.update(indices.reshape(-1), masses))

    def refresh_largest(self, size: int) -> None:
        self._largest = float(self._masses[:size].max(initial=1.0))

    def state_dict(self, size: int) -> State:
        return {"masses": self._masses[:size].copy(), "largest": self._largest}

    def restored(self, state: State, size: int, capacity: int) -> "Priorities":
        require_keys("state's priorities", state, ("masses", "largest"))
        masses = _bounded("state's masses", state["masses"], (size,))
        other = Priorities(capacity, self._alpha)
        other._largest = checks.real("state's largest mass", state["largest"], 1, MAX_PRIORITY)
        other.tree.update(np.arange(size, dtype=np.int64), masses)
        return other


def _bounded(name: str, values: ArrayLike, shape: _inputs.Shape) -> np.ndarray:
    """A flat copy, which no other thread can change after the check."""
    array = np.array(_inputs.numeric(name, values, shape), np.float64, order="C")
    fine = (array >= 0) & (array <= MAX_PRIORITY)
    if np.count_nonzero(fine) < array.size:
        _inputs.require_finite(name, array)
        raise ValueError(f"{name} must be from 0 to {MAX_PRIORITY:g}, got {_inputs.first_of(array, ~fine)}")
    return array.reshape(-1)

"""From the scores of mirrored perturbations to the next center: the step that ES and ESOptimizer share."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import setting
from fastrl.arrays import NoiseTable, centered_ranks


def _standardized(scores: np.ndarray) -> np.ndarray:
    scaled = scores / (np.abs(scores).max() or 1.0)  # Squares of large scores would overflow.
    return scaled / (scaled.std() or 1.0)


TRANSFORMS = {
    "centered_rank": centered_ranks,
    "standardized": _standardized,
    # These two are given sums of the rewards' signs.
    "sign": np.asarray,
    "centered_sign_rank": centered_ranks,
}
SIGN_TRANSFORMS = ("sign", "centered_sign_rank")


def _check_population(name: str, value: Any) -> int:
    population = checks.integer(name, value, 2)
    if population % 2:
        raise ValueError(f"{name} must be even, since members come in mirrored pairs; got {population}")
    return population


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSettings:
    population: int = setting(128, _check_population, "Members of a generation, in mirrored pairs.")
    return_transform: str = setting(
        "centered_rank", s.one_of(TRANSFORMS), "centered_rank, standardized, sign or centered_sign_rank."
    )
    top_directions: int | None = setting(
        None, s.optional(s.count), "Use only this many pairs: those whose better member is best."
    )
    optimizer: str = setting("adam", s.one_of(("adam", "sgd")), "adam or sgd.")
    momentum: float = setting(
        0.9, functools.partial(checks.real, minimum=0, maximum=0.9999), "Decay of the gradients' running mean."
    )
    weight_decay: float = setting(0.005, s.non_negative, "Coefficient of the L2 penalty on the weights.")
    noise_table_size: int = setting(25_000_000, s.count, "Numbers in the shared noise table.")
    noise_table_seed: int = setting(0, checks.integer, "The table's own seed; runs that agree on it share it.")


class Search:
    def __init__(self, chosen: SearchSettings, size: int) -> None:
        if chosen.noise_table_size <= size:
            raise ValueError(f"noise_table_size must exceed the {size:,} weights, got {chosen.noise_table_size:,}")
        if (chosen.top_directions or 0) > chosen.population // 2:
            raise ValueError(
                f"top_directions must be at most the {chosen.population // 2} pairs, got {chosen.top_directions}"
            )
        checks.fits_in_memory(f"population={chosen.population}", 128 * chosen.population)
        self._chosen, self._size = chosen, size
        self.table = NoiseTable(chosen.noise_table_size, seed=chosen.noise_table_seed)

    def initial_moments(self) -> Tree:
        return {"mean": np.zeros(self._size), "square": np.zeros(self._size)}

    def gradient(self, offsets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Uphill. Each offset has two scores in a row: for adding its noise, and for subtracting it."""
        pairs = scores.astype(np.float64).reshape(-1, 2)
        if top := self._chosen.top_directions:
            kept = np.argsort(-pairs.max(axis=1), kind="stable")[:top]
            offsets, pairs = offsets[kept], pairs[kept]
        utilities = TRANSFORMS[self._chosen.return_transform](pairs)  # type: ignore[operator]
        return self.table.weighted_sum(offsets, utilities[:, 0] - utilities[:, 1], self._size) / pairs.size

    @np.errstate(over="ignore", invalid="ignore")
    def climb(
        self, center: np.ndarray, gradient: np.ndarray, moments: Tree, number: int, rate: float
    ) -> tuple[np.ndarray, Tree]:
        """The center and the moments after step `number`, counted from 1."""
        momentum, slope = self._chosen.momentum, self._chosen.weight_decay * center.astype(np.float64) - gradient
        step = mean = momentum * moments["mean"] + (1 - momentum) * slope
        square = moments["square"]
        if self._chosen.optimizer == "adam":
            square = 0.999 * square + 0.001 * slope**2
            step = math.sqrt(1 - 0.999**number) / (1 - momentum**number) * mean / (np.sqrt(square) + 1e-8)
        return (center - rate * step).astype(center.dtype), {"mean": mean, "square": square}

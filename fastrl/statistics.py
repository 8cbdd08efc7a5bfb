"""Summaries of many runs' scores, after Agarwal et al. (2021), arXiv 2108.13264."""

import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks, seeds
from fastrl._base.values import as_array

__all__ = ["improvement", "improvement_interval", "interval", "iqm"]

Scores = ArrayLike | Mapping[Any, ArrayLike]
MAX_RESAMPLES = 10_000_000
_COUNTS_AT_ONCE = 2**18


class _Tally(NamedTuple):
    """One task's runs. Resampling changes only the counts, so scores are sorted once."""

    values: np.ndarray  # the distinct scores, rising
    counts: np.ndarray  # how many runs have each, with a row for each resample
    runs: int

    def resampled(self, rng: np.random.Generator, rows: int) -> "_Tally":
        return self._replace(counts=rng.multinomial(self.runs, self.counts[0] / self.runs, rows))


def iqm(scores: Scores) -> float:
    """The interquartile mean: of all n scores together, the mean without the n // 4 lowest and the n // 4 highest.

    `scores` has a row for each run and a column for each task, and its tasks must share one scale. A flat list is the
    runs of one task. A dict from tasks to lists allows unequal numbers of runs; every task then weighs the same.
    """
    return float(_iqms(list(_tallies("scores", scores).values()))[0])


def interval(
    scores: Scores, *, confidence: float = 0.95, resamples: int = 50_000, seed: int = 0
) -> tuple[float, float]:
    """The (low, high) confidence interval of `iqm(scores)`, from a bootstrap that resamples runs within each task.

    Every task needs at least two runs. With fewer than about ten runs, a bootstrap interval tends to be too narrow:
    for normal scores on one task, a 95% interval holds the true value about half the time with two runs, and about
    three times in four with three.
    """
    tasks = _tallies("scores", scores, least=2)
    return _bootstrap(_iqms, list(tasks.values()), confidence, resamples, seed)


def improvement(x: Scores, y: Scores) -> float:
    """The probability that a run of `x` scores more than a run of `y` on the same task, averaged over the tasks.

    A tie counts as a half. Both are given as for `iqm`, but may differ in their numbers of runs and need no scaling.
    """
    return float(_improvements(_paired(x, y, least=1))[0])


def improvement_interval(
    x: Scores, y: Scores, *, confidence: float = 0.95, resamples: int = 2_000, seed: int = 0
) -> tuple[float, float]:
    """As `interval`, for `improvement(x, y)`. The runs of `x` and `y` are resampled independently."""
    return _bootstrap(_improvements, _paired(x, y, least=2), confidence, resamples, seed)


def _numbers(name: str, value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; give a dict from each task to the scores that it has")
    if (array := as_array(value)) is None:
        raise TypeError(
            f"{name} must be an array of numbers, or for unequal numbers of runs a dict from tasks to lists;"
            f" got {reprlib.repr(value)}"
        )
    return array.astype(np.float64)


def _runs_by_task(name: str, scores: Scores) -> dict[Hashable, np.ndarray]:
    if isinstance(scores, Mapping):
        return {task: _numbers(f"{name}[{task!r}]", runs) for task, runs in scores.items()}
    matrix = _numbers(name, scores)
    if matrix.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {matrix.shape}, expected (runs, tasks) or (runs,)")
    return dict(enumerate(np.atleast_2d(matrix.T)))


def _tallies(name: str, scores: Scores, least: int = 1) -> dict[Hashable, _Tally]:
    tallies = {}
    for task, runs in _runs_by_task(name, scores).items():
        where = f"task {task!r} of {name}"
        if runs.ndim != 1:
            raise ValueError(f"{where} has shape {runs.shape}, expected a list with a score for each run")
        if not len(runs):
            raise ValueError(f"{where} has no runs")
        if len(runs) < least:
            raise ValueError(f"an interval needs at least {least} runs of each task, but {where} has {len(runs)}")
        if not (finite := np.isfinite(runs)).all():
            raise ValueError(f"scores must be finite, but run {finite.argmin()} in {where} is {runs[finite.argmin()]}")
        values, counts = np.unique(runs, return_counts=True)
        tallies[task] = _Tally(values, counts[None], len(runs))
    if not tallies:
        raise ValueError(f"{name} has no tasks")
    return tallies


def _paired(x: Scores, y: Scores, least: int) -> list[_Tally]:
    """Task after task, that of `x` and then that of `y`."""
    first = _tallies("x", x, least)
    second = _tallies("y", y, least)
    if first.keys() != second.keys():
        tasks = f"{reprlib.repr(list(first))} and {reprlib.repr(list(second))}"
        raise ValueError(f"x and y must have the same tasks, got {tasks}")
    return [tally for task in first for tally in (first[task], second[task])]


def _iqms(tasks: Sequence[_Tally]) -> np.ndarray:
    """One for each row of counts. A run's weight is 1 where all tasks have equally many."""
    total = sum(task.runs for task in tasks)
    values = np.concatenate([task.values for task in tasks])
    weights = np.hstack([task.counts * (total / (len(tasks) * task.runs)) for task in tasks])
    order = np.argsort(values, kind="stable")
    dropped = total // 4
    edges = weights[:, order].cumsum(axis=1).clip(dropped, total - dropped)
    kept = np.diff(edges, axis=1, prepend=dropped)
    return np.average(np.broadcast_to(values[order], kept.shape), axis=1, weights=kept)


def _improvements(pairs: Sequence[_Tally]) -> np.ndarray:
    shares = []
    for x, y in zip(pairs[::2], pairs[1::2], strict=True):
        running = np.pad(y.counts.cumsum(axis=1), ((0, 0), (1, 0)))
        lower = running[:, np.searchsorted(y.values, x.values, "left")]
        lower_or_equal = running[:, np.searchsorted(y.values, x.values, "right")]
        shares.append((x.counts * (lower + lower_or_equal)).sum(axis=1) / (2 * x.runs * y.runs))
    return np.mean(shares, axis=0)


def _bootstrap(
    statistic: Callable[[Sequence[_Tally]], np.ndarray],
    tallies: Sequence[_Tally],
    confidence: float,
    resamples: int,
    seed: int,
) -> tuple[float, float]:
    confidence = checks.real("confidence", confidence)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95; got {confidence:g}")
    resamples = checks.integer("resamples", resamples, 2, MAX_RESAMPLES)
    rng = seeds.generator(seeds.check_seed(seed), "bootstrap")
    at_once = max(1, _COUNTS_AT_ONCE // sum(len(tally.values) for tally in tallies))
    estimates = []
    for done in range(0, resamples, at_once):
        rows = min(at_once, resamples - done)
        estimates.append(statistic([tally.resampled(rng, rows) for tally in tallies]))
    low, high = np.quantile(np.concatenate(estimates), [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)

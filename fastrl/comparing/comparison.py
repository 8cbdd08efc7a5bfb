"""From each run's score to the figures that compare the methods."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastrl import statistics
from fastrl.comparing.methods import BY_FOLDER, Method, listed
from fastrl.comparing.stored_runs import StoredRun

# With fewer runs of a task than this, a bootstrap interval is clearly too narrow.
_ENOUGH_RUNS = 10
ByTask = dict[str, list[float]]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None if some task has only one run

    @property
    def has_width(self) -> bool:
        return self.interval is not None and not math.isclose(*self.interval, rel_tol=1e-12)


class Scale(NamedTuple):
    """The scores of a task that count as 0 and as 1."""

    low: float
    high: float
    is_given: bool

    def applied(self, scores: Sequence[float]) -> list[float]:
        if self.low == self.high:  # All runs tie.
            return [0.5] * len(scores)
        return [(score - self.low) / (self.high - self.low) for score in scores]


class Improvement(NamedTuple):
    method: str
    over: str
    tasks: list[str]  # those that both have
    probability: Estimate


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Methods go by their names."""

    measure: str  # what a run's score is, in words
    methods: Sequence[Method]
    scores: Mapping[StoredRun, float]
    by_task: dict[str, dict[str, Estimate]]  # of the scores as they are, for each method that has the task
    scales: dict[str, Scale]  # of the tasks that `overall` covers
    overall: dict[str, Estimate]  # of scaled scores; empty where `by_task` says all that can be said
    improvements: list[Improvement]


def _iqm(scores: ByTask, seed: int) -> Estimate:
    has_enough = all(len(runs) > 1 for runs in scores.values())
    return Estimate(statistics.iqm(scores), statistics.interval(scores, seed=seed) if has_enough else None)


def _improvements(scores: dict[str, ByTask], seed: int) -> list[Improvement]:
    found = []
    for first, second in itertools.combinations(scores, 2):
        if tasks := [task for task in scores[first] if task in scores[second]]:
            x = {task: scores[first][task] for task in tasks}
            y = {task: scores[second][task] for task in tasks}
            has_enough = all(len(runs) > 1 for runs in (*x.values(), *y.values()))
            bounds = statistics.improvement_interval(x, y, seed=seed) if has_enough else None
            found.append(Improvement(first, second, tasks, Estimate(statistics.improvement(x, y), bounds)))
    return found


def _shared_tasks(scores: dict[str, ByTask], tasks: Sequence[str]) -> list[str]:
    """Methods that are summed over different tasks could not be compared."""
    shared = [task for task in tasks if all(task in own for own in scores.values())]
    if lacking := listed(task for task in tasks if task not in shared):
        covered = "covers only the tasks that all methods have" if len(shared) > 1 else "is left out"
        remedy = "" if shared else f"; if these are not the methods you meant, {BY_FOLDER}"
        warnings.warn(f"the summary over tasks {covered}, since some method lacks {lacking}{remedy}", stacklevel=2)
    return shared


def _scales(scores: dict[str, ByTask], shared: Sequence[str], given: Mapping[str, Scale]) -> dict[str, Scale]:
    """Empty where there is nothing to sum over."""
    is_any_given = any(task in given for task in shared)
    if len(shared) < 2 and not is_any_given:
        return {}
    if len(scores) == 1 and not all(task in given for task in shared):
        warnings.warn("one method has no summary over tasks without a --scale for each of them", stacklevel=2)
        return {}
    scales = {}
    for task in shared:
        everyone = [score for own in scores.values() for score in own[task]]
        scales[task] = given.get(task, Scale(min(everyone), max(everyone), is_given=False))
    return scales


def _warn_of_weak_intervals(comparison: Comparison) -> None:
    counts = [len(runs) for method in comparison.methods for runs in method.runs.values()]
    estimates = [estimate for own in comparison.by_task.values() for estimate in own.values()]
    estimates += [*comparison.overall.values(), *(each.probability for each in comparison.improvements)]
    if 1 in counts:
        warnings.warn("an interval needs at least two runs of a method on each task; train with --seeds", stacklevel=2)
    if any(1 < count < _ENOUGH_RUNS for count in counts):
        warnings.warn(f"intervals from fewer than {_ENOUGH_RUNS} runs tend to be too narrow", stacklevel=2)
    if any(estimate.interval and not estimate.has_width for estimate in estimates):
        warnings.warn("'no spread' means that these runs agree, not that further runs would", stacklevel=2)


def compared(
    methods: Sequence[Method], scores: Mapping[StoredRun, float], measure: str, given: Mapping[str, Scale], seed: int
) -> Comparison:
    """A task without a `given` scale runs from its lowest to its highest score among all the runs."""
    raw = {each.name: {task: [scores[run] for run in runs] for task, runs in each.runs.items()} for each in methods}
    tasks = sorted({task for own in raw.values() for task in own})
    by_task = {
        task: {name: _iqm({task: own[task]}, seed) for name, own in raw.items() if task in own} for task in tasks
    }
    scales = _scales(raw, _shared_tasks(raw, tasks), given)
    scaled = {name: {task: scale.applied(own[task]) for task, scale in scales.items()} for name, own in raw.items()}
    overall = {name: _iqm(own, seed) for name, own in scaled.items() if own}
    comparison = Comparison(measure, methods, scores, by_task, scales, overall, _improvements(raw, seed))
    _warn_of_weak_intervals(comparison)
    return comparison

"""Sorts runs into methods and tasks, and warns of whatever makes their comparison unfair."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from fastrl.comparing.stored_runs import UNKNOWN_VALUE, UNNAMED_TASK, StoredRun

MAX_METHODS = 20
MAX_TASKS = 100
BY_FOLDER = "--by folder makes one method of each argument"
_SAME_BUDGET = 0.9
_Key = TypeVar("_Key", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    description: str  # its algorithm, and the settings that tell it from the other methods
    runs: dict[str, list[StoredRun]]  # by task, in the order of their seeds


def _grouped(runs: Iterable[StoredRun], key: Callable[[StoredRun], _Key]) -> dict[_Key, list[StoredRun]]:
    groups: dict[_Key, list[StoredRun]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _differing(runs: Sequence[StoredRun]) -> set[str]:
    names = {name for run in runs for name in run.settings}
    return {name for name in names if len({run.settings.get(name) for run in runs}) > 1}


def _descriptions(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """Each run's algorithm, and its values of the settings that vary among that algorithm's runs on some one task.

    Settings that only differ between tasks, as those of presets do, leave a method whole. The seeds in one folder
    stay together too, even if one was given more steps.
    """
    folders = _grouped(runs, lambda run: (run.home, run.algorithm, run.task)).values()
    varied: dict[str, set[str]] = {}
    for (algorithm, _), firsts in _grouped((seeds[0] for seeds in folders), lambda r: (r.algorithm, r.task)).items():
        varied.setdefault(algorithm, set()).update(_differing(firsts))
    descriptions: dict[StoredRun, str] = {}
    for seeds in folders:
        first = seeds[0]
        values = [f"{name}={first.settings.get(name, 'none')}" for name in sorted(varied[first.algorithm])]
        descriptions |= dict.fromkeys(seeds, " ".join([first.algorithm, *values]))
    return descriptions


def _by_folder_names(groups: dict[str, list[StoredRun]]) -> dict[str, list[StoredRun]]:
    """Where each method has a folder to itself, that is the name which its user knows it by."""
    folders = [Path(os.path.commonpath([run.home for run in runs])) for runs in groups.values()]
    if len(folders) == 1 or any(sum(other.is_relative_to(each) for other in folders) > 1 for each in folders):
        return groups
    shared = os.path.commonpath(folders)
    return {folder.relative_to(shared).as_posix(): runs for folder, runs in zip(folders, groups.values(), strict=True)}


def _one_for_each_seed(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A repeat is no new evidence, and would make an interval too narrow."""
    kept = []
    for seed, repeats in sorted(_grouped(runs, lambda run: run.seed).items()):
        longest, *others = sorted(repeats, key=lambda run: -run.steps)
        for other in others:
            if other.steps < longest.steps:
                problem = f"{other.name} is left out, since {longest.name} has the same seed and more steps"
            elif other.name == longest.name:
                problem = f"{other.name} was given twice, and counts once"
            elif other.digest == longest.digest:
                problem = f"{other.name} has the seed and the policy of {longest.name}, so the two count once"
            else:
                raise ValueError(
                    f"{longest.name} and {other.name} both are seed {seed} of one method on {other.task}, but their"
                    f" policies differ; leave one out, or tell them apart: {BY_FOLDER}"
                )
            warnings.warn(problem, stacklevel=2)
        kept.append(longest)
    return kept


def _refuse_shared_runs(runs: Sequence[StoredRun], labels: Sequence[str]) -> None:
    for same in _grouped(runs, lambda run: run.path.resolve()).values():
        if len(owners := dict.fromkeys(labels[run.argument] for run in same)) > 1:
            raise ValueError(f"{same[0].name} would belong to several methods: {listed(owners)}")


def methods_of(runs: Sequence[StoredRun], labels: Sequence[str] | None) -> list[Method]:
    """`labels` names the method of each argument. Without them, the runs' algorithms and settings decide."""
    descriptions = _descriptions(runs)
    if labels is None:
        groups = _grouped(runs, lambda run: descriptions[run])
    else:
        _refuse_shared_runs(runs, labels)
        groups = _grouped(runs, lambda run: labels[run.argument])
    tasks = {run.task for run in runs}
    if len(groups) > MAX_METHODS or len(tasks) > MAX_TASKS:
        raise ValueError(
            f"the limit is {MAX_METHODS} methods and {MAX_TASKS} tasks, got {len(groups)} and {len(tasks)}"
        )
    methods = []
    for name, members in (_by_folder_names(groups) if labels is None else groups).items():
        by_task = _grouped(members, lambda run: run.task)
        description = " or ".join(dict.fromkeys(descriptions[run] for run in members))
        methods.append(Method(name, description, {task: _one_for_each_seed(by_task[task]) for task in sorted(by_task)}))
    return methods


def runs_of(methods: Sequence[Method]) -> list[StoredRun]:
    return [run for method in methods for runs in method.runs.values() for run in runs]


def _mixtures(method: Method) -> Iterable[str]:
    for task, runs in method.runs.items():
        pooled = f"{method.name} pools runs on {task}"
        unknown = [name for name, value in runs[0].settings.items() if value == UNKNOWN_VALUE]
        if len(algorithms := dict.fromkeys(run.algorithm for run in runs)) > 1:
            yield f"{pooled} of different algorithms: {listed(algorithms)}"
        elif differing := _differing(runs):
            yield f"{pooled} that differ in {listed(sorted(differing))}"
        elif unknown and len({run.home for run in runs}) > 1:
            yield f"{pooled} that may differ in {listed(unknown)}, which no file holds"


def _budget(run: StoredRun) -> int:
    """A run overshoots its total_steps by up to one iteration, which is no unfairness."""
    return run.total_steps if run.total_steps <= run.steps < 2 * run.total_steps else run.steps


def warn_of_unfairness(methods: Sequence[Method]) -> None:
    runs = runs_of(methods)
    problems = [problem for method in methods for problem in _mixtures(method)]
    if unfinished := [run for run in runs if run.steps < run.total_steps]:
        progress = listed(f"{run.name} ({run.steps:,} of {run.total_steps:,} steps)" for run in unfinished)
        problems.append(f"unfinished runs count as they stand: {progress}")
    for task, rivals in _grouped(runs, lambda run: run.task).items():
        fewest = min(map(_budget, rivals))
        most = max(map(_budget, rivals))
        if fewest < _SAME_BUDGET * most:
            problems.append(f"the runs on {task} trained for unequal lengths, from {fewest:,} to {most:,} steps")
        if UNNAMED_TASK in task or UNKNOWN_VALUE in task:
            names = listed(dict.fromkeys(run.name for run in rivals))
            problems.append(f"these runs do not record their environment in full, and count as one task: {names}")
    for problem in problems:
        warnings.warn(problem, stacklevel=2)

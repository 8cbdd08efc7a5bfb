"""A study's trials and checks, and the files that hold them.

study.json is the only file that is read back. It is replaced whole after each change, so a kill at any moment loses
only the runs that were under way.
"""

import csv
import dataclasses
import io
import json
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastrl._base import checks
from fastrl._base.atomic import replacing
from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import Tree
from fastrl.runs.folder import is_unused
from fastrl.tuning.dimensions import as_flag
from fastrl.tuning.space import Draws, Space
from fastrl.tuning.task import Task
from fastrl.tuning.trials import Result, State

STUDY_NAME = "study.json"
TRIALS_NAME = "trials.csv"
CHECK_NAME = "check.csv"
WINNER_NAME = "best.toml"
STUDY_VERSION = 1
MAX_STUDY_BYTES = 2**27
MAX_TRIALS = 10_000
# The number of the trial that has the untuned settings.
UNTUNED = 0


@dataclasses.dataclass
class Trial:
    number: int
    draws: Draws  # Empty for the untuned one.
    result: Result = dataclasses.field(default_factory=Result)
    checks: dict[int, Result] = dataclasses.field(default_factory=dict)  # by fresh seed


def _result_from(stored: Tree) -> Result:
    result = Result(**stored)
    checks.choice("state", result.state, typing.get_args(State))
    result.scores = [checks.real("a score", score) for score in result.scores]
    result.curve = [checks.real("a score", score) for score in result.curve]
    checks.integer("steps", result.steps)
    checks.real("seconds", result.seconds)
    if not isinstance(result.error, str):
        raise TypeError("an error must be text")
    if (result.state in ("complete", "pruned") and not result.curve) or (
        result.state == "complete" and not result.scores
    ):
        raise ValueError(f"a {result.state} trial has no score")
    return result


def _trial_from(number: int, stored: Tree) -> Trial:
    fresh = {int(seed): _result_from(result) for seed, result in stored["checks"].items()}
    return Trial(number, dict(stored["draws"]), _result_from(stored["result"]), fresh)


def _read(file: Path) -> tuple[Tree, list[Trial]]:
    """The task and the trials."""
    try:
        if not file.is_file() or file.stat().st_size > MAX_STUDY_BYTES:
            raise ValueError(f"it is not a regular file of at most {MAX_STUDY_BYTES // 2**20} MiB")
        stored = json.loads(file.read_bytes())
        if (version := checks.integer("format_version", stored["format_version"], 1)) > STUDY_VERSION:
            raise ValueError(f"it has format version {version}, and this fastrl reads {STUDY_VERSION}; upgrade fastrl")
        return dict(stored["task"]), [_trial_from(number, trial) for number, trial in enumerate(stored["trials"])]
    except (ValueError, TypeError) as error:
        raise FileFormatError(f"cannot read {file}: {error}") from None
    except (KeyError, AttributeError, RecursionError) as error:
        raise FileFormatError(f"cannot read {file}: it is damaged ({type(error).__name__}: {error})") from None


def refuse_foreign(folder: Path) -> None:
    if not (is_unused(folder) or (folder / STUDY_NAME).exists()):
        raise ValueError(f"the folder {folder} is not empty and holds no study; choose another one")


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, float):
        return float(f"{value:.12g}")  # Without the last digits' noise.
    if value is None or type(value) is int:
        return value
    text = as_flag(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _write_table(file: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    with replacing(file) as stream:
        stream.write(text.getvalue().encode(errors="backslashreplace"))


class Study:
    """The one in `folder`, or a new one."""

    def __init__(self, folder: Path, task: Task, space: Space, seeds: Sequence[int]) -> None:
        self.folder = folder
        self.space = space
        self.seeds = tuple(seeds)
        self.trials: list[Trial] = []
        self._task = task
        file = folder / STUDY_NAME
        if not file.exists():
            return
        stored_task, trials = _read(file)
        if not any(trial.result.state == "complete" for trial in trials):
            return  # Nothing is lost by starting again, and the cause of any failures may have been mended.
        task.require_same(stored_task, folder)
        if trials[UNTUNED].draws or not all(space.holds(trial.draws) for trial in trials[UNTUNED + 1 :]):
            raise FileFormatError(f"cannot read {file}: a trial lies outside the search space")
        self.trials = trials

    def having(self, state: State) -> list[Trial]:
        return [trial for trial in self.trials if trial.result.state == state]

    @property
    def winner(self) -> Trial | None:
        """The complete trial with the highest score. A tie goes to the earlier one, and so to the untuned settings."""
        return max(self.having("complete"), key=lambda trial: trial.result.score, default=None)

    def settings_of(self, trial: Trial) -> Tree:
        return self.space.settings_of(trial.draws)

    def add(self, draws: Draws) -> Trial:
        self.trials.append(Trial(len(self.trials), draws))
        self.save()
        return self.trials[-1]

    def _row(self, trial: Trial) -> list[object]:
        result = trial.result
        score = result.score if result.state == "complete" else None
        values = [
            "none" if value is None else value for value in (self.space.untuned | self.settings_of(trial)).values()
        ]
        by_seed = [*result.scores, *[None] * len(self.seeds)][: len(self.seeds)]
        pruned_at = result.curve[-1] if result.state == "pruned" else None
        cost = [result.steps, result.seconds]
        return [trial.number, result.state, score, *values, *by_seed, pruned_at, *cost, result.error]

    def save(self) -> None:
        trials = [{"draws": each.draws, "result": each.result, "checks": each.checks} for each in self.trials]
        stored = {"format_version": STUDY_VERSION, "task": self._task.facts, "trials": trials}
        with replacing(self.folder / STUDY_NAME) as stream:
            stream.write(json.dumps(stored, default=vars).encode())
        by_seed = [f"score_seed_{seed}" for seed in self.seeds]
        header = ["trial", "state", "score", *self.space.dimensions, *by_seed, "score_when_pruned", "steps", "seconds"]
        _write_table(self.folder / TRIALS_NAME, [[*header, "error"], *map(self._row, self.trials)])
        checked = [
            [trial.number, seed, result.score if result.state == "complete" else None, result.error]
            for trial in self.trials
            for seed, result in sorted(trial.checks.items())
        ]
        if checked:
            _write_table(self.folder / CHECK_NAME, [["trial", "seed", "score", "error"], *checked])

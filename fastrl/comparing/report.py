"""A comparison as tables of text, and as JSON."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

from fastrl._base.treefile import Tree
from fastrl._base.values import printable
from fastrl.comparing.comparison import Comparison, Estimate
from fastrl.comparing.methods import Method, listed, runs_of
from fastrl.comparing.stored_runs import StoredRun

JSON_VERSION = 1
_INTERVAL = "95% interval"
_NUMBER_COLUMNS = ("Runs", "Steps", "IQM", "Probability", "Tasks", "Counts as 0", "Counts as 1")


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = [printable(title)]
    for row in cells:
        padded = []
        for name, width, cell in zip(header, widths, row, strict=True):
            room = " " * (width - _width(cell))
            padded.append(room + cell if name in _NUMBER_COLUMNS else cell + room)
        lines.append(f"  {'  '.join(padded)}".rstrip())
    return "\n".join(lines)


def _decimals(values: Iterable[float]) -> int:
    """Enough for four digits of the largest."""
    largest = max(map(abs, values))
    return max(1, 3 - math.floor(math.log10(largest))) if largest else 1


def _cells(estimate: Estimate, decimals: int) -> list[str]:
    value = f"{estimate.value:.{decimals}f}"
    if estimate.interval is None:
        return [value, "too few runs"]
    low, high = estimate.interval
    return [value, f"{low:.{decimals}f} to {high:.{decimals}f}" if estimate.has_width else "no spread"]


def _steps(runs: Sequence[StoredRun]) -> str:
    steps = [run.steps for run in runs]
    return " to ".join(f"{each:,}" for each in sorted({min(steps), max(steps)}))


def _folders(method: Method) -> str:
    return listed(sorted({run.home_name for run in runs_of([method])}), most=3)


def _task_rows(comparison: Comparison) -> Iterable[list[str]]:
    for task, estimates in comparison.by_task.items():
        decimals = _decimals(estimate.value for estimate in estimates.values())
        for method in comparison.methods:
            if runs := method.runs.get(task):
                yield [task, method.name, str(len(runs)), _steps(runs), *_cells(estimates[method.name], decimals)]
            else:
                yield [task, method.name, "0", "", "", ""]


def as_text(comparison: Comparison) -> str:
    methods = ([each.name, _folders(each), each.description] for each in comparison.methods)
    tables = [
        _table("Methods", ["Method", "From", "Algorithm and differing settings"], methods),
        _table(
            f"Interquartile mean (IQM) of the runs' {comparison.measure}",
            ["Task", "Method", "Runs", "Steps", "IQM", _INTERVAL],
            _task_rows(comparison),
        ),
    ]
    if comparison.overall:
        scales = (
            [task, f"{low:.6g}", f"{high:.6g}", "fixed" if is_given else "the lowest and the highest run"]
            for task, (low, high, is_given) in comparison.scales.items()
        )
        overall = ([name, *_cells(estimate, 3)] for name, estimate in comparison.overall.items())
        tables.append(_table("Normalisation", ["Task", "Counts as 0", "Counts as 1", "These are"], scales))
        tables.append(_table("Normalised scores over those tasks", ["Method", "IQM", _INTERVAL], overall))
    if comparison.improvements:
        title = "Probability that a run of one method beats a run of another on the same task"
        pairs = ([a, b, str(len(tasks)), *_cells(chance, 2)] for a, b, tasks, chance in comparison.improvements)
        tables.append(_table(title, ["Method", "Beats", "Tasks", "Probability", _INTERVAL], pairs))
    return "\n\n".join(tables)


def _iqm_as_json(estimate: Estimate | None) -> Tree:
    return {"iqm": estimate and estimate.value, "interval": estimate and estimate.interval}


def _method_as_json(comparison: Comparison, method: Method) -> Tree:
    tasks = {}
    for task, runs in method.runs.items():
        entries = [
            {"path": run.name, "seed": run.seed, "steps": run.steps, "score": comparison.scores[run]} for run in runs
        ]
        tasks[task] = _iqm_as_json(comparison.by_task[task][method.name]) | {"runs": entries}
    is_only_task = len(comparison.by_task) == 1 and not comparison.overall
    overall = next(iter(comparison.by_task.values())) if is_only_task else comparison.overall
    return {"description": method.description, **_iqm_as_json(overall.get(method.name)), "tasks": tasks}


def as_json(comparison: Comparison, warned: Sequence[str]) -> Tree:
    """A method's own "iqm" is over the tasks in "scales" or, where there is just one task, that task's."""
    improvements = [
        {"method": method, "over": over, "tasks": tasks, "probability": chance.value, "interval": chance.interval}
        for method, over, tasks, chance in comparison.improvements
    ]
    return {
        "format_version": JSON_VERSION,
        "score": comparison.measure,
        "methods": {method.name: _method_as_json(comparison, method) for method in comparison.methods},
        "scales": {task: {"low": scale.low, "high": scale.high} for task, scale in comparison.scales.items()},
        "improvements": improvements,
        "warnings": list(warned),
    }

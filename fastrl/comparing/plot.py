"""Draws a comparison: each estimate as a diamond, its interval as a bar, and each run as a dot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastrl.comparing.comparison import Comparison, Estimate
from fastrl.runs.plot import save_figure, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_COLUMNS = 3
_INCHES_PER_LINE = 0.2
_LABEL_WIDTH = 36


class _Row(NamedTuple):
    label: str
    colour: str
    estimate: Estimate | None
    runs: Sequence[float] = ()


class _Panel(NamedTuple):
    title: str
    rows: list[_Row]
    is_probability: bool = False

    @property
    def inches(self) -> float:
        lines = max(row.label.count("\n") for row in self.rows) + 1.7
        return _INCHES_PER_LINE * lines * len(self.rows)


def _bands(comparison: Comparison) -> list[list[_Panel]]:
    """The panels, in the rows of the figure."""
    labels = {method.name: wrapped(method.name, _LABEL_WIDTH) for method in comparison.methods}
    colours = {name: f"C{number % 10}" for number, name in enumerate(labels)}
    tasks = []
    for task, estimates in comparison.by_task.items():
        scores = {each.name: [comparison.scores[run] for run in each.runs.get(task, ())] for each in comparison.methods}
        rows = [_Row(labels[name], colours[name], estimates.get(name), scores[name]) for name in labels]
        tasks.append(_Panel(task, rows))
    columns = 2 if len(tasks) == 4 else _MAX_COLUMNS
    bands = [tasks[first : first + columns] for first in range(0, len(tasks), columns)]
    if comparison.overall:
        rows = [_Row(labels[name], colours[name], estimate) for name, estimate in comparison.overall.items()]
        count = len(comparison.scales)
        bands.append([_Panel(f"Normalised, over {count} {'task' if count == 1 else 'tasks'}", rows)])
    if comparison.improvements:
        rows = [
            _Row(wrapped(f"{each.method} beats {each.over}", _LABEL_WIDTH), colours[each.method], each.probability)
            for each in comparison.improvements
        ]
        bands.append([_Panel("Probability of improvement", rows, is_probability=True)])
    return bands


def _draw_row(axes: "Axes", place: int, row: _Row) -> None:
    estimate = row.estimate
    if estimate is None or estimate.interval is None:
        remark = "no runs" if estimate is None else "too few runs for an interval"
        height = place if estimate is None else place - 0.3
        axes.text(0.5, height, remark, transform=axes.get_yaxis_transform(), size=7, ha="center", va="center")
    elif estimate.has_width:
        axes.hlines(place, *estimate.interval, color=row.colour, alpha=0.35, linewidth=9)
    if estimate is not None:
        axes.plot(estimate.value, place, "D", color=row.colour, markersize=6)
        axes.plot(row.runs, [place + 0.32] * len(row.runs), ".", color="0.25", markersize=4, alpha=0.7)


def _draw(axes: "Axes", panel: _Panel, is_first: bool, title_width: int) -> None:
    for place, row in enumerate(panel.rows):
        _draw_row(axes, place, row)
    axes.set_yticks(range(len(panel.rows)), [row.label if is_first else "" for row in panel.rows])
    axes.set_ylim(len(panel.rows) - 0.45, -0.55)
    axes.set_title(wrapped(panel.title, title_width), loc="left", fontsize="medium")
    axes.locator_params(axis="x", nbins=title_width // 7)
    axes.grid(axis="x", alpha=0.25)
    if panel.is_probability:
        axes.set_xlim(-0.03, 1.03)
        axes.axvline(0.5, color="0.4", linestyle=":", linewidth=1)


def _figure(comparison: Comparison) -> "Figure":
    from matplotlib.figure import Figure

    bands = _bands(comparison)
    columns = len(bands[0])
    heights = [band[0].inches for band in bands]
    size = (7 + columns, 0.8 + math.fsum(heights) + 0.65 * len(bands))
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    grid = figure.add_gridspec(len(bands), columns, height_ratios=heights)
    task_bands = math.ceil(len(comparison.by_task) / columns)
    for number, band in enumerate(bands):
        for column, panel in enumerate(band):
            is_task = number < task_bands
            axes = figure.add_subplot(grid[number, column] if is_task else grid[number, :])
            _draw(axes, panel, column == 0, 70 // columns if is_task else 70)
    figure.suptitle(wrapped(f"Interquartile mean of the runs' {comparison.measure}", 80))
    figure.supxlabel("Diamonds are estimates, bars are 95% intervals, and dots are runs.", fontsize="small")
    return figure


def write_plot(path: Path, comparison: Comparison) -> None:
    save_figure(path, lambda: _figure(comparison))

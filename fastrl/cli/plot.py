"""fastrl plot."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from fastrl._base import checks
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH, shown
from fastrl.runs.curves import BANDS, Curve, Group, Series, curve_of, find_groups, pooled, series_of
from fastrl.runs.metrics_file import read_metrics
from fastrl.runs.plot import MAX_CURVES, MAX_PANELS, check_plot_path, write_plot

_USUAL = ("latest_return", "episode_return", "success_rate")
# For runs that learn from demonstrations alone, and so have no training episodes.
_WITHOUT_EPISODES = ("eval_return", "eval_success_rate", "cloning_loss", "validation_loss", "value_loss")
# For self-play, whose returns are about 0 however well it plays.
_OF_SELF_PLAY = ("rating", "eval_return")


def _series(columns: dict[str, np.ndarray], x: str, metric: str, smooth: int | None) -> Series:
    if metric == "latest_return" and smooth is None:
        return pooled(columns["steps"], columns[x], columns[metric], columns["episodes"])
    return series_of(columns["steps"], columns[x], columns[metric], smooth or 1)


def _usual_metrics(tables: Sequence[dict[str, np.ndarray]]) -> list[str]:
    given = {name for columns in tables for name, column in columns.items() if np.isfinite(column).any()}
    if "wins/past" in given:
        return [name for name in _OF_SELF_PLAY if name in given]
    if given.isdisjoint(_USUAL) and not given.isdisjoint(_WITHOUT_EPISODES):
        return [name for name in _WITHOUT_EPISODES if name in given]
    return [name for name in _USUAL if name in given or name == "episode_return"]


def _panels(
    groups: Sequence[Group], metrics: Sequence[str], x: str, smooth: int | None, band: str
) -> dict[str, dict[int, Curve]]:
    """A run that lacks a metric is left out of its panel, since algorithms log different things."""
    wanted = ["steps", "episodes", x, *(metrics or (*_USUAL, *_WITHOUT_EPISODES, *_OF_SELF_PLAY, "wins/past"))]
    tables = {file: read_metrics(file, wanted) for group in groups for file in group.files}
    metrics = metrics or _usual_metrics([columns for columns, _ in tables.values()])
    if logged := [name for _, names in tables.values() for name in names]:
        for name in (x, *metrics):
            checks.choice("metric", name.strip(), logged)
    panels: dict[str, dict[int, Curve]] = {metric: {} for metric in metrics}
    for metric, curves in panels.items():
        series = {file: _series(columns, x, metric, smooth) for file, (columns, _) in tables.items()}
        empty = [file for file, each in series.items() if not len(each.steps)]
        if len(empty) == len(series):
            raise ValueError(f"no run has a value of {metric!r} yet")
        for file in empty:
            warnings.warn(f"{shown(file)} has no value of {metric!r}, and is left out", stacklevel=2)
        for number, group in enumerate(groups):
            if seeds := [series[file] for file in group.files if file not in empty]:
                curves[number] = curve_of(group.name, seeds, band)
    return panels


@click.command()
@click.argument("runs", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--out", type=ANY_PATH, default="curves.png", show_default=True, help="A .png, .svg or .pdf file.")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    show_default="latest_return, episode_return and any success_rate; without episodes, eval_return and losses",
    help="A column of metrics.csv. Repeat it for more panels.",
)
@click.option("--x", default="steps", show_default=True, help="The column along the bottom, such as seconds.")
@click.option("--smooth", type=click.IntRange(1), help="Average each run over this many points.")
@click.option("--band", type=click.Choice(list(BANDS)), default="std", show_default=True, help="Across seeds.")
@click.option("--separate", is_flag=True, help="Draw each seed on its own.")
@click.option("--label", "labels", multiple=True, help="A curve's name. Give one for each, in order.")
@click.option("--title", default="")
def plot(
    runs: Sequence[Path],
    out: Path,
    metrics: Sequence[str],
    x: str,
    smooth: int | None,
    band: str,
    separate: bool,
    labels: Sequence[str],
    title: str,
) -> None:
    """Draw learning curves, with a band across seeds, and print where each ends.

    RUNS are run folders, or folders that hold runs up to four levels down. A plot has at most 40 curves and 12 metrics.
    Runs of self-play show their rating and any eval_return by default.

    The folders seed-N of one parent make one curve. So do neighbouring runs whose configs differ only in the seed.
    Seeds are interpolated to common steps, over the range that all of them reached. With another --x, the curve uses
    their mean of that column at those steps. The band is one sample standard deviation around the mean (std), or the
    lowest and the highest seed (range).

    Without --smooth, more than 200 points of latest_return are pooled into 200 stretches, which adds no lag. The font
    of a PNG or PDF lacks some scripts, such as Chinese, but an SVG keeps them.

    A metrics.csv may have up to 1 GiB. A spreadsheet may have saved it in any common encoding, with commas, tabs, or
    semicolons and decimal commas. It must keep the column "steps", and have no thousands separators.
    """
    check_plot_path(out)
    groups = find_groups(runs, separate)
    names = [group.name for group in groups]
    if len(groups) > MAX_CURVES or len(metrics) > MAX_PANELS:
        raise ValueError(
            f"the limit is {MAX_CURVES} curves and {MAX_PANELS} metrics, got {len(groups)} and {len(metrics)}"
        )
    if labels and len(labels) != len(groups):
        raise ValueError(f"give one --label for each of the {len(groups)} curves {names}, got {len(labels)}")
    panels = _panels(groups, metrics, x, smooth, band)
    write_plot(out, panels, labels or names, x, band, title)
    for metric, curves in panels.items():
        for number, curve in curves.items():
            seeds = f" ({curve.runs} seeds)" if curve.runs > 1 else ""
            end = f"{curve.x[-1]:,.2f}".removesuffix(".00")
            click.echo(f"{(labels or names)[number]}{seeds}: {metric} {curve.mean[-1]:.6g} at {end} {x}")
    click.echo(f"saved {shown(out)}")

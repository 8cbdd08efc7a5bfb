"""Draws learning curves, without a display."""

import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastrl._base.atomic import replacing
from fastrl._base.extras import import_extra
from fastrl._base.values import printable
from fastrl.runs.curves import BANDS, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

MAX_CURVES = 40
MAX_PANELS = 12
_FORMATS = (".png", ".svg", ".pdf")
# Together, they share a scale and say how they differ.
_RETURNS = {"latest_return": "Episodes as they ended", "episode_return": "Mean of the last 100 episodes"}
_DASHES = ("-", "--", ":", "-.")
# Names are the user's text: never mathematics or TeX, and still text in an SVG.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"out must end in .png, .svg or .pdf, got {path}")
    import_extra("matplotlib", "plot", "a plot")


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")


def _draw(axes: "Axes", curve: Curve, number: int) -> "Line2D":
    colour = f"C{number % 10}"
    alone = len(curve.x) == 1
    if curve.runs > 1 and alone:
        axes.vlines(curve.x, curve.low, curve.high, color=colour, alpha=0.4)
    elif curve.runs > 1:
        axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(curve.x, curve.mean, color=colour, linestyle=_DASHES[number // 10], marker="o" if alone else "")[0]


def _figure(
    panels: Mapping[str, Mapping[int, Curve]], labels: Sequence[str], x: str, band: str, title: str
) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    seeds = {number: curve.runs for curves in panels.values() for number, curve in curves.items()}
    texts = {n: wrapped(labels[n], 80) + (f" ({seeds[n]} seeds)" if seeds[n] > 1 else "") for n in sorted(seeds)}
    columns = min(len(texts), 3, max(1, 90 // (8 + max(map(len, texts.values())))))
    rows = sum(text.count("\n") + 1 for text in texts.values()) / columns
    figure = Figure(figsize=(8, 1.6 + 2.8 * len(panels) + 0.22 * rows), dpi=130, layout="constrained")
    lines: dict[int, Line2D] = {}
    placed = dict(zip(panels, figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], strict=True))
    if placed.keys() >= _RETURNS.keys():
        placed["episode_return"].sharey(placed["latest_return"])
    for metric, axes in placed.items():
        lines |= {number: _draw(axes, curve, number) for number, curve in panels[metric].items()}
        axes.set_ylabel(wrapped(metric, 35))
        if metric in _RETURNS and placed.keys() >= _RETURNS.keys():
            axes.set_title(_RETURNS[metric], loc="left", fontsize="medium")
        axes.grid(alpha=0.25)
        if metric in ("success_rate", "eval_success_rate"):
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(wrapped(x, 80))
    if x in ("steps", "updates", "episodes"):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if title:
        figure.suptitle(wrapped(title, 80))
    heading = f"Across seeds: {BANDS[band]}" if max(seeds.values()) > 1 else None
    handles = [lines[number] for number in texts]
    blanks = [" "] * len(texts)
    legend = figure.legend(handles, blanks, loc="outside lower center", ncols=columns, frameon=False, title=heading)
    for entry, text in zip(legend.get_texts(), texts.values(), strict=True):
        entry.set_text(text)  # Afterwards, since some versions drop a label that begins with an underscore.
    return figure


def write_plot(
    path: Path, panels: Mapping[str, Mapping[int, Curve]], labels: Sequence[str], x: str, band: str, title: str
) -> None:
    """A panel for each metric, whose curves are numbered by their place in `labels`."""
    save_figure(path, lambda: _figure(panels, labels, x, band, title))


def save_figure(path: Path, draw: Callable[[], "Figure"]) -> None:
    """`draw` runs in a style that keeps all text as it is."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with replacing(path) as stream:
            draw().savefig(stream, format=path.suffix[1:].lower())
    messages = {str(each.message) for each in caught if issubclass(each.category, UserWarning)}
    missing = {message for message in messages if message.startswith("Glyph ")}
    if missing and path.suffix.lower() != ".svg":
        warnings.warn("the font lacks some characters of the labels; an .svg keeps them", stacklevel=2)
    for message in messages - missing:
        warnings.warn(message, stacklevel=2)

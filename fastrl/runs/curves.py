"""Finds the runs in some folders, tells which are seeds of one run, and combines their metrics."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrl._base.errors import FileFormatError
from fastrl.runs.config import read_config
from fastrl.runs.metrics_file import METRICS_NAME
from fastrl.runs.seed_folders import seed_folders

BANDS = {"std": "mean ± one standard deviation", "range": "mean, lowest and highest"}
MAX_FOLDER_DEPTH = 4
_GRID_POINTS = 2000
_STRETCHES = 200


class Series(NamedTuple):
    steps: np.ndarray
    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Group:
    """The metrics files of runs that differ only in their seeds."""

    name: str
    files: tuple[Path, ...]


@dataclasses.dataclass(frozen=True)
class Curve:
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


def _metrics_files(path: Path, depth: int = 0) -> Iterator[Path]:
    if (path / METRICS_NAME).exists():
        yield path / METRICS_NAME
    elif depth < MAX_FOLDER_DEPTH:
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _metrics_files(child, depth + 1)


def _folder_of(file: Path) -> Path:
    """What names the run: its folder, or the file if it was copied out of it."""
    return Path(os.path.abspath(file.parent if file.name == METRICS_NAME else file))


def _kinship(run: Path) -> tuple[object, object]:
    """What the seeds of one run share, and this one's seed."""
    if run in seed_folders(run.parent).values():
        return run.parent, run.name
    try:
        config = read_config(run) if run.is_dir() else None
    except (FileFormatError, FileNotFoundError):
        config = None
    if config is None or config.not_stored:  # Nothing shows that it is like another.
        return run, None
    settings = {name: value for name, value in config.settings.items() if name not in ("seed", "threads")}
    return (run.parent, repr(dataclasses.replace(config, workers=None, settings=settings))), config.settings.get("seed")


def find_groups(paths: Sequence[Path], separate: bool = False) -> list[Group]:
    """Seeds are the folders seed-N of one parent, or neighbouring runs whose configs differ only in the seed."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not (found := list(_metrics_files(path)) if path.is_dir() else [path]):
            raise ValueError(f"{path} holds no run: there is no {METRICS_NAME} in or below it")
        files |= {_folder_of(file): file for file in found}
    kin: dict[object, list[tuple[Path, object]]] = {}
    for run in files:
        key, seed = (run, None) if separate else _kinship(run)
        kin.setdefault(key, []).append((run, seed))
    named: list[tuple[Path, list[Path]]] = []
    for key, members in kin.items():
        runs = [run for run, _ in members]
        if len(runs) == 1 or len({repr(seed) for _, seed in members}) < len(runs):  # A repeat is no new seed.
            named += [(run, [run]) for run in runs]
        else:
            names = [run.name for run in runs]
            joined = ", ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])
            named.append((key if isinstance(key, Path) else runs[0].with_name(joined), runs))
    shared = os.path.commonpath([name.parent for name, _ in named])
    return [Group(name.relative_to(shared).as_posix(), tuple(files[run] for run in runs)) for name, runs in named]


def series_of(steps: np.ndarray, x: np.ndarray, y: np.ndarray, smooth: int) -> Series:
    """The finite points in order, each the mean of up to `smooth` that end with it."""
    known = np.flatnonzero(np.isfinite([steps, x, y]).all(axis=0))
    steps, x, y = np.array([steps, x, y])[:, known[np.argsort(steps[known], kind="stable")]]
    if smooth == 1:
        return Series(steps, x, y)
    sums = np.concatenate([[0], np.cumsum(y)])
    ends = np.arange(1, len(y) + 1)
    starts = np.maximum(ends - min(smooth, len(y)), 0)
    return Series(steps, x, (sums[ends] - sums[starts]) / (ends - starts))


def pooled(steps: np.ndarray, x: np.ndarray, y: np.ndarray, episodes: np.ndarray) -> Series:
    """From means over each row's new episodes, those over equal stretches of steps. This adds no lag."""
    counts = np.diff(episodes, prepend=0)
    known = np.isfinite([steps, x, y]).all(axis=0)
    if known.sum() <= _STRETCHES or not (counts[known] > 0).all():
        return series_of(steps, x, y, 1)
    edges = np.linspace(steps[known].min(), steps[known].max(), _STRETCHES + 1)
    stretches = np.unique(np.digitize(steps[known], edges[1:-1]), return_inverse=True)[1]
    weights = counts[known]
    totals = np.bincount(stretches, weights)
    return Series(*(np.bincount(stretches, weights * column[known]) / totals for column in (steps, x, y)))


def curve_of(name: str, seeds: Sequence[Series], band: str) -> Curve:
    """Only over the steps that every seed reached: a mean over fewer would jump, and flatter the ones that lasted."""
    if len(seeds) == 1:
        return Curve(seeds[0].x, seeds[0].y, seeds[0].y, seeds[0].y, 1)
    ends = [each.steps[-1] for each in seeds]
    start = min(max(each.steps[0] for each in seeds), min(ends))
    end = min(ends)
    if end < 0.8 * max(ends):
        message = f"{name} is drawn up to step {end:,.0f} of {max(ends):,.0f}, where its shortest seed ends"
        warnings.warn(f"{message}; --separate draws all", stacklevel=2)
    grid = np.unique(np.concatenate([each.steps for each in seeds]).clip(start, end))
    grid = grid if len(grid) <= _GRID_POINTS else np.linspace(start, end, _GRID_POINTS)
    # Seeds are matched by steps whatever x is: their seconds may not even overlap, since only the first compiles.
    x = np.mean([np.interp(grid, each.steps, each.x) for each in seeds], axis=0)
    values = np.array([np.interp(grid, each.steps, each.y) for each in seeds])
    mean = values.mean(axis=0)
    spread = values.std(axis=0, ddof=1)
    low, high = (mean - spread, mean + spread) if band == "std" else (values.min(axis=0), values.max(axis=0))
    return Curve(x, mean, low, high, len(seeds))

"""fastrl compare."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from fastrl._base import checks, seeds
from fastrl._base.values import printable
from fastrl.cli.evaluate import scores_of
from fastrl.cli.options import deterministic_option, env_option, max_episode_steps_option, typed_values
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH, shown
from fastrl.cli.saved_policies import opponent_option
from fastrl.comparing import scoring
from fastrl.comparing.comparison import Scale, compared
from fastrl.comparing.methods import listed, methods_of, runs_of, warn_of_unfairness
from fastrl.comparing.plot import write_plot
from fastrl.comparing.report import as_json, as_text
from fastrl.comparing.stored_runs import UNNAMED_TASK, StoredRun, find_runs
from fastrl.runs.folder import BEST_NAME
from fastrl.runs.plot import check_plot_path

# Each run's score, and what that is in words.
Measured = tuple[dict[StoredRun, float], str]


@contextlib.contextmanager
def _warnings_last() -> Iterator[list[str]]:
    """Gathers them, each once, to be shown below the tables. A refusal stays one line."""
    messages: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: messages.append(str(message))
        yield messages
    for message in dict.fromkeys(messages):
        click.echo(f"warning: {printable(message)}", err=True)


def _labels(paths: Sequence[Path], by: str | None, labels: Sequence[str]) -> Sequence[str] | None:
    """The method of each path, or None where the settings decide."""
    if labels and by == "settings":
        raise ValueError("--label makes a method of each argument, so it does not go with --by settings")
    if labels and len(labels) != len(paths):
        raise ValueError(f"give one --label for each of the {len(paths)} arguments, got {len(labels)}")
    if labels or by != "folder":
        return labels or None
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def _given_scales(
    scales: Sequence[tuple[str, float, float]], runs: Sequence[StoredRun], are_rates: bool
) -> dict[str, Scale]:
    tasks = sorted({run.task for run in runs})
    given = {}
    for task, low, high in scales:
        if checks.choice("task in --scale", task, tasks) in given:
            raise ValueError(f"--scale is given twice for {task}")
        if not checks.real("LOW in --scale", low) < checks.real("HIGH in --scale", high):
            raise ValueError(f"--scale needs LOW below HIGH, got {low:g} and {high:g} for {task}")
        given[task] = Scale(low, high, is_given=True)
    if are_rates and len(tasks) > 1:  # They share a scale as they are.
        return dict.fromkeys(tasks, Scale(0, 1, is_given=True)) | given
    return given


def _logged(runs: Sequence[StoredRun], metric: str) -> Measured:
    scores = {}
    for run in runs:
        with scoring.concerning(run):
            scores[run] = scoring.logged_score(run, metric)
    return scores, f"last logged {metric}"


def _played(runs: Sequence[StoredRun], score: str, best: bool, env: str | None, **options: Any) -> Measured:
    checks.integer("--episodes", options["episodes"], 1)
    if best and (lacking := listed(run.name for run in runs if not (run.path / BEST_NAME).exists())):
        raise ValueError(f"--best needs the {BEST_NAME} that --eval-every keeps, but there is none in {lacking}")
    if unnamed := listed(run.name for run in runs if run.env_id is None and env is None):
        raise ValueError(
            f"the environment of {unnamed} was not given by an id; name it with --env, or compare what the runs"
            " logged, as with --metric episode_return"
        )
    on_env = [run for run in runs if env and run.env_id in (None, env.rpartition(":")[2])]
    if env and not on_env:
        raise ValueError(f"--env is {env}, but every run was trained on another environment, and is scored on that")
    played = {}
    scores = {}
    for run in tqdm(runs, "scoring", unit="run", leave=False, disable=None):
        with scoring.concerning(run):
            file = run.path / BEST_NAME if best else run.path
            played[run] = list(scores_of(file, env=env if run in on_env else None, **options).values())
            scores[run] = scoring.played_score(played[run], score)
    if several := listed(run.name for run in runs if len(played[run]) > 1):
        warnings.warn(f"a run with several policies scores the mean of them all: {several}", stacklevel=2)
    if score == "success_rate":
        scoring.require_successes(played)
    policy = f"{'best' if best else 'last'} policy{'' if options['deterministic'] else ', sampling'}"
    return scores, f"{scoring.SCORES[score]}{scoring.opposition(played)} ({policy}, {options['episodes']:,} episodes)"


@click.command()
@click.argument("runs", nargs=-1, required=True, type=EXISTING_PATH)
@click.option(
    "--by",
    type=click.Choice(["settings", "folder"]),
    help="What makes a method: an algorithm with its settings (the default), or each of RUNS.",
)
@click.option("--label", "labels", multiple=True, help="The method of each of RUNS, in order. Equal labels join them.")
@click.option(
    "--score",
    type=click.Choice(list(scoring.SCORES)),
    default="return",
    show_default=True,
    help="What to measure in the episodes that are played.",
)
@click.option("--best", is_flag=True, help="Play each run's best.h5 rather than its last policy.")
@click.option("--metric", help="Play nothing, and take each run's last logged value of this. Higher counts as better.")
@click.option(
    "--scale",
    "scales",
    type=(str, float, float),
    multiple=True,
    metavar="TASK LOW HIGH",
    help="The scores of a task that count as 0 and 1.  [default: its lowest and highest run; 0 and 1 for rates]",
)
@click.option("--episodes", type=int, default=100, show_default=True, help="For each run.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of the episodes and the bootstrap.")
@deterministic_option
@max_episode_steps_option
@click.option("--threads", type=int, help="Threads to use.")
@opponent_option
@env_option
@click.option("--out", type=ANY_PATH, help="Also draw a .png, .svg or .pdf file.")
@click.option("--json", "wants_json", is_flag=True, help="Print one JSON object.")
@click.pass_context
def compare(
    context: click.Context,
    runs: Sequence[Path],
    by: str | None,
    labels: Sequence[str],
    metric: str | None,
    scales: Sequence[tuple[str, float, float]],
    seed: int,
    out: Path | None,
    wants_json: bool,
    **playing: Any,
) -> None:
    """Compare methods over seeds and tasks, with confidence intervals.

    RUNS are run folders, folders that hold several, or checkpoints. A task is an environment with its arguments.
    """
    seeds.check_seed(seed)
    if out:
        check_plot_path(out)
    if metric is not None and (idle := typed_values(context, playing)):
        flags = listed(f"--{name.replace('_', '-')}" for name in idle)
        raise ValueError(f"--metric plays no episodes, so it does not go with {flags}")
    paths = [path.resolve() if ".." in path.parts else path for path in runs]
    names = _labels(paths, by, labels)
    with _warnings_last() as warned:
        unnamed = playing["env"].rpartition(":")[2] if playing["env"] else UNNAMED_TASK
        methods = methods_of(find_runs(paths, context.obj, unnamed), names)
        members = runs_of(methods)
        given = _given_scales(scales, members, are_rates=playing["score"] != "return")
        warn_of_unfairness(methods)
        scores, measure = _played(members, seed=seed, **playing) if metric is None else _logged(members, metric)
        comparison = compared(methods, scores, measure, given, seed)
        click.echo(json.dumps(as_json(comparison, [*dict.fromkeys(warned)])) if wants_json else as_text(comparison))
    if out:
        write_plot(out, comparison)
        click.echo(f"saved {shown(out)}", err=wants_json)

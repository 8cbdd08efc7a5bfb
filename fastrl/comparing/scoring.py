"""Gives each run one score: from new episodes of its policy, or from what it logged."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.errors import EnvError
from fastrl.comparing.methods import listed
from fastrl.comparing.stored_runs import StoredRun
from fastrl.rollouts.scores import Evaluation, MatchEvaluation, pooled
from fastrl.storage.checkpoints import interpreting, read_checkpoint
from fastrl.storage.history import History

# What can be taken from an evaluation, and that in words.
SCORES = {"return": "mean return", "success_rate": "success rate", "win_rate": "win rate"}
_TRAINING_RETURNS = ("episode_return", "latest_return")
_STALE = 0.8


@contextlib.contextmanager
def concerning(run: StoredRun) -> Iterator[None]:
    """Among many runs, a complaint must say which it is about."""
    try:
        yield
    except (TypeError, ValueError, EnvError) as error:
        error.args = (f"cannot score {run.name}: {error}",)
        raise


def _finite(score: float, name: str) -> float:
    """To leave such a run out would flatter its method, so that is the user's decision."""
    if not math.isfinite(score):
        raise ValueError(f"its {name} is {score}; choose another score, or name only the other runs")
    return score


def logged_score(run: StoredRun, metric: str) -> float:
    """The last value, since a metric such as eval_return is NaN between evaluations."""
    tree = read_checkpoint(run.path, ["history"])
    with interpreting(run.path):
        history = History.from_tree(tree["history"])
    if not history:
        raise ValueError("it has logged nothing yet; name only the other runs")
    values = history.table()[:, history.names.index(checks.choice("metric", metric, history.names))]
    known = np.flatnonzero(~np.isnan(values))
    last = int(known[-1]) if len(known) else -1
    if (steps := history[last]["steps"]) < _STALE * run.steps:
        warnings.warn(f"{run.name} last logged {metric} at step {steps:,} of {run.steps:,}", stacklevel=2)
    if metric in _TRAINING_RETURNS and "wins/past" in history.names:
        warnings.warn(f"in self-play, {metric} says little about how well a policy plays", stacklevel=2)
    return _finite(float(values[last]), metric)


def played_score(results: Sequence[Evaluation], score: str) -> float:
    """`results` has an evaluation for each of the run's policies, of which most runs have one."""
    if score == "win_rate":
        if not isinstance(results[0], MatchEvaluation):
            raise ValueError("win_rate needs a game against an opponent")
        return results[0].win_rate
    whole = pooled(results)
    # Some environments give the key only on success, so a policy that always fails never shows it.
    return _finite(whole.mean if score == "return" else whole.success_rate or 0.0, score)


def opposition(played: Mapping[StoredRun, Sequence[Evaluation]]) -> str:
    """Whom the runs played against, in words that follow the score's name. On one task, that must be the same."""
    by_task: dict[str, dict[str | None, str]] = {}
    for run, results in played.items():
        opponent = results[0].opponent if isinstance(results[0], MatchEvaluation) else None
        by_task.setdefault(run.task, {})[opponent] = run.name
    for task, opponents in by_task.items():
        if len(opponents) > 1:
            games = " and ".join(f"{name} plays {opponent or 'itself'}" for opponent, name in opponents.items())
            raise ValueError(f"on {task}, {games}; choose one --opponent for all")
    names = {opponent for opponents in by_task.values() for opponent in opponents}
    where = ", where there is an opponent," if None in names else ""
    return f"{where} against {listed(filter(None, names))}" if names != {None} else ""


def require_successes(played: Mapping[StoredRun, Sequence[Evaluation]]) -> None:
    told = {run.task for run, results in played.items() if pooled(results).successes is not None}
    if silent := sorted({run.task for run in played} - told):
        raise ValueError(f"success_rate needs info['is_success'], which no episode gave on {listed(silent)}")

"""fastrl eval."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from fastrl.cli.options import deterministic_option, env_option, env_options, max_episode_steps_option
from fastrl.cli.paths import EXISTING_PATH
from fastrl.cli.saved_policies import CHOICES, code_option, saved_policies, seeds_in, task_option
from fastrl.rollouts.evaluation import Evaluation, evaluate

# By task, or under None for a policy without tasks.
Scores = dict[int | None, Evaluation]


def scores_of(path: Path, **options: Any) -> Scores:
    saved = saved_policies(path, **{name: options.pop(name, None) for name in CHOICES})
    return {task: evaluate(policy, **arguments, **options) for task, (policy, arguments) in saved.items()}


def mean_of(scores: Scores) -> float:
    return float(np.mean([result.mean for result in scores.values()]))


def echo_scores(scores: Scores, prefix: str = "") -> None:
    for task, result in scores.items():
        click.echo(
            f"{prefix}{'' if task is None else f'task {task}: '}return {result.mean:.1f} +- {result.std:.1f},"
            f" length {result.lengths.mean():.1f}, over {len(result.returns)} episodes ({result.engine} engine)"
        )


def _spread(means: Sequence[float]) -> float:
    return float(np.std(means, ddof=1)) if len(means) > 1 else 0.0


def across_seeds(means: Sequence[float]) -> str:
    return (
        f"across {len(means)} seeds: return {np.mean(means):.1f} +- {_spread(means):.1f},"
        f" from {min(means):.1f} to {max(means):.1f}"
    )


def _as_json(scores: Scores) -> dict[str, object]:
    results = list(scores.values())
    returns, lengths = (np.concatenate([getattr(each, name) for each in results]) for name in ("returns", "lengths"))
    pooled = Evaluation(returns, lengths, results[0].engine)
    figures = {"mean": pooled.mean, "std": pooled.std, "episodes": len(returns), "engine": pooled.engine}
    tasks = {} if None in scores else {"tasks": {task: _as_json({None: result}) for task, result in scores.items()}}
    return figures | {"returns": returns.tolist(), "lengths": lengths.tolist()} | tasks


@click.command("eval")
@click.argument("path", type=EXISTING_PATH)
@click.option("--episodes", type=int, default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@deterministic_option
@max_episode_steps_option
@click.option("--threads", type=int, help="Threads to use.")
@task_option
@code_option
@env_option
@env_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate_command(path: Path, as_json: bool, **options: Any) -> None:
    """Score the policy of a file, a run folder or each seed in one."""
    by_seed = {seed: scores_of(folder, **options) for seed, folder in seeds_in(path).items()}
    means = [mean_of(scores) for scores in by_seed.values()]
    if by_seed and as_json:
        seeds = {seed: _as_json(scores) for seed, scores in by_seed.items()}
        click.echo(json.dumps({"mean": float(np.mean(means)), "std_across_seeds": _spread(means), "seeds": seeds}))
    elif by_seed:
        for seed, scores in by_seed.items():
            echo_scores(scores, f"seed {seed}: ")
        click.echo(across_seeds(means))
    elif as_json:
        click.echo(json.dumps(_as_json(scores_of(path, **options))))
    else:
        echo_scores(scores_of(path, **options))

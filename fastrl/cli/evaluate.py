"""fastrl eval."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from fastrl._base.values import percent, shown_return
from fastrl.cli.options import deterministic_option, env_option, env_options, max_episode_steps_option
from fastrl.cli.paths import EXISTING_PATH
from fastrl.cli.saved_policies import CHOICES, code_option, opponent_option, saved_policies, seeds_in, task_option
from fastrl.rollouts.evaluation import evaluate
from fastrl.rollouts.intervals import Interval, mean_interval
from fastrl.rollouts.scores import Evaluation, MatchEvaluation, TeamEvaluation, pooled

# By task, or under None for a policy without tasks.
Scores = dict[int | None, Evaluation]


def scores_of(path: Path, **options: Any) -> Scores:
    saved = saved_policies(path, **{name: options.pop(name, None) for name in CHOICES})
    return {task: evaluate(policy, **arguments, **options) for task, (policy, arguments) in saved.items()}


def mean_of(scores: Scores) -> float:
    return float(np.mean([result.mean for result in scores.values()]))


def success_rate_of(scores: Scores) -> float | None:
    return pooled(list(scores.values())).success_rate


def _success(rate: float | None) -> str:
    return "" if rate is None else f", success {percent(rate)}"


def _mean_rate(rates: Sequence[float | None]) -> float | None:
    """A seed whose episodes never gave the key has no successes."""
    return None if all(rate is None for rate in rates) else float(np.mean([rate or 0.0 for rate in rates]))


def _interval(bounds: Interval | None, unit: str) -> str:
    """It comes last in a line, so that programs find the other figures where they always were."""
    if bounds is None:
        return f"; one {unit} gives no interval"
    if bounds[0] == bounds[1]:
        return f"; every {unit} scored the same"
    return f"; 95% interval of the mean {shown_return(bounds[0])} to {shown_return(bounds[1])}"


def _rate_interval(bounds: Interval | None, what: str) -> str:
    return "" if bounds is None else f"; 95% interval of {what} {percent(bounds[0])} to {percent(bounds[1])}"


def _agents_as_text(result: Evaluation) -> list[str]:
    if isinstance(result, MatchEvaluation):
        seats = [f"as {agent}: {own.summary}" for agent, own in result.by_seat.items()]
        wins = _rate_interval(result.win_interval, "wins")
        return [f"against {result.opponent}: {result.summary}, {result.rating:+.0f} Elo{wins}", *seats]
    means = result.agent_means if isinstance(result, TeamEvaluation) else {}
    return [
        f"{agent}: {'took no part' if math.isnan(mean) else f'return {shown_return(mean)}'}"
        for agent, mean in means.items()
    ]


def _agents_as_json(result: Evaluation) -> dict[str, object]:
    def record(own: MatchEvaluation) -> dict[str, object]:
        return {name: getattr(own, name) for name in ("win_rate", "draw_rate", "loss_rate", "rating", "win_interval")}

    if isinstance(result, MatchEvaluation):
        seats = {agent: record(own) for agent, own in result.by_seat.items()}
        return {"opponent": result.opponent, **record(result), "seats": seats}
    if isinstance(result, TeamEvaluation):
        return {"agents": {agent: None if math.isnan(mean) else mean for agent, mean in result.agent_means.items()}}
    return {}


def echo_scores(scores: Scores, prefix: str = "") -> None:
    for task, result in scores.items():
        click.echo(
            f"{prefix}{'' if task is None else f'task {task}: '}"
            f"return {shown_return(result.mean)} +- {shown_return(result.std)}"
            f"{_success(result.success_rate)}, length {result.lengths.mean():.1f},"
            f" over {len(result.returns)} episodes ({result.engine} engine)"
            f"{_interval(result.interval, 'episode')}{_rate_interval(result.success_interval, 'success')}"
        )
        for line in _agents_as_text(result):
            click.echo(f"  {line}")


def _spread(means: Sequence[float]) -> float:
    return float(np.std(means, ddof=1)) if len(means) > 1 else 0.0


def across_seeds(means: Sequence[float], success_rates: Sequence[float | None]) -> str:
    return (
        f"across {len(means)} seeds: return {shown_return(float(np.mean(means)))} +- {shown_return(_spread(means))},"
        f" from {shown_return(min(means))} to {shown_return(max(means))}{_success(_mean_rate(success_rates))}"
        f"{_interval(mean_interval(means), 'seed')}"
    )


def _as_json(scores: Scores) -> dict[str, object]:
    whole = pooled(list(scores.values()))
    figures = {"mean": whole.mean, "std": whole.std, "success_rate": whole.success_rate}
    episodes = {"episodes": len(whole.returns), "engine": whole.engine}
    each = {"returns": whole.returns.tolist(), "lengths": whole.lengths.tolist()}
    successes = {} if whole.successes is None else {"successes": whole.successes.tolist()}
    if None in scores:
        intervals = {"interval": whole.interval, "success_interval": whole.success_interval}
        parts = _agents_as_json(scores[None])
    else:
        # The tasks share their seeds, so only the means over all tasks are independent of each other.
        intervals = {"interval": mean_interval(np.mean([result.returns for result in scores.values()], axis=0))}
        parts = {"tasks": {task: _as_json({None: result}) for task, result in scores.items()}}
    return {**figures, **episodes, **each, **successes, **parts, **intervals}


@click.command("eval")
@click.argument("path", type=EXISTING_PATH)
@click.option("--episodes", type=int, default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@deterministic_option
@max_episode_steps_option
@click.option("--threads", type=int, help="Threads to use.")
@task_option
@code_option
@opponent_option
@env_option
@env_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate_command(path: Path, as_json: bool, **options: Any) -> None:
    """Score the policy of a file, a run folder or each seed in one."""
    by_seed = {seed: scores_of(folder, **options) for seed, folder in seeds_in(path).items()}
    means = [mean_of(scores) for scores in by_seed.values()]
    rates = [success_rate_of(scores) for scores in by_seed.values()]
    if by_seed and as_json:
        seeds = {seed: _as_json(scores) for seed, scores in by_seed.items()}
        figures = {"mean": float(np.mean(means)), "std_across_seeds": _spread(means), "success_rate": _mean_rate(rates)}
        click.echo(json.dumps({**figures, "seeds": seeds, "interval": mean_interval(means)}))
    elif by_seed:
        for seed, scores in by_seed.items():
            echo_scores(scores, f"seed {seed}: ")
        click.echo(across_seeds(means, rates))
    elif as_json:
        click.echo(json.dumps(_as_json(scores_of(path, **options))))
    else:
        echo_scores(scores_of(path, **options))

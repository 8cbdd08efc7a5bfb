"""What `train` and `resume` share: running agents in their folders, and saying how they did."""

import contextlib
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from tqdm import tqdm

from fastrl._base.values import shown_return
from fastrl._ext import jit
from fastrl.cli.evaluate import echo_scores, mean_of, scores_of, success_rate_of
from fastrl.cli.imports import typed_modules
from fastrl.cli.paths import shown
from fastrl.runs.folder import BEST_NAME
from fastrl.runs.seats import Outcome
from fastrl.storage.checkpoints import CHECKPOINT_NAME
from fastrl.training.agent import AnyAgent
from fastrl.training.periodic_evaluation import episode_limit


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def _compilations_shown() -> Iterator[None]:
    """Explains why a first run stands still for a while."""
    level = jit.log.level
    handler = _AboveTheBar()
    jit.log.setLevel(logging.INFO)
    jit.log.addHandler(handler)
    try:
        yield
    finally:
        jit.log.removeHandler(handler)
        jit.log.setLevel(level)


def resume_command(folder: Path, agent: AnyAgent) -> str:
    env = ["--env", f"{agent.run.source.module}:{agent.run.source.id}"] if agent.run.source.module else []
    imports = [word for module in typed_modules() for word in ("--import", module)]
    return shlex.join(["fastrl", *imports, "resume", shown(folder), *env])


@contextlib.contextmanager
def resume_offered(command: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo(f"interrupted; continue with: {command}", err=True)
        raise


def learn_and_score(agent: AnyAgent, out: Path, quiet: bool, episodes: int | None) -> Outcome:
    if agent.steps >= agent.settings.total_steps:
        click.echo(
            f"{shown(out)} has done its {agent.settings.total_steps:,} steps; --total-steps extends it", err=True
        )
    with agent, contextlib.nullcontext() if quiet else _compilations_shown():
        agent.learn(out=out, progress=not quiet)
    click.echo(f"saved {shown(out / CHECKPOINT_NAME)} after {agent.steps:,} steps")
    if best := agent.run.best:
        score = shown_return(best["eval_return"])
        click.echo(f"saved {shown(out / BEST_NAME)}, which scored {score} after {best['steps']:,} steps")
    if not (episodes := agent.settings.eval_episodes if episodes is None else episodes):
        return Outcome()
    limit = episode_limit(agent.settings, agent.run.source)
    scores = scores_of(out, episodes=episodes, threads=agent.settings.threads, max_episode_steps=limit)
    echo_scores(scores)
    return Outcome(mean_of(scores), success_rate=success_rate_of(scores))


def run_one(agent: AnyAgent, out: Path, quiet: bool, eval_episodes: int | None = None) -> None:
    with resume_offered(resume_command(out, agent)):
        learn_and_score(agent, out, quiet, eval_episodes)

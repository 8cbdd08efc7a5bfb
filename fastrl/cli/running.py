"""What `train` and `resume` share: running agents in their folders, and saying how they did."""

import contextlib
import dataclasses
import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
from tqdm import tqdm

from fastrl._ext import jit
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.periodic_evaluation import episode_limit
from fastrl.cli.evaluate import across_seeds, echo_scores, mean_of, scores_of
from fastrl.runs.config import Config, config_of, write_config
from fastrl.runs.folder import BEST_NAME
from fastrl.runs.seed_folders import seed_folder
from fastrl.runs.tensorboard_log import require_tensorboard
from fastrl.storage.checkpoints import CHECKPOINT_NAME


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


@contextlib.contextmanager
def _resume_offered(folder: Path, agent: Agent) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        env = ["--env", f"{agent._source.module}:{agent._source.id}"] if agent._source.module else []
        click.echo(f"interrupted; continue with: {shlex.join(['fastrl', 'resume', str(folder), *env])}", err=True)
        raise


def _learn_and_score(agent: Agent, out: Path, quiet: bool, episodes: int | None) -> float | None:
    with agent, contextlib.nullcontext() if quiet else _compilations_shown():
        agent.learn(out=out, progress=not quiet)
    click.echo(f"saved {out / CHECKPOINT_NAME} after {agent.steps:,} steps")
    if best := agent._best:
        click.echo(f"saved {out / BEST_NAME}, which scored {best['eval_return']:.1f} after {best['steps']:,} steps")
    if not (episodes := agent.settings.eval_episodes if episodes is None else episodes):
        return None
    limit = episode_limit(agent.settings, agent._source)
    scores = scores_of(out, episodes=episodes, threads=agent.settings.threads, max_episode_steps=limit)
    echo_scores(scores)
    return mean_of(scores)


def run_one(agent: Agent, out: Path, quiet: bool, eval_episodes: int | None = None) -> None:
    with _resume_offered(out, agent):
        _learn_and_score(agent, out, quiet, eval_episodes)


def _shared_config(agent: Agent, seeds: Sequence[int]) -> Config:
    """The config of all the seeds, of which `agent` is one."""
    config = config_of(agent._description())
    settings = {name: value for name, value in config.settings.items() if name != "seed"}
    return dataclasses.replace(config, seeds=tuple(seeds), settings=settings)


def run_seeds(
    agent_for: Callable[[int], Agent],
    seeds: Sequence[int],
    out: Path,
    quiet: bool,
    eval_episodes: int | None = None,
    config: Config | None = None,
) -> None:
    """One after another in this process, which compiles only once. Their config tells `resume` of those to come."""
    means = []
    for number, seed in enumerate(seeds, 1):
        with agent_for(seed) as agent, _resume_offered(out, agent):
            if agent.settings.tensorboard:
                require_tensorboard()  # Before anything is written.
            if number == 1:
                write_config(out, config or _shared_config(agent, seeds))
            if not quiet:
                click.echo(f"seed {seed} ({number} of {len(seeds)})", err=True)
            means.append(_learn_and_score(agent, seed_folder(out, seed), quiet, eval_episodes))
    if scored := [mean for mean in means if mean is not None]:
        click.echo(across_seeds(scored))

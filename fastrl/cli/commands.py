"""fastrl train, resume, eval and list."""

import contextlib
import itertools
import json
import logging
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import fastrl
from fastrl._base import checks
from fastrl._ext import jit
from fastrl.algorithms.catalog import ALGORITHMS, load
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.settings import presets_of
from fastrl.algorithms.tenpo import TENPO
from fastrl.cli.options import SettingType, env_options, setting_options, typed_values
from fastrl.envs.registry import compiled_ids
from fastrl.rollouts.evaluation import Evaluation, evaluate
from fastrl.storage.checkpoints import CHECKPOINT_NAME, env_arguments, load_policy, read_checkpoint


class _Group(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not args[0].startswith("-") and not ctx.resilient_parsing:
            noun = "algorithm" if self.name == "train" else "command"
            args = [checks.choice(noun, args[0].lower(), self.commands), *args[1:]]
        return super().resolve_command(ctx, args)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(fastrl.__version__)
def commands() -> None:
    """Fast, trustworthy reinforcement learning on a CPU."""


@commands.group(cls=_Group, subcommand_metavar="ALGORITHM ENV [OPTIONS]")
def train() -> None:
    """Train an agent, save it in a run folder, and evaluate it."""


_quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")
_env_option = click.option("--env", metavar="ID", help="The environment, where the file cannot name it.")
_cluster_option = click.option(
    "--cluster", metavar="local|ADDRESS", help="Run the environments on Ray (ES and the on-policy algorithms)."
)
_eval_episodes_option = click.option(
    "--eval-episodes", type=click.IntRange(0), default=20, show_default=True, help="Episodes to evaluate at the end."
)


def _summary(result: Evaluation) -> str:
    return (
        f"return {result.mean:.1f} +- {result.std:.1f}, length {result.lengths.mean():.1f},"
        f" over {len(result.returns)} episodes ({result.engine} engine)"
    )


def _evaluate_file(path: Path, env: Any, env_kwargs: Any, engine: Any, workers: Any, **options: Any) -> Evaluation:
    stored = read_checkpoint(path, ["environment"]).get("environment")
    return evaluate(load_policy(path), **env_arguments(path, stored, env, env_kwargs, engine, workers), **options)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def _compilations_shown() -> Iterator[None]:
    """Explains why a first run stands still for a while."""
    level, handler = jit.log.level, _AboveTheBar()
    jit.log.setLevel(logging.INFO)
    jit.log.addHandler(handler)
    try:
        yield
    finally:
        jit.log.removeHandler(handler)
        jit.log.setLevel(level)


def _run(agent: Agent[Any], out: Path, quiet: bool, eval_episodes: int) -> None:
    with agent, contextlib.nullcontext() if quiet else _compilations_shown():
        try:
            agent.learn(out=out, progress=not quiet)
        except KeyboardInterrupt:
            env = ["--env", agent._config()["env"]] if agent._source.module else []
            click.echo(f"interrupted; continue with: {shlex.join(['fastrl', 'resume', str(out), *env])}", err=True)
            raise
    click.echo(f"saved {out / CHECKPOINT_NAME} after {agent.steps:,} steps")
    if eval_episodes:
        options = {"episodes": eval_episodes, "threads": agent.settings.threads}
        if isinstance(agent, TENPO):  # Its policy needs a task's latent.
            for task, result in enumerate(agent.evaluate_tasks(**options)):
                click.echo(f"task {task}: {_summary(result)}")
        else:
            click.echo(_summary(_evaluate_file(out, None, None, None, None, **options)))


def _unused_folder(algorithm: str, env: str) -> Path:
    stem = re.sub(r"[^\w.-]", "_", f"{algorithm}-{env}")
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())


def _add_train_command(algorithm: type[Agent[Any]]) -> None:
    @train.command(algorithm.name, help=algorithm.__doc__)
    @click.argument("env")
    @click.option("--out", type=Path, help="A new run folder.  [default: runs/ALGORITHM-ENV-N]")
    @click.option("--preset/--no-preset", help="Use the id's tuned settings, if it has any.  [default: true]")
    @env_options
    @_cluster_option
    @_eval_episodes_option
    @_quiet_option
    @click.pass_context
    def command(
        context: click.Context, env: str, out: Path | None, quiet: bool, eval_episodes: int, **rest: Any
    ) -> None:
        agent = algorithm(env, **typed_values(context, rest))
        _run(agent, out or _unused_folder(algorithm.name, env), quiet, eval_episodes)

    command.params.extend(setting_options(algorithm.settings_class))


for _algorithm in ALGORITHMS.values():
    _add_train_command(_algorithm)


@commands.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--total-steps", type=SettingType(int), help="A new length for the run; schedules follow it.")
@click.option("--threads", type=int, help="Threads for rollouts.")
@click.option("--out", type=Path, help="Continue in a new run folder.")
@_env_option
@env_options
@_cluster_option
@_eval_episodes_option
@_quiet_option
def resume(run: Path, out: Path | None, quiet: bool, eval_episodes: int, **changes: Any) -> None:
    """Continue a run from its last checkpoint."""
    if out is None and run.is_file() and run.name != CHECKPOINT_NAME:
        raise ValueError(f"{run} is not in a run folder; give one with --out")
    agent = load(run, **changes)
    if agent.steps >= agent.settings.total_steps:
        click.echo(f"the run has done its {agent.settings.total_steps:,} steps; --total-steps extends it", err=True)
    _run(agent, out or (run.parent if run.is_file() else run), quiet, eval_episodes)


@commands.command("eval")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--episodes", type=int, default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--deterministic/--stochastic", default=True, help="Take the likeliest actions (the default), or sample.")
@click.option("--max-episode-steps", type=int, help="Cut episodes at this length.")
@click.option("--threads", type=int, help="Threads to use.")
@_env_option
@env_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate_command(as_json: bool, **arguments: Any) -> None:
    """Score the policy of a run folder or file."""
    result = _evaluate_file(**arguments)
    figures = {"mean": result.mean, "std": result.std, "episodes": len(result.returns), "engine": result.engine}
    episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
    click.echo(json.dumps(figures | episodes) if as_json else _summary(result))


@commands.command("list")
def list_command() -> None:
    """Show the algorithms, their presets and the compiled environments."""
    click.echo("Algorithms, with the environments that have presets:")
    for name in ALGORITHMS:
        click.echo(f"  {name:6}{', '.join(presets_of(name))}".rstrip())
    click.echo("Compiled environments (any other Gymnasium id runs in Python):")
    for env_id in compiled_ids():
        click.echo(f"  {env_id}")

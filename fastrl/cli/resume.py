"""fastrl resume."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from fastrl.algorithms.catalog import ALGORITHMS, load
from fastrl.cli.config_arguments import agent_arguments, checked_config
from fastrl.cli.options import (
    Arguments,
    SettingType,
    cluster_option,
    env_option,
    env_options,
    jobs_option,
    quiet_option,
)
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH
from fastrl.cli.placement import plan_seeds
from fastrl.cli.running import run_one
from fastrl.cli.seeds import Training, run_seeds
from fastrl.graphs.runner import RUNNERS
from fastrl.runs.config import CONFIG_NAME
from fastrl.runs.seed_folders import seed_folder
from fastrl.storage.checkpoints import CHECKPOINT_NAME, checkpoint_file
from fastrl.training.agent import AnyAgent


def _loaded(run: Path, tensorboard: bool | None = None, at_least: int = 0, **changes: Any) -> AnyAgent:
    agent = load(run, **changes)
    if tensorboard is not None:
        agent.run.change_settings(tensorboard=tensorboard)
    if agent.settings.total_steps < at_least:
        agent.run.change_settings(total_steps=at_least)
    return agent


def _resume_seeds(
    run: Path, out: Path | None, quiet: bool, eval_episodes: int | None, jobs: int | None, changes: Arguments
) -> None:
    config = checked_config(run)
    if config.seeds is None:
        if any(run.glob("checkpoints/step-*.h5")):
            checkpoint_file(run)  # Its error names the latest of them.
        raise ValueError(f"{run} has no {CHECKPOINT_NAME}; `fastrl train --config {run}` starts it anew")
    if out is not None:
        raise ValueError(f"--out does not apply to several seeds; copy the folder {run}, and resume the copy")
    cluster = changes.pop("cluster", None)
    arguments = agent_arguments(config, changes, env_flag="--env ")
    algorithm = ALGORITHMS[str(config.algorithm)]

    def agent_for(seed: int, cluster: str | None) -> AnyAgent:
        folder = seed_folder(run, seed)
        if (folder / CHECKPOINT_NAME).exists():
            # The config has the length that an earlier resume may have given to only some of the seeds.
            return _loaded(folder, at_least=arguments.get("total_steps", 0), cluster=cluster, **changes)
        return algorithm(**arguments, seed=seed, cluster=cluster)

    lasting = {name: changes[name] for name in ("total_steps", "tensorboard", "runner") if name in changes}
    updated = dataclasses.replace(config, settings=config.settings | lasting)
    plan = plan_seeds(algorithm, arguments, config.seeds, run, jobs, cluster)
    run_seeds(Training(agent_for, run, quiet, eval_episodes), config.seeds, plan, updated)


@click.command()
@click.argument("run", type=EXISTING_PATH)
@click.option("--total-steps", type=SettingType(int), help="A new length for the run; schedules follow it.")
@click.option("--threads", type=int, help="Threads to use.")
@click.option("--runner", type=click.Choice(RUNNERS), help="What runs the updates from here on.")
@click.option("--out", type=ANY_PATH, help="Continue in a new run folder.")
@env_option
@env_options
@cluster_option
@click.option("--tensorboard/--no-tensorboard", default=None, help="Log the whole run for TensorBoard, or stop.")
@click.option("--eval-episodes", type=click.IntRange(0), help="Episodes to evaluate at the end.  [default: the run's]")
@jobs_option
@quiet_option
def resume(
    run: Path, out: Path | None, quiet: bool, eval_episodes: int | None, jobs: int | None, **options: Any
) -> None:
    """Continue a run, or all its seeds, from the last checkpoint."""
    changes = {name: value for name, value in options.items() if value is not None}
    if (run / CONFIG_NAME).exists() and not (run / CHECKPOINT_NAME).exists():
        _resume_seeds(run, out, quiet, eval_episodes, jobs, changes)
    elif jobs is not None:
        raise ValueError(f"--jobs is for a folder of several seeds, which {run} is not")
    elif out is None and run.is_file() and run.name != CHECKPOINT_NAME:
        raise ValueError(f"{run} is not a run folder's {CHECKPOINT_NAME}; give a new folder with --out")
    else:
        run_one(_loaded(run, **changes), out or (run.parent if run.is_file() else run), quiet, eval_episodes)

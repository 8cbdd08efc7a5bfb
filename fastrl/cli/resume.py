"""fastrl resume."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from fastrl._base.treefile import read_tree
from fastrl.algorithms.catalog import KNOWN, load
from fastrl.cli.config_arguments import agent_arguments, checked_config
from fastrl.cli.imports import algorithm_named
from fastrl.cli.options import (
    Arguments,
    SettingType,
    cluster_option,
    env_option,
    env_options,
    flag_type,
    jobs_option,
    quiet_option,
    typed_values,
)
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH
from fastrl.cli.placement import plan_seeds
from fastrl.cli.running import run_one
from fastrl.cli.seeds import Training, run_seeds
from fastrl.graphs.runner import RUNNERS
from fastrl.runs.config import CONFIG_NAME
from fastrl.runs.seed_folders import seed_folder
from fastrl.storage.checkpoints import CHECKPOINT_NAME, checkpoint_file, interpreting
from fastrl.training.agent import AnyAgent
from fastrl.training.arguments import require_changeable, require_known
from fastrl.training.fields import Change, declared
from fastrl.training.own_code import CODE_SETTINGS


def _loaded(run: Path, at_least: int = 0, **changes: Any) -> AnyAgent:
    agent = load(run, **changes)
    return agent.set(total_steps=at_least) if agent.settings.total_steps < at_least else agent


def _read_settings(algorithm: type[AnyAgent], typed: Arguments) -> Arguments:
    """A flag's text means what the run's algorithm says, which is known only now."""
    require_known(algorithm.__name__, algorithm.settings_class, typed)
    fields = declared(algorithm.settings_class)
    settings = {}
    for name, text in typed.items():
        try:
            settings[name] = flag_type(fields[name]).convert(text, None, None)
        except click.BadParameter as error:
            raise ValueError(f"--{name.replace('_', '-')}: {error.message}") from None
    return settings


def _stored_algorithm(run: Path) -> type[AnyAgent]:
    stored = read_tree(checkpoint_file(run), ["agent"], ["algorithm"])
    with interpreting(run):
        return algorithm_named(stored["algorithm"])


def _resume_seeds(
    run: Path,
    out: Path | None,
    quiet: bool,
    eval_episodes: int | None,
    jobs: int | None,
    changes: Arguments,
    typed: Arguments,
) -> None:
    config = checked_config(run)
    if config.seeds is None:
        if any(run.glob("checkpoints/step-*.h5")):
            checkpoint_file(run)  # Its error names the latest of them.
        raise ValueError(f"{run} has no {CHECKPOINT_NAME}; `fastrl train --config {run}` starts it anew")
    if out is not None:
        raise ValueError(f"--out does not apply to several seeds; copy the folder {run}, and resume the copy")
    cluster = changes.pop("cluster", None)
    algorithm = KNOWN[str(config.algorithm)]
    changes |= _read_settings(algorithm, typed)
    lasting = {
        name: changes[name] for name in changes if name in declared(algorithm.settings_class).keys() - CODE_SETTINGS
    }
    require_changeable(algorithm.settings_class(**config.settings), lasting, Change.ON_LOAD)
    algorithm.settings_class(**config.settings | lasting)  # A bad value must not reach the config.
    lasting.pop("threads", None)  # They belong to this machine.
    arguments = agent_arguments(config, changes, env_flag="--env ")

    def agent_for(seed: int, cluster: str | None) -> AnyAgent:
        folder = seed_folder(run, seed)
        if (folder / CHECKPOINT_NAME).exists():
            # The config has the length that an earlier resume may have given to only some of the seeds.
            return _loaded(folder, at_least=arguments.get("total_steps", 0), cluster=cluster, **changes)
        return algorithm(**arguments, seed=seed, cluster=cluster)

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
@click.pass_context
def resume(
    context: click.Context,
    run: Path,
    out: Path | None,
    quiet: bool,
    eval_episodes: int | None,
    jobs: int | None,
    **options: Any,
) -> None:
    """Continue a run, or all its seeds, from the last checkpoint.

    Any setting that can change is also a flag, as for `fastrl train`: `fastrl resume RUN --learning-rate 1e-5`.

    --env-kwargs are added to the stored ones. If that changes them, the task is a new one, so the run needs a new --out
    and starts without a best policy.

    For a folder of several seeds, this also starts the seeds that had not begun. Such a folder takes no --out, so copy
    it to make a branch.
    """
    changes = typed_values(context, options)
    typed = {name: changes.pop(name) for name in _further_settings if name in changes}
    if (run / CONFIG_NAME).exists() and not (run / CHECKPOINT_NAME).exists():
        _resume_seeds(run, out, quiet, eval_episodes, jobs, changes, typed)
    elif jobs is not None:
        raise ValueError(f"--jobs is for a folder of several seeds, which {run} is not")
    elif out is None and run.is_file() and run.name != CHECKPOINT_NAME:
        raise ValueError(f"{run} is not a run folder's {CHECKPOINT_NAME}; give a new folder with --out")
    else:
        changes |= _read_settings(_stored_algorithm(run), typed) if typed else {}
        run_one(_loaded(run, **changes), out or (run.parent if run.is_file() else run), quiet, eval_episodes)


_further_settings: list[str] = []


def add_setting_flags() -> None:
    """For every algorithm that is known by now. Also for fixed settings, which then get a better answer."""
    taken = {each.name for each in resume.params}
    fields = {name: field for each in KNOWN.values() for name, field in declared(each.settings_class).items()}
    for name, field in fields.items():
        if name not in taken:
            flag = name.replace("_", "-")
            flags = f"--{flag}/--no-{flag}" if field.type is bool else f"--{flag}"
            resume.params.append(click.Option([flags], default=None, hidden=True))
            _further_settings.append(name)


add_setting_flags()

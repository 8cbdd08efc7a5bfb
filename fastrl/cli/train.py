"""fastrl train."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import click

from fastrl._base.paths import full_path
from fastrl.algorithms.catalog import KNOWN
from fastrl.cli.algorithm_commands import (
    AlgorithmCommand,
    AlgorithmCommands,
    preset_name_option,
    preset_option,
    summary_of,
    typed_arguments,
)
from fastrl.cli.config_arguments import agent_arguments, checked_config
from fastrl.cli.options import (
    cluster_option,
    env_options,
    jobs_option,
    quiet_option,
    setting_options,
)
from fastrl.cli.paths import ANY_PATH
from fastrl.cli.placement import plan_seeds
from fastrl.cli.running import run_one
from fastrl.cli.seeds import Training, run_seeds
from fastrl.runs.config import Config
from fastrl.runs.folder import is_unused
from fastrl.runs.seed_folders import check_seeds
from fastrl.training.agent import AnyAgent


@click.group(cls=AlgorithmCommands, subcommand_metavar="ALGORITHM ENV [OPTIONS]")
def train() -> None:
    """Train an agent, save it in a run folder, and evaluate it.

    `fastrl train --config FILE [OPTIONS]` takes the algorithm, the environment and the settings from a TOML file or a
    run folder. The file may hold up to 256 KiB, and these keys:

    \b
    algorithm, env    As on the command line, which may give them instead.
    engine, workers,  As their flags. A run writes preset = false, because
    preset, seeds     its settings already include the preset.
    [env_kwargs]      A table. For values that TOML lacks, such as None or a
                      tuple, write env_kwargs as text, as for the flag.
    [settings]        TOML values, or text as for the flags. "none" is None.
                      Paths start from the working folder. Put a Windows
                      path in single quotes.
    subclass          The name of your own class, if that trained the run.
                      It is never imported.
    not_stored        Arguments that were Python objects. Give each again as
                      a flag, or remove it from this list.
    format_version    1, which is also the default.

    With --seeds, each seed gets one core, or N cores with --threads N or --workers N. Fewer seeds than cores share all
    of them. With --jobs 1, the seeds train in turn in the command's own process. Ctrl-C and SIGTERM let every running
    seed finish its iteration and save. If the command is killed, its seeds have 30 seconds to do the same, except on a
    cluster, where they end at once.
    """


@contextlib.contextmanager
def _claimed_folder(algorithm: str, env: str) -> Iterator[Path]:
    """Made at once, so that commands that start together get one each."""
    stem = re.sub(r"[^\w.-]", "_", f"{algorithm}-{env}")
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := full_path("runs") / f"{stem}-{number}").mkdir(parents=True)
            break
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # Only if nothing was written.
            folder.parent.rmdir()


@functools.cache
def _command_of(algorithm: type[AnyAgent]) -> click.Command:
    @click.command(algorithm.name, cls=AlgorithmCommand, help=summary_of(algorithm))
    @click.argument("env", required=False)
    @click.option("--config", type=ANY_PATH, metavar="FILE", help="A config.toml or a run folder. Flags win over it.")
    @click.option("--out", type=ANY_PATH, help="A new run folder.  [default: runs/ALGORITHM-ENV-N]")
    @click.option("--seeds", metavar="LIST", help="Train once for each, such as 0,1,2 or 0-4, in OUT/seed-N.")
    @jobs_option
    @preset_option
    @preset_name_option
    @env_options
    @cluster_option
    @quiet_option
    @click.pass_context
    def command(
        context: click.Context,
        config: Path | None,
        out: Path | None,
        seeds: str | None,
        jobs: int | None,
        quiet: bool,
        **rest: object,
    ) -> None:
        typed = typed_arguments(context, rest)
        stored = checked_config(config, algorithm.name) if config else Config()
        if seeds is not None and "seed" in typed:
            raise ValueError("give either --seed or --seeds")
        chosen = check_seeds("--seeds", seeds) if seeds is not None else None if "seed" in typed else stored.seeds
        if chosen is None and jobs is not None:
            raise ValueError("--jobs is for several seeds; give --seeds too")
        arguments = agent_arguments(stored, typed)
        out = out or context.with_resource(_claimed_folder(algorithm.name, arguments["env"]))
        if chosen is None:
            run_one(algorithm(**arguments), out, quiet)
        elif is_unused(out):
            arguments.pop("seed", None)
            plan = plan_seeds(algorithm, arguments, chosen, out, jobs, arguments.pop("cluster", None))
            training = Training(lambda seed, cluster: algorithm(**arguments, seed=seed, cluster=cluster), out, quiet)
            run_seeds(training, chosen, plan)
        else:
            raise ValueError(f"the folder {out} is not empty; choose another one, or continue with `fastrl resume`")

    command.params.extend(setting_options(algorithm.settings_class))
    return command


def add_algorithms() -> None:
    """Gives `train` a command for each that is known by now."""
    for algorithm in KNOWN.values():
        train.add_command(_command_of(algorithm))


add_algorithms()

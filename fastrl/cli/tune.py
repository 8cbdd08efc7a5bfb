"""fastrl tune."""

import contextlib
import dataclasses
import functools
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from fastrl._base.errors import FileFormatError
from fastrl._base.values import shown_return
from fastrl.algorithms.catalog import KNOWN
from fastrl.cli.algorithm_commands import (
    AlgorithmCommand,
    AlgorithmCommands,
    preset_name_option,
    preset_option,
    summary_of,
    typed_arguments,
)
from fastrl.cli.config_arguments import agent_arguments, checked_config, setting_value
from fastrl.cli.failures import FAILED
from fastrl.cli.options import Arguments, env_options, quiet_option, setting_options
from fastrl.cli.paths import ANY_PATH, shown
from fastrl.cli.placement import InTurn, SideBySide, plan_trials
from fastrl.cli.running import resume_offered
from fastrl.cli.seeds import shared_config
from fastrl.cli.studies import Check, Messages, Search, Trainer, in_words
from fastrl.runs.config import Config, config_file, write_config
from fastrl.runs.lock import holding
from fastrl.training.agent import AnyAgent
from fastrl.tuning.pruning import import_optuna
from fastrl.tuning.space import Space, normalized, space_for
from fastrl.tuning.study import MAX_TRIALS, TRIALS_NAME, UNTUNED, WINNER_NAME, Study, Trial, refuse_foreign
from fastrl.tuning.task import MAX_SEEDS, require_score, seeds_of, task_of
from fastrl.tuning.trials import FOLDER_SETTINGS, RETURN, recorded_warnings
from fastrl.tuning.verdict import summary, verdict


@dataclasses.dataclass(frozen=True)
class _Options:
    """The command's own flags, as opposed to the agent's."""

    config: Path | None
    out: Path
    trials: int
    trial_seeds: int
    check_seeds: int
    metric: str
    prune: bool
    jobs: int | None
    cluster: str | None
    quiet: bool


_OWN_FLAGS = [field.name for field in dataclasses.fields(_Options)]


class _TuneCommands(AlgorithmCommands):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for algorithm in KNOWN.values():  # Only now, so that other commands do not wait for it.
            self.add_command(_command_of(algorithm))
        return super().parse_args(ctx, args)


@click.group(cls=_TuneCommands, subcommand_metavar="ALGORITHM ENV --out DIR [OPTIONS]")
def tune() -> None:
    """Search for better settings, and check the winner on fresh seeds.

    It leaves DIR/best.toml for `fastrl train --config`. Settings that are given stay fixed, and the [search] table of
    a --config changes what is searched. The same command continues an interrupted study.
    `fastrl tune ALGORITHM --help` lists the options, such as --trials.
    """


def _space(agent: AnyAgent, file: Path | None, stored: Config, typed: Arguments) -> Space:
    try:
        table = normalized(stored.search or {})
        searched = [name for name, entry in table.items() if entry is not False]
        if both := [name for name in searched if name in stored.settings]:
            raise ValueError(f"{both[0]} also has a fixed value in the file; keep one of the two")
        space = space_for(agent, table, {*stored.settings, *typed}, setting_value)
    except (TypeError, ValueError) as error:
        if file is None:
            raise
        raise FileFormatError(f"cannot use the [search] table of {config_file(file)}: {error}") from None
    if not space.dimensions:
        raise ValueError(
            "nothing is left to search: give fewer settings a fixed value, or name some in the [search] table of a"
            " --config"
        )
    for name in searched:
        if name in typed:
            warnings.warn(f"{name} is in the [search] table, but its flag fixes it", stacklevel=2)
    return space


def _warn_of_unused(stored: Config, arguments: Arguments, space: Space, trials: int) -> None:
    if stored.seeds:
        warnings.warn("the config's seeds are not used; --trial-seeds and --check-seeds set how many", stacklevel=2)
    for name, unused in FOLDER_SETTINGS.items():
        if arguments.get(name, unused) != unused:
            warnings.warn(f"{name} goes into {WINNER_NAME}, but the trials do not use it", stacklevel=2)
    if space.size + 1 < trials:
        warnings.warn(f"the space has only {space.size:.0f} combinations, so some trials will repeat", stacklevel=2)


def _announce(study: Study, options: _Options, steps: int, plan: InTurn | SideBySide, messages: Messages) -> None:
    place = ""
    if isinstance(plan, SideBySide):
        place = f", {plan.seats} at a time{' on the cluster' if plan.cluster else ''}"
    finished = len(study.trials) - len(study.having("unfinished"))
    done = f"; {finished} are finished" if finished else ""
    messages.progress(f"{options.trials} trials, each of {len(study.seeds)} x {steps:,} steps{place}{done}")
    width = max(map(len, study.space.dimensions))
    for name, dimension in study.space.dimensions.items():
        messages.progress(f"  {name:{width}}  {dimension}")


def _write_winner(study: Study, winner: Trial, trainer: Trainer) -> str:
    """Writes every setting, so that no preset or default can change the run. Returns the command that trains it."""
    with (
        contextlib.chdir(trainer.working_folder),
        warnings.catch_warnings(action="ignore"),  # Its trial has given them.
        trainer.agent(**study.settings_of(winner)) as agent,
    ):
        config = dataclasses.replace(shared_config(agent, ()), seeds=None)
    write_config(study.folder, config, WINNER_NAME)
    # No file may name code to import, so that must be typed again.
    imports = [word for module in trainer.modules for word in ("--import", module)]
    env = [str(config.env)] if ":" in str(config.env) else []
    command = shlex.join(["fastrl", *imports, "train", "--config", shown(study.folder / WINNER_NAME), *env])
    return " ".join([command, *(f"--{name.replace('_', '-')} ..." for name in config.not_stored)])


def _echo_search(study: Study, winner: Trial, metric: str) -> None:
    counts = ", ".join(f"{len(study.having(state))} {state}" for state in ("complete", "pruned", "failed"))
    click.echo(f"trials: {counts}; see {shown(study.folder / TRIALS_NAME)}")
    score = f"{metric} {shown_return(winner.result.score)}"
    if winner.number == UNTUNED:
        click.echo(f"No trial beat the untuned settings, which had {score}.")
        return
    untuned = study.trials[UNTUNED].result
    rival = f"had {shown_return(untuned.score)}" if untuned.state == "complete" else "failed"
    click.echo(f"Trial {winner.number} won with {score}, where the untuned settings {rival}:")
    click.echo(f"  {in_words(study.settings_of(winner))}")


def _echo_check(checked: dict[str, Trial], seeds: Sequence[int]) -> None:
    if not seeds:
        click.echo("Nothing was checked on fresh seeds, so the winning score is likely too high.")
        return
    results = {name: [trial.checks[seed] for seed in seeds] for name, trial in checked.items()}
    click.echo(f"Interquartile mean on fresh seeds ({len(seeds)} for each):")
    for name, own in results.items():
        click.echo(f"  {name:8} {summary(own)}")
    if "winner" in results:
        click.echo(verdict(results["winner"], results["untuned"]))


def _conclude(
    study: Study, trainer: Trainer, plan: InTurn | SideBySide, fresh_seeds: Sequence[int], messages: Messages
) -> None:
    if (winner := study.winner) is None:
        table = shown(study.folder / TRIALS_NAME)
        click.echo(f"error: every trial failed (see {table}); the first: {study.trials[0].result.error}", err=True)
        sys.exit(FAILED)
    command = _write_winner(study, winner, trainer)
    checked = {"untuned": study.trials[UNTUNED]} | ({} if winner.number == UNTUNED else {"winner": winner})
    Check(study, messages, list(checked.values()), fresh_seeds).run(trainer, plan)
    _echo_search(study, winner, trainer.metric)
    _echo_check(checked, fresh_seeds)
    click.echo(f"saved {shown(study.folder / WINNER_NAME)}; train with: {command}")


def _tune(algorithm: type[AnyAgent], typed: Arguments, options: _Options) -> None:
    import_optuna()
    stored = checked_config(options.config, algorithm.name) if options.config else Config()
    arguments = agent_arguments(dataclasses.replace(stored, search=None), typed)
    refuse_foreign(options.out)
    with recorded_warnings() as cautions, contextlib.chdir(Path.cwd()):
        # Some defaults follow total_steps, so the trials are all given the one that `train` would have taken.
        if "total_steps" not in arguments:
            with algorithm(**arguments) as agent:
                arguments["total_steps"] = agent.settings.total_steps
        with algorithm(**arguments) as agent:
            seeds, fresh_seeds = seeds_of(agent.settings.seed, options.trial_seeds, options.check_seeds)
            space = _space(agent, options.config, stored, typed)
            require_score(agent, options.metric)
            task = task_of(agent, space, seeds, options.metric)
        _warn_of_unused(stored, arguments, space, options.trials)
    del agent  # Its replay memory may be large.
    trainer = Trainer(algorithm, arguments, options.metric)
    wanted = min(options.jobs or MAX_TRIALS, max(options.trials, 2 * options.check_seeds))
    plan = plan_trials(arguments, wanted, options.out, options.cluster)
    messages = Messages(options.quiet)
    with holding(options.out), resume_offered("the same command"):
        study = Study(options.out, task, space, seeds)
        study.save()  # A kill may have left the tables one step behind.
        for text in cautions:
            messages.once(f"warning: {text}")
        _announce(study, options, arguments["total_steps"], plan, messages)
        Search(study, messages, options.trials, options.prune).run(trainer, plan)
        _conclude(study, trainer, plan, fresh_seeds, messages)


@functools.cache
def _command_of(algorithm: type[AnyAgent]) -> click.Command:
    @click.command(algorithm.name, cls=AlgorithmCommand, help=summary_of(algorithm))
    @click.argument("env", required=False)
    @click.option("--out", type=ANY_PATH, required=True, metavar="DIR", help="A new folder, or a study to continue.")
    @click.option(
        "--trials",
        type=click.IntRange(1, MAX_TRIALS),
        default=30,
        show_default=True,
        help="How many the study should have, counting those that are finished.",
    )
    @click.option("--config", type=ANY_PATH, metavar="FILE", help="Fixed settings, and a [search] table. Flags win.")
    @click.option(
        "--trial-seeds",
        type=click.IntRange(1, MAX_SEEDS),
        default=3,
        show_default=True,
        help="Seeds that each trial trains on.",
    )
    @click.option(
        "--check-seeds",
        type=click.IntRange(0, MAX_SEEDS),
        default=5,
        show_default=True,
        help="Fresh seeds for the winner and the untuned settings.",
    )
    @click.option(
        "--metric",
        default=RETURN,
        show_default=True,
        metavar="NAME",
        help="What to maximise, such as eval_success_rate.",
    )
    @click.option(
        "--prune/--no-prune", default=True, show_default=True, help="Stop trials that score below the median."
    )
    @click.option("--jobs", type=click.IntRange(1), help="The most trials at once.  [default: as the cores allow]")
    @click.option("--cluster", metavar="local|auto|HOST:PORT", help="Run the trials on Ray.")
    @preset_option
    @preset_name_option
    @env_options
    @quiet_option
    @click.pass_context
    def command(context: click.Context, /, **values: Any) -> None:
        options = _Options(**{name: values.pop(name) for name in _OWN_FLAGS})
        _tune(algorithm, typed_arguments(context, values), options)

    # A setting of a user's algorithm that is named like one of our flags can still come from a config.
    command.params.extend(each for each in setting_options(algorithm.settings_class) if each.name not in _OWN_FLAGS)
    return command

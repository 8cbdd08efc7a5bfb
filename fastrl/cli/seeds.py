"""Trains several seeds of one run, and says how they did."""

import collections
import contextlib
import dataclasses
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from fastrl._base.errors import FileFormatError
from fastrl.cli.dealing import deal
from fastrl.cli.evaluate import across_seeds
from fastrl.cli.failures import FAILED, brief_warnings, explain
from fastrl.cli.imports import import_modules, typed_modules
from fastrl.cli.placement import InTurn, SideBySide
from fastrl.cli.running import learn_and_score, resume_command, resume_offered
from fastrl.runs.config import Config, config_of
from fastrl.runs.parent_folder import holding_seeds
from fastrl.runs.seats import Outcome
from fastrl.runs.seed_folders import seed_folder
from fastrl.runs.tensorboard_log import require_tensorboard
from fastrl.training.agent import AnyAgent, description_of


@dataclasses.dataclass(frozen=True)
class Training:
    """Trains any seed in its folder, in this process or another. A failure is printed, so that the others go on."""

    agent_for: Callable[[int, str | None], AnyAgent]  # by seed and cluster
    out: Path
    quiet: bool
    eval_episodes: int | None = None
    # Each seed starts here, wherever the environments of the one before have gone.
    working_folder: Path = dataclasses.field(default_factory=Path.cwd)
    modules: tuple[str, ...] = dataclasses.field(default_factory=typed_modules)

    def __call__(self, seed: int, cluster: str | None = None) -> Outcome:
        try:
            with brief_warnings(), contextlib.chdir(self.working_folder):
                import_modules(self.modules)
                agent = self.agent_for(seed, cluster)
                return learn_and_score(agent, seed_folder(self.out, seed), self.quiet, self.eval_episodes)
        except Exception as error:
            if (status := explain(error)) is None:
                traceback.print_exception(error)
            return Outcome(status=status or FAILED)


def _any_agent(training: Training, seeds: Sequence[int], cluster: str | None) -> AnyAgent:
    """Making one finds bad input before anything is written. A damaged checkpoint is only its own seed's trouble."""
    with warnings.catch_warnings(action="ignore"):  # Each seed gives them when its turn comes.
        for seed in seeds[:-1]:
            with contextlib.suppress(FileFormatError):
                return training.agent_for(seed, cluster)
        return training.agent_for(seeds[-1], cluster)


def shared_config(agent: AnyAgent, seeds: Sequence[int]) -> Config:
    """The config of all the seeds, of which `agent` is one."""
    config = config_of(description_of(agent))
    settings = {name: value for name, value in config.settings.items() if name != "seed"}
    return dataclasses.replace(config, seeds=tuple(seeds), settings=settings)


def _in_turn(training: Training, seeds: Sequence[int], plan: InTurn) -> dict[int, Outcome]:
    outcomes = {}
    for number, seed in enumerate(seeds, 1):
        if not training.quiet:
            click.echo(f"seed {seed} ({number} of {len(seeds)})", err=True)
        outcomes[seed] = training(seed, plan.cluster)
    return outcomes


class _Seeds:
    """The seeds as work for a dealer."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._waiting = collections.deque(seeds)
        self.outcomes: dict[int, Outcome] = {}

    def take(self) -> int | None:
        return self._waiting.popleft() if self._waiting else None

    def label(self, seed: int) -> str:
        return f"seed {seed}"

    def finish(self, seed: int, outcome: Outcome) -> None:
        self.outcomes[seed] = outcome

    def lose(self, seed: int, reason: str) -> None:
        click.echo(f"seed {seed}: error: {reason}", err=True)
        self.outcomes[seed] = Outcome(status=FAILED)


def _side_by_side(training: Training, seeds: Sequence[int], plan: SideBySide) -> dict[int, Outcome]:
    if not training.quiet:
        place = " on the cluster" if plan.cluster else ""
        click.echo(f"{len(seeds)} seeds, {plan.seats} at a time{place}", err=True)
    work = _Seeds(seeds)
    deal(training, work, plan)
    return work.outcomes


def _train_all(training: Training, seeds: Sequence[int], plan: InTurn | SideBySide) -> dict[int, Outcome]:
    if isinstance(plan, InTurn):
        return _in_turn(training, seeds, plan)
    return _side_by_side(training, seeds, plan)


def run_seeds(
    training: Training, seeds: Sequence[int], plan: InTurn | SideBySide, config: Config | None = None
) -> None:
    """Their config tells `resume` of those that have not begun."""
    cluster = plan.cluster if isinstance(plan, InTurn) else None
    is_new = config is None
    with contextlib.chdir(training.working_folder), _any_agent(training, seeds, cluster) as agent:
        if agent.settings.tensorboard:
            require_tensorboard()
        config = config or shared_config(agent, seeds)
        command = resume_command(training.out, agent)
    del agent  # Its replay memory may be large.
    with holding_seeds(training.out, config, is_new), resume_offered(command):
        outcomes = _train_all(training, seeds, plan)
    if scores := [score for seed in seeds if (score := outcomes[seed].score) is not None]:
        rates = [outcomes[seed].success_rate for seed in seeds if outcomes[seed].score is not None]
        click.echo(across_seeds(scores, rates))
    if failed := [seed for seed in seeds if outcomes[seed].status]:
        names = ", ".join(map(str, failed))
        click.echo(f"error: {len(failed)} of {len(seeds)} seeds failed ({names}); try again with: {command}", err=True)
        sys.exit(min(outcomes[seed].status for seed in failed))

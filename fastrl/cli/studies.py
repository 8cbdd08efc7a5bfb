"""Runs the trials of a study and the check of its winner, and says how they did."""

import abc
import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from fastrl._base.values import shown_return
from fastrl.cli.dealing import deal
from fastrl.cli.imports import import_modules, typed_modules
from fastrl.cli.options import Arguments
from fastrl.cli.placement import InTurn, SideBySide
from fastrl.training.agent import AnyAgent
from fastrl.tuning.dimensions import as_flag
from fastrl.tuning.sampling import next_draws
from fastrl.tuning.study import UNTUNED, Study, Trial
from fastrl.tuning.trials import Order, Report, Result, perform


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Carries out any order, in this process or another."""

    algorithm: type[AnyAgent]
    arguments: Arguments
    metric: str
    working_folder: Path = dataclasses.field(default_factory=Path.cwd)
    modules: tuple[str, ...] = dataclasses.field(default_factory=typed_modules)

    def agent(self, **settings: Any) -> AnyAgent:
        return self.algorithm(**self.arguments | settings)

    def __call__(self, order: Order) -> Report:
        with contextlib.chdir(self.working_folder):  # An environment may have left it.
            import_modules(self.modules)
            return perform(self.agent, self.metric, order)


class Messages:
    """What goes to standard error. Most warnings would come again with every run, so each is shown once."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._shown: set[str] = set()

    def progress(self, text: str) -> None:
        if not self._quiet:
            click.echo(text, err=True)

    def once(self, text: str) -> None:
        if text not in self._shown:
            self._shown.add(text)
            click.echo(text, err=True)


def in_words(settings: Arguments) -> str:
    return " ".join(f"{name}={as_flag(value)}" for name, value in settings.items())


class _Orders(abc.ABC):
    """Work for a dealer."""

    def __init__(self, study: Study, messages: Messages) -> None:
        self._study = study
        self._messages = messages
        self._waiting: collections.deque[Order] = collections.deque()
        self._lost: list[Order] = []

    @abc.abstractmethod
    def label(self, order: Order) -> str: ...

    @abc.abstractmethod
    def _keep(self, order: Order, result: Result) -> None: ...

    @abc.abstractmethod
    def _outcome(self, order: Order, result: Result) -> str: ...

    def take(self) -> Order | None:
        return self._waiting.popleft() if self._waiting else None

    def finish(self, order: Order, report: Report) -> None:
        self._keep(order, report.result)
        self._study.save()
        for text in report.warnings:
            self._messages.once(f"warning: {text}")
        if report.traceback:
            self._messages.once(report.traceback.rstrip())
        if report.result.state == "failed":
            click.echo(f"{self.label(order)}: failed: {report.result.error}", err=True)
        else:
            self._messages.progress(f"{self.label(order)}: {self._outcome(order, report.result)}")

    def lose(self, order: Order, reason: str) -> None:
        """A lost machine is no fault of the settings, so only a second loss counts against them."""
        if order in self._lost:
            self.finish(order, Report(Result("failed", error=reason)))
        else:
            click.echo(f"{self.label(order)}: {reason}; it starts again", err=True)
            self._lost.append(order)
            self._waiting.appendleft(order)

    def run(self, trainer: Trainer, plan: InTurn | SideBySide) -> None:
        if isinstance(plan, SideBySide):
            deal(trainer, self, plan)
            return
        while order := self.take():
            self.finish(order, trainer(order))


class Search(_Orders):
    """The study's first `count` trials. Those that were interrupted come first, with the settings that they had."""

    def __init__(self, study: Study, messages: Messages, count: int, prunes: bool) -> None:
        super().__init__(study, messages)
        self._count = count
        self._prunes = prunes
        self._waiting.extend(self._order(trial) for trial in study.having("unfinished") if trial.number < count)

    def _order(self, trial: Trial) -> Order:
        study = self._study
        may_be_pruned = self._prunes and trial.number != UNTUNED
        rivals = [each.result.curve for each in study.having("complete")] if may_be_pruned else []
        return Order(trial.number, study.settings_of(trial), study.seeds, rivals)

    def take(self) -> Order | None:
        study = self._study
        if self._waiting or len(study.trials) >= self._count:
            return super().take()
        return self._order(study.add(next_draws(study) if study.trials else {}))

    def label(self, order: Order) -> str:
        return f"trial {order.trial}"

    def _keep(self, order: Order, result: Result) -> None:
        self._study.trials[order.trial].result = result

    def _outcome(self, order: Order, result: Result) -> str:
        if result.state == "pruned":
            return f"pruned at {shown_return(result.curve[-1])} after {result.steps:,} steps"
        leads = self._study.winner is self._study.trials[order.trial]
        settings = in_words(order.settings) or "the untuned settings"
        return f"{shown_return(result.score)}{', the best so far,' if leads else ''} with {settings}"


class Check(_Orders):
    """Trains each of the `trials` on each of the fresh `seeds`, unless that has been done."""

    def __init__(self, study: Study, messages: Messages, trials: Sequence[Trial], seeds: Sequence[int]) -> None:
        super().__init__(study, messages)
        missing = [(trial, seed) for seed in seeds for trial in trials if seed not in trial.checks]
        self._waiting.extend(Order(trial.number, study.settings_of(trial), (seed,)) for trial, seed in missing)

    def label(self, order: Order) -> str:
        return f"check of trial {order.trial} on seed {order.seeds[0]}"

    def _keep(self, order: Order, result: Result) -> None:
        self._study.trials[order.trial].checks[order.seeds[0]] = result

    def _outcome(self, order: Order, result: Result) -> str:
        return shown_return(result.score)

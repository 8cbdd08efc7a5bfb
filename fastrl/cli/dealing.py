"""Deals tasks, such as seeds or trials, to seats that work side by side."""

import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import click
import cloudpickle

from fastrl._base.interrupts import DeferredSignals
from fastrl.cli.cluster_seats import RemoteSeat
from fastrl.cli.placement import SideBySide
from fastrl.runs.seats import Line, Seat

_SECONDS_BETWEEN_LOOKS = 0.02
_Task = TypeVar("_Task")
_Outcome = TypeVar("_Outcome", contravariant=True)


class Work(Protocol[_Task, _Outcome]):
    def take(self) -> _Task | None:
        """The next task, or None if none is waiting."""

    def label(self, task: _Task) -> str:
        """What stands before each line that the task prints."""

    def finish(self, task: _Task, outcome: _Outcome) -> None: ...

    def lose(self, task: _Task, reason: str) -> None:
        """Its seat has died."""


class _Dealer(Generic[_Task, _Outcome]):
    """Gives each free seat the next task, and prints what the seats say."""

    def __init__(self, perform: Callable[[_Task], _Outcome], work: Work[_Task, _Outcome], plan: SideBySide) -> None:
        self._pickled_function = cloudpickle.dumps(perform)
        self._work = work
        self._plan = plan
        self._is_stopping = False
        self._busy: set[Seat | RemoteSeat] = set()
        self.seats: dict[Seat | RemoteSeat, _Task] = {}  # Each with its latest task.

    def _next_task(self) -> _Task | None:
        return None if self._is_stopping else self._work.take()

    def _begin(self, seat: Seat | RemoteSeat, task: _Task) -> None:
        self.seats[seat] = task
        self._busy.add(seat)
        seat.begin(task)

    def add_seat(self) -> None:
        if (task := self._next_task()) is not None:
            self._begin(self._plan.new_seat(self._pickled_function), task)

    def attend(self, seat: Seat | RemoteSeat) -> None:
        task = self.seats[seat]
        was_busy = seat in self._busy
        reports, end = seat.news()
        for report in reports:
            if isinstance(report, Line):
                click.echo(f"{self._work.label(task)}: {report.text}", err=report.on_stderr)
            else:
                self._busy.remove(seat)
                self._work.finish(task, report)
        if end:
            del self.seats[seat]
            seat.kill()
            if seat in self._busy and not self._is_stopping:
                self._work.lose(task, end)
            self.add_seat()
        elif was_busy and seat not in self._busy:
            if (following := self._next_task()) is None:
                seat.stop()
            else:
                self._begin(seat, following)

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            for seat in self.seats:
                seat.stop()


def deal(perform: Callable[[_Task], _Outcome], work: Work[_Task, _Outcome], plan: SideBySide) -> None:
    """Has the seats call `perform` for every task. After Ctrl-C or SIGTERM, it waits for them to stop."""
    dealer = _Dealer(perform, work, plan)
    with DeferredSignals() as signals:
        try:
            for _ in range(plan.seats):
                dealer.add_seat()
            while dealer.seats:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                if signals.pending is not None:
                    dealer.stop()
                for seat in list(dealer.seats):
                    dealer.attend(seat)
        except KeyboardInterrupt:  # The second one.
            for seat in dealer.seats:
                seat.kill()
            raise
        finally:
            dealer.stop()  # Also where printing has failed, they save before they end.

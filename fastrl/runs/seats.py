"""A seat is a process that does one task after another, such as training a seed, and passes on what it prints."""

import contextlib
import gc
import io
import math
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from fastrl._base.interrupts import DeferredSignals
from fastrl._base.threads import share_cores

# How long a seat whose parent was killed may take to finish its iteration and save.
_SECONDS_AS_ORPHAN = 30


class Line(NamedTuple):
    text: str
    on_stderr: bool


class Outcome(NamedTuple):
    """How a seed ended."""

    score: float | None = None
    status: int = 0  # as that of a command
    success_rate: float | None = None


class Job(NamedTuple):
    """What all seats of a run share."""

    pickled_training: bytes  # A function from a task to its outcome.
    working_folder: str
    own_cores: int
    cores_alone: int


def deal_cores(machines: Sequence[int], wanted: int, cores_needed: int) -> tuple[int, int]:
    """How many of the wanted seats fit on machines with these cores, and how many cores each can then have."""

    def seats_with(cores: int) -> int:
        return sum(machine // cores for machine in machines)

    count = min(wanted, seats_with(cores_needed))
    if not count:
        return 0, 0
    return count, max(cores for cores in range(1, max(machines) + 1) if seats_with(cores) >= count)


class _Reporter:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, report: object) -> None:
        with self._lock, contextlib.suppress(ConnectionError):  # A dead parent must not keep a seed from saving.
            self._pipe.send(report)


class _Relay(io.TextIOBase):
    """A stream that reports each whole line."""

    def __init__(self, reporter: _Reporter, is_stderr: bool) -> None:
        self._reporter = reporter
        self._is_stderr = is_stderr
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._reporter.send(Line(line, self._is_stderr))
        return len(text)

    def fileno(self) -> int:
        """For an environment that hands its output to a program of its own."""
        return 2 if self._is_stderr else 1


def _take_orders(orders: Connection, tasks: queue.SimpleQueue[object]) -> None:
    """The pipe closes when the parent wants the seat to stop, or has died."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            tasks.put(orders.recv())
    parent = multiprocessing.parent_process()
    seconds_alone = 0
    while seconds_alone < _SECONDS_AS_ORPHAN:
        signal.raise_signal(signal.SIGTERM)  # Again and again, since a finalizer can swallow the interruption.
        tasks.put(None)
        time.sleep(1)
        seconds_alone += not (parent and parent.is_alive())
    os._exit(1)


def _interrupt(*_: object) -> None:
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _serve(job: Job, orders: Connection, reports: Connection) -> None:
    os.chdir(job.working_folder)
    sys.path.append(job.working_folder)
    share_cores(job.own_cores, job.cores_alone)
    reporter = _Reporter(reports)
    sys.stdout = _Relay(reporter, is_stderr=False)
    sys.stderr = _Relay(reporter, is_stderr=True)
    train: Callable[[object], object] = cloudpickle.loads(job.pickled_training)
    gc.freeze()  # What was imported stays, so collections and the exit need not search it.
    tasks: queue.SimpleQueue[object] = queue.SimpleQueue()
    DeferredSignals.echo_seconds = math.inf
    try:
        signal.signal(signal.SIGTERM, _interrupt)  # `learn` holds it back until it has saved.
        threading.Thread(target=_take_orders, args=(orders, tasks), daemon=True).start()
        for task in iter(tasks.get, None):
            reporter.send(train(task))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The one that came with the end may not have been handled yet.
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextlib.contextmanager
def _ctrl_c_ignored() -> Iterator[None]:
    """A process that starts meanwhile ignores it for good. Ctrl-C reaches a whole group, and is the parent's affair."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class News(NamedTuple):
    reports: list[Any]  # Each is a Line, or the outcome of a task.
    end: str | None = None  # Why the seat is gone, once it is.


class Seat:
    def __init__(self, job: Job) -> None:
        # Never fork: TensorFlow's and our own threads would not survive it.
        context = multiprocessing.get_context("spawn")
        their_orders, self._orders = context.Pipe(duplex=False)
        self._reports, their_reports = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(job, their_orders, their_reports), name="fastrl-seat")
        with _ctrl_c_ignored():
            self._process.start()
        their_orders.close()
        their_reports.close()

    def begin(self, task: object) -> None:
        with contextlib.suppress(ConnectionError):  # `news` tells of its death.
            self._orders.send(task)

    def news(self) -> News:
        """What has happened since the last call. It does not wait."""
        exit_code = self._process.exitcode  # First, so that no last word is missed.
        reports = []
        with contextlib.suppress(EOFError, OSError):
            while self._reports.poll():
                reports.append(self._reports.recv())
        return News(reports, None if exit_code is None else f"its process ended with exit code {exit_code}")

    def stop(self) -> None:
        """Have it save its seed, if it has one, and end."""
        self._orders.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._orders.close()
        self._reports.close()

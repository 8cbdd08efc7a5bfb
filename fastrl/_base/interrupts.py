"""Holds back Ctrl-C and SIGTERM until an iteration has ended."""

import signal
import threading
import time
from typing import Any, Self


class DeferredSignals:
    """A signal takes its usual effect when the block ends. A second one takes it at once, and has then `insisted`."""

    # Schedulers send one SIGTERM to the process and, at once, another to its group, which counts as the same.
    # A process that is reminded of one request again and again makes this infinite.
    echo_seconds = 0.05

    def __init__(self) -> None:
        self.pending: int | None = None
        self.insisted = False
        self._first_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        if self.pending is None:
            self._first_at = time.monotonic()
        elif number == signal.SIGINT or time.monotonic() - self._first_at > self.echo_seconds:
            self.insisted = True
        self.pending = number
        if self.insisted:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        number = self.pending
        self.pending = None
        if number is not None:
            signal.raise_signal(number)

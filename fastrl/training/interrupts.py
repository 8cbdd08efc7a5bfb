"""Holds back Ctrl-C and SIGTERM until an iteration has ended."""

import signal
import threading
from typing import Any, Self


class DeferredSignals:
    """A signal takes its usual effect when the block ends. A second Ctrl-C takes it at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        repeated = self.pending is not None
        self.pending = number
        # Schedulers send SIGTERM to the process and again to its group; they insist with SIGKILL.
        if repeated and number == signal.SIGINT:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        number = self.pending
        self.pending = None
        if number is not None:
            signal.raise_signal(number)

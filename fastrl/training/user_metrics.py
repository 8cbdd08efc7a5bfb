"""Metrics that a callback or a script adds to the latest iteration's."""

import math
import reprlib
import warnings
from collections.abc import Mapping

from fastrl._base.values import number
from fastrl.storage.history import COUNTS, History, Metrics

MAX_NAME_LENGTH = 200
MAX_METRICS = 1000


class UserMetrics:
    def __init__(self) -> None:
        # What the latest iteration logged itself. None until this process has taken one.
        self.own: Metrics | None = None
        self._warned_of: set[object] = set()

    def _checked(self, history: History, name: object, value: object) -> Metrics:
        if not isinstance(name, str):
            raise TypeError(f"a metric's name must be text, got {reprlib.repr(name)}")
        # A spreadsheet would take the last four for the start of a formula.
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or name != name.strip() or name[0] in "=+-@":
            raise ValueError(
                f"a metric's name must be 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end"
                f" and none of = + - @ at the start, got {reprlib.repr(name)}"
            )
        own = self.own or {key for key, logged in history[-1].items() if not math.isnan(logged)}
        if name in own or name in COUNTS:
            raise ValueError(f"the run logs {name!r} itself; give your metric another name")
        return {name: number(f"the metric {name!r}", value)}

    def add(self, history: History, metrics: object) -> None:
        """All of them, or with an error none."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of names and numbers, got {reprlib.repr(metrics)}")
        if not history:
            raise ValueError("metrics join those of the latest iteration, and the run has not taken one yet")
        checked: Metrics = {}
        for name, value in metrics.items():
            checked |= self._checked(history, name, value)
        if len({*history.names, *checked}) > MAX_METRICS:
            raise ValueError(f"a run logs at most {MAX_METRICS:,} metrics; use the same names in every iteration")
        history.amend(checked)

    def add_from_callback(self, history: History, metrics: Mapping[str, object]) -> None:
        """What a callback has put into its dict. It may keep other things there, so those get a warning, once."""
        own = self.own or {}
        for name, value in metrics.items():
            if name in own and value is own[name]:
                continue
            try:
                self.add(history, {name: value})
            except (TypeError, ValueError) as error:
                subject = name if len(history.names) < MAX_METRICS else None
                if subject not in self._warned_of:
                    self._warned_of.add(subject)
                    warnings.warn(f"the callback's {reprlib.repr(name)} is not logged: {error}", stacklevel=4)

"""Shows how training goes: a bar in a terminal or notebook, and a plain line now and then in a log."""

import math
import sys
import time
from typing import Self

from tqdm import tqdm

from fastrl.storage.history import Metrics

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    def __init__(self, title: str, start: int, target: int) -> None:
        print(title, file=sys.stderr)
        self._target, self._unshown, self._shown_at = target, "", time.monotonic()
        self._bar = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(initial=start, total=target, unit_scale=True, bar_format=layout, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def update(self, metrics: Metrics) -> None:
        score = "-" if math.isnan(metrics["episode_return"]) else f"{metrics['episode_return']:.1f}"
        figures = f"return {score}, {metrics['steps_per_second']:,.0f} steps/s"
        if self._bar is not None:
            self._bar.total = max(self._target, metrics["steps"])
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(metrics["steps"] - self._bar.n)
            return
        self._unshown = f"{metrics['steps']:,}/{self._target:,} steps, {figures}"
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._show_line()

    def _show_line(self) -> None:
        print(self._unshown, file=sys.stderr, flush=True)
        self._unshown, self._shown_at = "", time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unshown:
            self._show_line()

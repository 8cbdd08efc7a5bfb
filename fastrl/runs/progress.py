"""Shows how training goes: a bar in a terminal, one changing line in a notebook, and few plain lines in a log."""

import math
import sys
import time
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

from fastrl._base.values import percent
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_SECONDS_BETWEEN_LINES = (10.0, 600.0)
_SECONDS_BETWEEN_REDRAWS = 0.5


def _notebook_display() -> "DisplayHandle | None":
    """A place in the cell's output that can be rewritten, if this is a notebook."""
    if "IPython" not in sys.modules or not hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return None
    from IPython.display import DisplayHandle

    return DisplayHandle()


def _score(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


class Progress:
    def __init__(self, title: str, start: int, target: int) -> None:
        self._title = title
        self.target = target
        self._first: tuple[float, float] | None = None
        self._began = self._shown_at = time.monotonic()
        self._unshown = self._evaluation = self._latest = ""
        self._bar = None
        self._cell = _notebook_display()
        if self._cell:
            self._cell.display({"text/plain": title}, raw=True)
            return
        print(title, file=sys.stderr, flush=True)
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(initial=start, total=target, unit_scale=True, bar_format=layout, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def update(self, metrics: Metrics) -> None:
        if not math.isnan(metrics.get("eval_return", math.nan)):
            self._evaluation = f", eval {_score(metrics['eval_return'])}"
            if not math.isnan(metrics.get("eval_success_rate", math.nan)):
                self._evaluation += f" (success {percent(metrics['eval_success_rate'])})"
        if not math.isnan(metrics.get("latest_return", math.nan)):
            self._latest = f" (latest {_score(metrics['latest_return'])})"
        steps = metrics["steps"]
        speed = metrics["steps_per_second"]
        rate = metrics.get("success_rate", math.nan)
        success = "" if math.isnan(rate) else f", success {percent(rate)}"
        training = f"return {_score(metrics['episode_return'])}{self._latest}{success}"
        figures = f"{training}{self._evaluation}, {speed:,.0f} steps/s"
        if self._bar is not None:
            self._bar.total = max(self.target, steps)
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(steps - self._bar.n)
            return
        now = time.monotonic()
        elapsed = now - self._began
        since, start = self._first = self._first or (now, steps)  # The first iteration compiles, and would mislead.
        left = (now - since) * max(self.target - steps, 0) / max(steps - start, 1)
        times = f"{tqdm.format_interval(elapsed)} so far" + (f", {tqdm.format_interval(left)} left" if left else "")
        self._unshown = f"{steps:,}/{self.target:,} steps, {figures}, {times}"
        # Lines come ever more rarely, so that a day's log still fits on a few screens.
        shortest, longest = _SECONDS_BETWEEN_LINES
        pause = _SECONDS_BETWEEN_REDRAWS if self._cell else min(max(shortest, elapsed / 10), longest)
        if now - self._shown_at >= pause:
            self._show_line()

    def _show_line(self) -> None:
        if self._cell:
            self._cell.update({"text/plain": f"{self._title}\n{self._unshown}"}, raw=True)
        else:
            print(self._unshown, file=sys.stderr, flush=True)
        self._unshown = ""
        self._shown_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unshown:
            self._show_line()

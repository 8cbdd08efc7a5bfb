"""Values that change over a run. A schedule is a number, or text: "linear:START,END[,FRACTION]"."""

import functools
import math
from typing import Any

import numpy as np

from fastrl._base import checks

Schedule = float | str
# One value, or one for each of several iterations.
Numbers = float | np.ndarray


@functools.lru_cache(maxsize=256)
def _linear(text: str) -> tuple[float, float, float]:
    kind, _, rest = text.partition(":")
    numbers = [float(part) for part in rest.split(",")]
    if kind != "linear" or len(numbers) not in (2, 3):
        raise ValueError(text)
    return numbers[0], numbers[1], numbers[2] if len(numbers) == 3 else 1.0


def check_schedule(name: str, value: Any, maximum: float = math.inf, *, positive: bool = False) -> Schedule:
    """Values lie in [0, maximum]. With `positive`, the first must be above 0."""
    if not isinstance(value, str):
        return checks.real(name, value, 0, maximum, positive=positive)
    try:
        start, end, fraction = _linear(value)
    except ValueError:
        raise ValueError(f"{name} must be a number or 'linear:START,END[,FRACTION]', got {value!r}") from None
    checks.real(f"the start of {name}", start, 0, maximum, positive=positive)
    checks.real(f"the end of {name}", end, 0, maximum)
    checks.real(f"the fraction of {name}", fraction, 0, 1, positive=True)
    return value


def value_at(schedule: Schedule, progress: float) -> float:
    """The value once that share of total_steps is done. It stays at END from FRACTION on."""
    if not isinstance(schedule, str):
        return schedule
    start, end, fraction = _linear(schedule)
    return end if progress >= fraction else start + (end - start) * progress / fraction


def values_at(schedule: Schedule, progress: np.ndarray) -> np.ndarray:
    """As `value_at`, for each entry."""
    if not isinstance(schedule, str):
        return np.full(progress.shape, schedule, float)
    start, end, fraction = _linear(schedule)
    return np.where(progress >= fraction, end, start + (end - start) * progress / fraction)

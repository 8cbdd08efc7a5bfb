"""Values that change over a run. A schedule is a number, or text in one of the FORMS."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastrl._base import checks

Schedule = float | str
# One value, or one for each of several iterations.
Numbers = float | np.ndarray

FORMS = {
    **dict.fromkeys(("linear", "cosine", "exponential"), "START,END[,FRACTION]"),
    **dict.fromkeys(("piecewise", "stepwise"), "0=START,FRACTION=VALUE,..."),
}


def _line(start: float, end: float, done: float, length: float) -> float:
    return start + (end - start) * done / length


def _cosine(start: float, end: float, done: float, length: float) -> float:
    weight = math.cos(math.pi / 2 * done / length) ** 2  # (1 + cos) / 2 would round to 0 before the end.
    return start * weight + end * (1 - weight)


def _exponential(start: float, end: float, done: float, length: float) -> float:
    return math.pow(start, 1 - done / length) * math.pow(end, done / length)


_SHAPES: dict[str, Callable[[float, float, float, float], float]] = {
    "linear": _line,
    "cosine": _cosine,
    "exponential": _exponential,
    "piecewise": _line,
    "stepwise": lambda start, *_: start,
}


class _Curve(NamedTuple):
    """It has values[i] at fractions[i] of the run, and the shape of its kind in between."""

    kind: str
    fractions: tuple[float, ...]
    values: tuple[float, ...]

    def at(self, progress: float) -> float:
        following = bisect.bisect_right(self.fractions, progress)
        if following == len(self.fractions):
            return self.values[-1]
        begin = self.fractions[following - 1]
        start = self.values[following - 1]
        return _SHAPES[self.kind](start, self.values[following], progress - begin, self.fractions[following] - begin)


@functools.lru_cache(maxsize=256)
def _curve(text: str) -> _Curve:
    kind, _, rest = text.partition(":")
    if kind in ("piecewise", "stepwise"):
        fractions, values = zip(*(map(float, point.split("=")) for point in rest.split(",")), strict=True)
        return _Curve(kind, fractions, values)
    numbers = [float(part) for part in rest.split(",")]
    if kind not in FORMS or len(numbers) not in (2, 3):
        raise ValueError(text)
    return _Curve(kind, (0.0, numbers[2] if len(numbers) == 3 else 1.0), (numbers[0], numbers[1]))


def _parsed(name: str, text: str) -> _Curve:
    try:
        return _curve(text)
    except ValueError:
        kind = text.partition(":")[0]
        if kind in FORMS:
            raise ValueError(f"{name} must be a number or '{kind}:{FORMS[kind]}', got {text!r:.200}") from None
        raise ValueError(
            f"{name} must be a number or a schedule such as 'linear:{FORMS['linear']}', got {text!r:.200};"
            f" the kinds are {', '.join(FORMS)}"
        ) from None


def check_schedule(name: str, value: Any, maximum: float = math.inf, *, positive: bool = False) -> Schedule:
    """Values lie in [0, maximum]. With `positive`, the first must be above 0, and one that reaches 0 stays there."""
    if not isinstance(value, str):
        return checks.real(name, value, 0, maximum, positive=positive)
    kind, fractions, values = _parsed(name, value)
    never_zero = kind == "exponential"
    checks.real(f"the start of {name}", values[0], 0, maximum, positive=positive or never_zero)
    checks.real(f"the end of {name}", values[-1], 0, maximum, positive=never_zero)
    for each, following in itertools.pairwise(values[1:]):
        checks.real(f"each value of {name}", each, 0, maximum, positive=positive and following != 0)
    for fraction in fractions[1:]:
        checks.real(f"the fraction of {name}", fraction, 0, 1, positive=True)
    if fractions[0] != 0 or list(fractions) != sorted(fractions):
        raise ValueError(f"the fractions of {name} must rise from 0 to at most 1, got {value!r:.200}")
    return value


def value_at(schedule: Schedule, progress: float) -> float:
    """The value once that share of total_steps is done. It stays at its last value from its last fraction on."""
    return _curve(schedule).at(progress) if isinstance(schedule, str) else schedule


def starting_at(schedule: str, start: float) -> str:
    """The same shape, scaled to begin at `start`. The schedule itself must begin above 0."""
    kind, fractions, values = _curve(schedule)
    scaled = [f"{value * start / values[0]:.6g}" for value in values]
    if kind in ("piecewise", "stepwise"):
        parts = [f"{fraction:g}={value}" for fraction, value in zip(fractions, scaled, strict=True)]
    else:
        parts = scaled if fractions[1] == 1 else [*scaled, f"{fractions[1]:g}"]
    return f"{kind}:{','.join(parts)}"


def values_at(schedule: Schedule, progress: np.ndarray) -> np.ndarray:
    """As `value_at`, for each entry and bit for bit, which NumPy's own cosine and power would not be."""
    if not isinstance(schedule, str):
        return np.full(progress.shape, schedule, float)
    curve = _curve(schedule)
    if curve.kind != "linear":
        return np.fromiter(map(curve.at, progress.ravel().tolist()), float).reshape(progress.shape)
    start, end = curve.values
    fraction = curve.fractions[1]
    return np.where(progress >= fraction, end, start + (end - start) * progress / fraction)

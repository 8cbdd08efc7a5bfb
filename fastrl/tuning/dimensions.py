"""The values that one setting may take in a search. The sampler draws a number, which stands for a value."""

import dataclasses
import math
import reprlib
from collections.abc import Callable
from typing import Self

from fastrl._base import checks
from fastrl._base.schedules import FORMS, starting_at, value_at
from fastrl.training.fields import Field

# Reads a value as a config file gives it, and raises an error if the setting does not take it.
Reader = Callable[[Field, object], object]
MAX_CHOICES = 1000
_EXAMPLES = "a list of choices, a range such as { low = 0.001, high = 0.1, log = true }, or false to leave it out"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_flag(value: object) -> str:
    """A setting's value as it is typed on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "[]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclasses.dataclass(frozen=True)
class Choices:
    """A draw is an index."""

    values: tuple[object, ...]

    @classmethod
    def of(cls, values: list[object]) -> Self:
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        return cls(tuple(sorted(distinct) if all(map(_is_number, distinct)) else distinct))  # type: ignore[type-var]

    @property
    def is_ordered(self) -> bool:
        """Whether neighbours are alike, which the sampler can use."""
        return all(map(_is_number, self.values))

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def samples(self) -> tuple[object, ...]:
        return self.values

    def holds(self, draw: object) -> bool:
        return type(draw) is int and 0 <= draw < len(self.values)

    def value_of(self, draw: float) -> object:
        return self.values[int(draw)]

    def draw_of(self, value: object) -> float | None:
        return self.values.index(value) if value in self.values else None

    def including(self, value: object) -> Self:
        return self.of([*self.values, value])

    def __str__(self) -> str:
        return " | ".join(map(as_flag, self.values))


@dataclasses.dataclass(frozen=True)
class Range:
    """A draw is the value itself, or the start of a schedule with the shape of `schedule`."""

    low: float
    high: float
    log: bool
    is_whole: bool
    schedule: str | None

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_whole else math.inf

    @property
    def samples(self) -> tuple[object, ...]:
        return self.value_of(self.low), self.value_of(self.high)

    def holds(self, draw: object) -> bool:
        return isinstance(draw, int if self.is_whole else int | float) and self.low <= draw <= self.high

    def rounded(self, draw: float) -> float:
        """To a number that people can read, and that still tells a thousand parts of the range apart."""
        if self.is_whole:
            return draw
        width = min(self.high - self.low, draw) if self.log else self.high - self.low
        return min(max(round(draw, 3 - math.floor(math.log10(width))), self.low), self.high)

    def value_of(self, draw: float) -> object:
        return starting_at(self.schedule, draw) if self.schedule else draw

    def _start_of(self, value: object) -> object:
        return value_at(self.schedule, 0) if self.schedule and value == self.schedule else value

    def draw_of(self, value: object) -> float | None:
        start = self._start_of(value)
        return start if isinstance(start, int | float) and self.holds(start) else None

    def including(self, value: object) -> Self:
        start = self._start_of(value)
        if not isinstance(start, int | float) or (self.log and start <= 0):
            return self
        return dataclasses.replace(self, low=min(self.low, start), high=max(self.high, start))

    def __str__(self) -> str:
        scale = ", on a log scale" if self.log else ""
        shape = f", as the start of a schedule like {self.schedule}" if self.schedule else ""
        return f"{self.low} to {self.high}{scale}{shape}"


Dimension = Choices | Range


def _choices(field: Field, entries: list[object], read: Reader) -> Choices:
    if len(entries) > MAX_CHOICES:
        raise ValueError(f"{field.name} is over the limit of {MAX_CHOICES:,} choices")
    choices = Choices.of([read(field, entry) for entry in entries])
    if choices.size < 2:
        raise ValueError(f"{field.name} needs at least two different choices; to fix its value, give it as a setting")
    return choices


def _range(field: Field, table: dict[str, object], read: Reader, untuned: object) -> Range:
    name = field.name
    for key in table:
        checks.choice(f"key in the range of {name}:", key, ("low", "high", "log"))
    if not {"low", "high"} <= table.keys():
        raise ValueError(f"the range of {name} needs both low and high")
    ends = [field.metadata["check"](name, read(field, table[end])) for end in ("low", "high")]
    if not all(map(_is_number, ends)):
        raise TypeError(f"a range needs a setting that is a number; give {name} a list of choices")
    low, high = ends
    if low >= high:
        raise ValueError(f"the range of {name} needs low below high, got {low} and {high}")
    log = checks.boolean(f"log in the range of {name}", table.get("log", False))
    if log and low <= 0:
        raise ValueError(f"the range of {name} is on a log scale, so low must be above 0, got {low}")
    is_scalable = isinstance(untuned, str) and untuned.partition(":")[0] in FORMS and value_at(untuned, 0) > 0
    schedule = str(untuned) if is_scalable else None
    return Range(low, high, log, isinstance(low, int) and isinstance(high, int), schedule)


def dimension_of(field: Field, entry: object, read: Reader, untuned: object) -> Dimension:
    """From an entry of a [search] table. `untuned` is the value that the setting has without a search."""
    if isinstance(entry, list):
        return _choices(field, entry, read)
    if isinstance(entry, dict):
        return _range(field, entry, read, untuned)
    raise TypeError(f"{field.name} must be {_EXAMPLES}; got {reprlib.repr(entry)}. Fixed values go above [search]")

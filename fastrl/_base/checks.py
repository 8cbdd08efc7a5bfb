"""Checks of scalar arguments. Each error names the argument, what came and what is expected."""

import difflib
import math
import numbers
import reprlib
import sys
from collections.abc import Iterable

from fastrl._base.memory import memory_limit
from fastrl._base.values import unboxed

_REALS = (float, int, numbers.Real)  # The usual kinds first, since the abstract class is slow.


def integer(name: str, value: object, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    if type(value) is int and minimum <= value <= maximum:  # The usual case, without the slow abstract classes.
        return value
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {reprlib.repr(int(value))}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {reprlib.repr(int(value))}")
    return int(value)


def real(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf, *, positive: bool = False
) -> float:
    """A finite number within inclusive bounds."""
    value = value if type(value) is float else unboxed(value)
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    number = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {reprlib.repr(value)}")
    if positive and number <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}, got {value}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum:g}, got {value}")
    return number


def boolean(name: str, value: object) -> bool:
    if not isinstance(unboxed(value), bool):
        raise TypeError(f"{name} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def suggestion(wrong: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, or else the first few of them."""
    by_folded = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(wrong)[:200].lower(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {by_folded[nearest[0]]!r}?"
    names = list(by_folded.values())
    return "expected one of " + ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")


def choice(name: str, value: object, valid: Iterable[str]) -> str:
    options = list(valid)
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {name} {reprlib.repr(value)}; {suggestion(value, options)}")
    return value


def fits_in_memory(what: str, size: int) -> None:
    """Refuse `size` bytes up front: the system would grant them lazily and kill the process later."""
    if size > 2**26 and size > (limit := memory_limit()):
        raise ValueError(
            f"{what} needs {size // 2**20:,} MiB, more than this machine's memory of {limit // 2**20:,} MiB"
        )

"""Numbers and truth values from users' code, whichever library made them. Text is never one of them."""

import contextlib
import decimal
import math
import reprlib
from collections.abc import Sized
from typing import Any

import numpy as np

_FLAGS = (bool, np.bool_)
_NUMBERS = (float, int, np.floating)
_NOT_NUMBERS = (str, bytes, complex)
# What the libraries raise for a value that does not convert.
_REFUSALS = (TypeError, ValueError, RuntimeError, OverflowError)


def _python_numbers(value: Any) -> object:
    """The same nesting, of Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_python_numbers(item) for item in value]
    if isinstance(value, _NOT_NUMBERS):
        raise TypeError
    return value if isinstance(value, int) and abs(value) < 2**63 else float(value)


def as_array(value: object) -> np.ndarray | None:
    """Booleans, integers or floats, perhaps in the caller's own memory. None if `value` holds anything else."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind not in "OV" or array.dtype.names:  # Text, dates, complex numbers or records.
            return None
        value = array
    except _REFUSALS:
        pass
    # NumPy takes no tensor that has a gradient or is in bfloat16, and keeps a Decimal or a Fraction as an object.
    with contextlib.suppress(*_REFUSALS):
        return np.asarray(_python_numbers(value))
    return None


def unboxed(value: object) -> object:
    """The Python number in a Decimal, or in an array or tensor without axes. Anything else stays as it is."""
    if isinstance(value, decimal.Decimal) or getattr(value, "shape", None) == ():
        array = as_array(value)
        return value if array is None else array.item()
    return value


def number(name: str, value: object) -> float:
    """It may come in an array, a tensor or a list of one element."""
    if isinstance(value, _NUMBERS):
        return float(value)
    array = as_array(value)
    if array is None or array.size != 1:
        shape = "" if array is None else f" of shape {array.shape}"
        raise ValueError(f"{name} must be one number, got {reprlib.repr(value)}{shape}")
    return float(array.item())


def truth(name: str, value: object) -> bool:
    """As `bool`, but a container counts by its one element, and what is true merely by existing is refused."""
    if isinstance(value, _FLAGS):
        return bool(value)
    array = as_array(value)
    if array is not None:
        if array.size <= 1 and not math.isnan(array.sum()):
            return bool(array.any())
    elif not isinstance(value, _NOT_NUMBERS):
        if isinstance(value, Sized):
            if not len(value):
                return False
        elif hasattr(value, "__bool__"):
            return bool(value)
    raise ValueError(f"{name} must be True or False, got {reprlib.repr(value)}")


def is_false(value: object) -> bool:
    """Whether it is the False of some library, as opposed to None, 0 or anything else that a function may return."""
    array = as_array(value)
    return array is not None and array.dtype == bool and array.size == 1 and not array.item()


def shown_return(value: float) -> str:
    """With one decimal, or three where that would hide most of a small return."""
    is_small = abs(value) < 1 and round(value, 1) != round(value, 3)
    return f"{value:.{3 if is_small else 1}f}"


def printable(text: str) -> str:
    """With escapes for whatever a terminal or a font would not show as it is."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def percent(rate: float) -> str:
    """With the digits that it takes to tell a rate from 0% and 100%."""
    digits = next((digits for digits in range(6) if 0 < round(100 * rate, digits) < 100), 0)
    return f"{rate:.{digits}%}"

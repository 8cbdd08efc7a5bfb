"""Which line of a user's own code is to blame."""

import contextlib
import dis
import linecache
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Protocol

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = {"tensorflow", "keras", "numpy"}
_INSTALLED = {"site-packages", "dist-packages"}


class Frame(Protocol):
    @property
    def filename(self) -> str: ...
    @property
    def lineno(self) -> int | None: ...


def _is_users(filename: str) -> bool:
    path = Path(filename)
    if _INSTALLED.intersection(path.parts):
        return not (path.is_relative_to(_PACKAGE) or _LIBRARIES.intersection(path.parts))
    is_pythons = filename.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_pythons or path.is_relative_to(_PACKAGE))


def place(filename: str, line: int) -> str:
    """As an aside in a message."""
    source = linecache.getline(filename, line).strip()
    return f" ({filename}, line {line}{source and f': {source}'})"


def place_among(frames: Iterable[Frame]) -> str:
    """That of the innermost frame that is the user's, or nothing."""
    own = [frame for frame in frames if _is_users(frame.filename)]
    return place(own[-1].filename, own[-1].lineno or 0) if own else ""


def place_of_caller() -> str:
    return place_among(traceback.extract_stack())


def _code_of(function: object) -> CodeType | None:
    """Through any partial, decorator or callable object."""
    inner = getattr(function, "func", function)
    inner = getattr(inner, "__wrapped__", inner)
    return getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)


def place_of_function(function: object) -> str:
    """Where it is defined."""
    code = _code_of(function)
    return place(code.co_filename, code.co_firstlineno) if code else ""


def place_of_return(function: object) -> str:
    """Where it returns, if that is one place, or else where it is defined."""
    if code := _code_of(function):
        returns = [each.positions for each in dis.get_instructions(code) if each.opname.startswith("RETURN_")]
        lines = {positions.lineno for positions in returns if positions}
        if len(lines) == 1 and (line := lines.pop()):
            return place(code.co_filename, line)
    return place_of_function(function)


@contextlib.contextmanager
def blaming(role: str, function: object) -> Iterator[None]:
    """Whatever the block raises then says that `role` failed, and at which line of the user's `function`."""
    try:
        yield
    except Exception as error:
        where = place_among(traceback.extract_tb(error.__traceback__)) or place_of_function(function)
        kind = TypeError if isinstance(error, TypeError) else ValueError
        reason = str(error) if type(error) in (TypeError, ValueError) else f"{type(error).__name__}: {error}"
        raise kind(f"{role} failed{where}: {reason.replace(where, '')}") from error

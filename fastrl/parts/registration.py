"""Users' algorithms by name."""

import re
import reprlib
from typing import TypeVar

from fastrl._base import user_lines
from fastrl.algorithms.catalog import KNOWN, REGISTERED
from fastrl.training.agent import Agent

AgentT = TypeVar("AgentT", bound=Agent)


def register(algorithm: type[AgentT]) -> type[AgentT]:
    """A class decorator that lets `fastrl.load` and the command line find an algorithm by its `name`.

    It also takes a subclass of one of fastrl's algorithms, if that has a name of its own. The run of a subclass that is
    not registered needs `fastrl.load(path, algorithm=MyClass)`. Without that argument, it continues as the parent
    class, with a warning.
    """
    where = user_lines.place_of_caller()
    if not (isinstance(algorithm, type) and issubclass(algorithm, Agent)):
        raise TypeError(f"register{where} takes a subclass of parts.OffPolicyAgent, got {reprlib.repr(algorithm)}")
    name = getattr(algorithm, "name", None)
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name)):
        raise ValueError(
            f"the name of {algorithm.__name__}{where} is also a command, so it must be a lower-case letter and up to 39"
            f" more letters, digits, - or _; got {reprlib.repr(name)}"
        )
    holder = KNOWN.get(name, algorithm)
    # Running a notebook's cell again, or importing the script that is running, makes the same class anew.
    is_same_module = holder.__module__ == algorithm.__module__ or "__main__" in (
        holder.__module__,
        algorithm.__module__,
    )
    is_same = name in REGISTERED and holder.__qualname__ == algorithm.__qualname__ and is_same_module
    if name in KNOWN and not is_same:
        owner = f"{holder.__module__}.{holder.__name__}" if name in REGISTERED else f"fastrl.{holder.__name__}"
        raise ValueError(
            f"the name {name!r} of {algorithm.__name__}{where} is taken by {owner}; give it its own `name`"
        )
    REGISTERED[name] = algorithm
    return algorithm

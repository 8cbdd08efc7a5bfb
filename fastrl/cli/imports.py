"""Users' modules, which only a typed --import may name, and the algorithms that those register."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import click

from fastrl._base import checks
from fastrl.algorithms.catalog import KNOWN
from fastrl.training.agent import AnyAgent

import_option = click.option(
    "--import",
    "modules",
    metavar="MODULE",
    multiple=True,
    help="First import this module, which may register algorithms of your own.",
)


def imported(name: str) -> ModuleType | None:
    """None if there is no such module."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It is the module's own import that failed.
            raise
        return None


def import_modules(names: Sequence[str]) -> None:
    for name in names:
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            dotted = ".".join(Path(name.removesuffix(".py")).parts)
            example = dotted if all(map(str.isidentifier, dotted.split("."))) else "my_module"
            raise ValueError(f"--import takes the name of a module, such as {example}; got {name!r}")
        if imported(name) is None:
            raise ValueError(f"--import finds no module {name!r}, installed or in the working folder")


def typed_modules() -> tuple[str, ...]:
    context = click.get_current_context(silent=True)
    return context.find_root().params.get("modules", ()) if context else ()


def algorithm_named(name: object) -> type[AnyAgent]:
    try:
        return KNOWN[checks.choice("algorithm", name, KNOWN)]
    except ValueError as error:
        raise ValueError(f"{error} (one of your own needs: fastrl --import MODULE ...)") from None

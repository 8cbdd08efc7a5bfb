"""Optional dependencies."""

import importlib
from typing import Any


def how_to_install(extra: str) -> str:
    # Never by name alone: on PyPI that belongs to another project.
    return f'pip install "PATH[{extra}]", where PATH is your copy of fastrl'


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """The module, or else an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"{purpose} needs {error.name}, from the {extra} extra: {how_to_install(extra)}") from None

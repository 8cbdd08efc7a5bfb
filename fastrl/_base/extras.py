"""Optional dependencies."""

import contextlib
import importlib
from importlib import metadata
from types import ModuleType


def how_to_install(extra: str) -> str:
    """Names the extra's own packages, since `fastrl` on PyPI belongs to another project."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        needed = (line.partition(";") for line in metadata.requires("fastrl") or ())
        if packages := [package.strip() for package, _, marker in needed if marker.strip() == f'extra == "{extra}"']:
            return "pip install " + " ".join(f'"{package}"' for package in packages)
    return f'pip install "PATH[{extra}]", where PATH is your copy of fastrl'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """The module, or else an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"{purpose} needs {error.name}, from the {extra} extra: {how_to_install(extra)}") from None

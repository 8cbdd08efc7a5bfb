"""Paths as they are typed, and as they are shown."""

import os
from pathlib import Path

import click

from fastrl._base.paths import FilePath, full_path


class TypedPath(click.Path):
    """Settled before any environment is made. Not every shell expands `~`, and none does in --out=~/run."""

    def __init__(self, exists: bool) -> None:
        super().__init__(exists=exists, readable=exists, path_type=Path)

    def convert(self, value: FilePath, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        super().convert(os.path.expanduser(value), param, ctx)
        return full_path(value)


EXISTING_PATH = TypedPath(exists=True)
ANY_PATH = TypedPath(exists=False)


def shown(path: Path) -> str:
    """From the folder in which the command was typed, if it is below that."""
    context = click.get_current_context(silent=True)
    start = context.obj if context else Path.cwd()
    return str(path.relative_to(start) if path.is_relative_to(start) else path)

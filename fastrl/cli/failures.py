"""How warnings and errors reach the user."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import click

from fastrl._base.errors import EnvError, NonFiniteError

FAILED = 1
BAD_INPUT = 2
_BAD_PATHS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


@contextlib.contextmanager
def brief_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
        yield


def _raised_by_fastrl(error: Exception) -> bool:
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(Path(__file__).parents[1])


def explain(error: Exception) -> int | None:
    """Print one line and return an exit status. None where the user's own code failed, whose traceback they need."""
    if isinstance(error, click.NoSuchOption) and error.option_name == "--import":
        error = click.UsageError("--import comes before the command, as in: fastrl --import MODULE train ...")
    if isinstance(error, click.ClickException):
        click.echo(f"error: {error.format_message()}", err=True)
        return BAD_INPUT
    if isinstance(error, EnvError | NonFiniteError):
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        click.echo(f"error: {error}", err=True)
        return FAILED
    if not isinstance(error, ValueError | TypeError | OSError):
        return None
    if not _raised_by_fastrl(error) and not (isinstance(error, OSError) and error.filename):
        return None
    click.echo(f"error: {' '.join(str(error).split())}", err=True)
    return FAILED if isinstance(error, OSError) and not isinstance(error, _BAD_PATHS) else BAD_INPUT

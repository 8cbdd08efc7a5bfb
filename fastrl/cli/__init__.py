"""The command line."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from fastrl._base.errors import EnvError, NonFiniteError

_BAD_PATHS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def _fail(message: object, code: int) -> NoReturn:
    click.echo(f"error: {message}", err=True)
    sys.exit(code)


def _raised_by_fastrl(error: Exception) -> bool:
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(Path(__file__).parents[1])


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 2 after bad input, with 1 after a failure while running, and with 130 after Ctrl-C."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For module:Id, where the module lies beside the user.
    try:
        from fastrl.cli.commands import commands  # Not above: worker processes import this module too.

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
            commands.main(arguments, "fastrl", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message(), 2)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except (EnvError, NonFiniteError) as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        _fail(error, 1)
    except (ValueError, TypeError, OSError) as error:
        if not _raised_by_fastrl(error) and not (isinstance(error, OSError) and error.filename):
            raise  # The user's own code failed, and they need its traceback.
        is_bad_input = not isinstance(error, OSError) or isinstance(error, _BAD_PATHS)
        _fail(" ".join(str(error).split()), 2 if is_bad_input else 1)

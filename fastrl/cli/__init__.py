"""The command line."""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from fastrl.cli.failures import BAD_INPUT, brief_warnings, explain


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 2 after bad input, with 1 after a failure while running, and with 130 after Ctrl-C."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For module:Id, where the module lies beside the user.
    try:
        from fastrl.cli.commands import commands  # Not above: worker processes import this module too.

        if arguments is None:  # The process is ours.
            gc.freeze()  # What was imported stays, so collections and the exit need not search it.
        with brief_warnings():
            commands.main(arguments, "fastrl", standalone_mode=False, obj=Path.cwd())
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except Exception as error:
        if (status := explain(error)) is None:
            raise
        sys.exit(status)

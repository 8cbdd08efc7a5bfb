"""The exceptions that callers may want to tell apart."""

import contextlib
from collections.abc import Iterator


class FileFormatError(ValueError):
    """A file is damaged, foreign, too large or from a newer version."""


class NonFiniteError(ValueError):
    """A NaN or an infinity came up in an environment or in the weights."""


class EnvError(RuntimeError):
    """An environment failed inside a worker process or a compiled kernel."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Keeps the message of a check that fails while a file is read, which would otherwise count as mere damage."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise FileFormatError(str(error)) from None

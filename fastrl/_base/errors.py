"""The exceptions that callers may want to tell apart."""


class FileFormatError(ValueError):
    """A file is damaged, foreign, too large or from a newer version."""


class NonFiniteError(ValueError):
    """A NaN or an infinity came up in an environment or in the weights."""


class EnvError(RuntimeError):
    """An environment failed inside a worker process or a compiled kernel."""

"""The exceptions that callers may want to tell apart."""

import contextlib
from collections.abc import Iterator


class FileFormatError(ValueError):
    """A file is damaged, foreign, too large or from a newer version. This is a ValueError that names the file.

    One of fastrl's HDF5 files is refused if it is cut off, fails a checksum or has content that makes no sense. It is
    also refused, before any array is read, if it has any of these:

    - links, or virtual, external, chunked or compressed storage;
    - a dataset that is not numeric;
    - arrays that together declare more bytes than the file has, or than fit in memory;
    - more than 10,000 objects, or a manifest over 16 MiB.

    Sizes in the stored settings, such as `hidden`, are checked before anything of that size is allocated. The memory
    that counts is the lowest of the machine's, the process's limit, and the limits of its control groups.
    """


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

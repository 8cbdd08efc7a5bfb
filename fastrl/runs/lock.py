"""Only one process writes to a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK_NAME = ".lock"


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder if it is new. The system lets go of it when the process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK_NAME).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
    with held:
        yield

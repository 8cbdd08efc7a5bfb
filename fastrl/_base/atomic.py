"""Replacing a file so that a crash leaves either the old one or the new one."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastrl._base.paths import FilePath, full_path

PARTIAL_SUFFIX = ".partial"
_SECONDS_BETWEEN_TRIES = (0.01, 0.04, 0.15, 0.3, 0.5, 1.0)


def _replace(partial: Path, target: Path) -> None:
    """Windows refuses while anybody has either file open, as a reader or a virus scanner does for a moment."""
    for seconds in _SECONDS_BETWEEN_TRIES:
        with suppress(PermissionError):
            return os.replace(partial, target)
        time.sleep(seconds)
    try:
        os.replace(partial, target)
    except PermissionError as error:
        raise PermissionError(error.errno, f"{error.strerror}; does another program have it open?") from None


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a new file beside `path`, which takes its place once the block has succeeded."""
    target = Path(os.path.realpath(full_path(path)))
    if target.is_dir():
        raise ValueError(f"path must name a file, but {path} is a folder")
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, but {path} is a device or a pipe")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The target's own name may already be as long as the file system allows.
    partial = target.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):  # There is no old file, or its file system has no permissions, like FAT.
            shutil.copymode(target, partial)
        _replace(partial, target)
    except OSError as error:
        if error.errno and error.filename in (None, os.fspath(partial)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)

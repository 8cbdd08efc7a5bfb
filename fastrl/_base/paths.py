"""The one way to take a path from a user."""

import os
import reprlib
from pathlib import Path

FilePath = str | os.PathLike[str]


def full_path(path: FilePath, name: str = "path") -> Path:
    """With `~` as the home folder, and absolute, so that a later change of the working folder does not move it."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must name a file or a folder, got {reprlib.repr(path)}")
    # Unlike Path's method, this leaves a name such as ~draft.h5 alone, and tells ./~ from ~.
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()

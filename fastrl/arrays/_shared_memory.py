"""Read-only memory that all of a user's processes share by name, and that goes away with the last of them.

A block is a mapped file on which each process holds a shared lock. A file that nobody holds was left by a
killed process and may be incomplete, so it is removed and never read.
"""

import mmap
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

Chunks = Callable[[], Iterable[memoryview]]

if sys.platform != "win32":
    import fcntl


def shared_block(name: str, size: int, chunks: Chunks) -> mmap.mmap | None:
    """The block `name` of `size` bytes, filled from `chunks` if it is new. None if nowhere is writable."""
    if sys.platform != "win32":
        for parent in (_memory_folder, tempfile.gettempdir):
            with suppress(OSError):
                return _attach(_private_folder(parent()) / name, size, chunks)
    return None


def _memory_folder() -> str:
    return "/dev/shm"


def _private_folder(parent: str) -> Path:
    folder = Path(parent, f"fastrl-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return folder


def _attach(path: Path, size: int, chunks: Chunks) -> mmap.mmap:
    import filelock  # Not above: it takes longer to import than all of fastrl.arrays.

    with filelock.FileLock(path.with_name(".lock")):
        for other in path.parent.glob("*.block"):
            with suppress(OSError):
                _release(other, os.open(other, os.O_RDONLY), os.getpid())
        return _map(path.with_name(f"{path.name}.block"), size, chunks)


def _map(path: Path, size: int, chunks: Chunks) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_size != size:
            # Written, not mapped and filled: a full disk is then an error instead of a fatal signal.
            with open(descriptor, "wb", closefd=False) as stream:
                stream.writelines(chunks())
        block = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    except BaseException:
        _release(path, descriptor, os.getpid())
        raise
    weakref.finalize(block, _release, path, descriptor, os.getpid())
    return block


def _release(path: Path, descriptor: int, owner: int) -> None:
    """Let go of a file, and remove it unless another process holds it."""
    if os.getpid() == owner:  # A forked child shares its parent's lock.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)

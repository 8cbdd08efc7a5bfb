"""How much memory this process may have."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")


def _limit_files() -> Iterator[Path]:
    """Of the process's control group and those around it. Slurm, systemd and Kubernetes set limits on outer ones."""
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        own = PurePosixPath(name.lstrip("/"))
        # A container may see its own group as the root, whatever that group is called.
        for group in (own, *own.parents):
            if not controllers:
                yield _ALL_GROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):  # Version 1.
                yield _ALL_GROUPS / controllers / group / "memory.limit_in_bytes"


def memory_limit() -> int:
    """The most bytes that this process could ever hold."""
    limit = int(psutil.virtual_memory().total)
    if hasattr(psutil, "RLIMIT_AS"):
        cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            limit = min(limit, cap)
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # No such group, or "max".
            limit = min(limit, int(file.read_text()))
    return limit

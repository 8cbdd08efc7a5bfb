"""The one pool of threads on which kernels run."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

from fastrl._base import checks

MAX_THREADS = 1024
_SET_BY_JOBLIB = "KMP_INIT_AT_FORK"  # On import, for a process pool that we do not use.
_Result = TypeVar("_Result")


class _SharedCores(NamedTuple):
    own: int
    alone: int


_shared_cores: _SharedCores | None = None


def _start_pool() -> None:
    global _pool
    # Threads start only when they are needed.
    _pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="fastrl")


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)  # A forked child inherits the pool but not its threads.


def share_cores(own: int, alone: int) -> None:
    """Say that this process is one of several, with `own` cores, and stands for a run that would have `alone`."""
    global _shared_cores
    _shared_cores = _SharedCores(own, alone)


def core_count() -> int:
    """The cores of a run that has the machine to itself. What depends on a thread count in its bits takes this."""
    if _shared_cores:
        return _shared_cores.alone
    was_set = _SET_BY_JOBLIB in os.environ
    import joblib  # Not above: it takes 50 ms, which workers and runs with a given thread count need not pay.

    if not was_set:
        os.environ.pop(_SET_BY_JOBLIB, None)
    return min(joblib.cpu_count(), MAX_THREADS)  # It knows the affinity and a container's quota.


def thread_count(threads: int | None) -> int:
    """`threads`, or for None the number of cores that this process may use."""
    if threads is not None:
        return checks.integer("threads", threads, 1, MAX_THREADS)
    return _shared_cores.own if _shared_cores else core_count()


def run_on_threads(job: Callable[[int], _Result], count: int) -> list[_Result]:
    """job(0), ..., job(count - 1) at once, the first on this thread."""
    if count == 1:
        return [job(0)]
    others = [_pool.submit(job, index) for index in range(1, count)]
    try:
        first = job(0)
    finally:
        wait(others)
    return [first, *(future.result() for future in others)]


def in_background(job: Callable[[], _Result]) -> Future[_Result]:
    return _pool.submit(job)


def worthwhile_threads(threads: int, jobs: int, multiplications: int, least: int = 10_000_000) -> int:
    """How many threads to use. Each must get the `least` work, by default the 300 us that waking it can cost."""
    return max(1, min(threads, jobs, multiplications // least))

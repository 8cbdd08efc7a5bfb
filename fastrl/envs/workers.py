"""Objects that live in spawned processes, with their methods called from this one.

An exception in a worker, or its death, stops all the workers. A worker's warnings are repeated in the parent. Workers
end within about three seconds of their parent, even if they are stuck in a call.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import numpy as np

from fastrl._base.errors import EnvError
from fastrl._ext import orphans

_SECONDS_TO_CLOSE = 2


def shares(num_envs: int, workers: int) -> list[slice]:
    """Near-equal runs of environments, one for each worker."""
    runs = np.array_split(np.arange(num_envs), min(workers, num_envs))
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _taken(caught: list[warnings.WarningMessage]) -> list[tuple[str, type[Warning]]]:
    """Empties the list. The parent repeats these, so that its filters and its log apply."""
    taken = [(str(each.message), each.category) for each in caught]
    caught.clear()
    return taken


def _serve(pipe: Connection, parent: int) -> None:
    # An idle worker notices a killed parent by its pipe, and has time to close its environments. A stuck one cannot.
    threading.Thread(target=orphans.end_after, args=(parent, _SECONDS_TO_CLOSE), daemon=True).start()
    # Signals reach the whole process group. The parent finishes its iteration, saves, and closes the pipe.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    target = None
    with contextlib.suppress(EOFError, ConnectionError), warnings.catch_warnings(record=True) as caught:
        while True:
            request = pipe.recv_bytes()
            try:
                name, arguments = cloudpickle.loads(request)
                if target is None:
                    target = arguments[0]()
                    result = None
                else:
                    member = getattr(target, name)
                    result = member(*arguments) if callable(member) else member
                reply = cloudpickle.dumps((None, result, _taken(caught)))
            except BaseException:
                reply = cloudpickle.dumps((traceback.format_exc(), None, _taken(caught)))
            pipe.send_bytes(reply)
    if target is not None:
        target.close()


def _shut_down(pipes: list[Connection], processes: list[BaseProcess]) -> None:
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for process in processes:
        wait([process.sentinel], max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


class Workers:
    """One process for each builder. Any failure closes them all."""

    def __init__(self, builders: Sequence[Callable[[], object]]) -> None:
        if multiprocessing.current_process().daemon:
            raise ValueError(
                "workers cannot start inside a daemonic process, such as one of a multiprocessing.Pool, which may"
                " have no children; use workers=0 there, or a concurrent.futures.ProcessPoolExecutor"
            )
        # Never fork: TensorFlow's and our own threads would not survive it.
        context = multiprocessing.get_context("spawn")
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        self.close = Finalize(self, _shut_down, (self._pipes, self._processes), exitpriority=10)
        for _ in builders:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, os.getpid()), name="fastrl-worker")
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self._starting = True
        self.call("", {worker: (builder,) for worker, builder in enumerate(builders)})
        self._starting = False

    def call(self, name: str, arguments: Mapping[int, tuple[object, ...]]) -> list[Any]:
        """Call a method, or read an attribute, in the workers that `arguments` has as keys."""
        if not self.close.still_active():
            raise EnvError("the worker processes have been closed")
        try:
            for worker, values in arguments.items():
                request = cloudpickle.dumps((name, values))
                with contextlib.suppress(ConnectionError):  # Reported when its reply is missed.
                    self._pipes[worker].send_bytes(request)
            results: dict[int, object] = {}
            while waiting := [worker for worker in arguments if worker not in results]:
                # The time-out notices a dead worker whose own children still hold its pipe open.
                ready = wait([self._pipes[worker] for worker in waiting], timeout=1.0)
                for worker in waiting:
                    if self._pipes[worker] in ready or not (ready or self._processes[worker].is_alive()):
                        results[worker] = self._receive(worker)
            return [results[worker] for worker in arguments]
        except BaseException:
            self.close()
            raise

    def _receive(self, worker: int) -> object:
        pipe = self._pipes[worker]
        process = self._processes[worker]
        with contextlib.suppress(EOFError, ConnectionError):
            if pipe.poll():
                failure, result, warned = cloudpickle.loads(pipe.recv_bytes())
                for message, category in warned:
                    warnings.warn(message, category, stacklevel=1)
                if failure:
                    raise EnvError(f"the environment in worker {worker} failed:\n{failure.rstrip()}")
                return result
        process.join(_SECONDS_TO_CLOSE)
        hint = "; a script that uses workers needs `if __name__ == '__main__':`" if self._starting else ""
        raise EnvError(f"worker {worker} died with exit code {process.exitcode}{hint}")

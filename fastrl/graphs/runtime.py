"""Starts TensorFlow quietly, and keeps track of the thread count on which its results depend."""

import contextlib
import gc
import os
import platform
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastrl._base.threads import core_count, thread_count


@contextlib.contextmanager
def _stderr_held_back() -> Iterator[None]:
    """Shows what C++ code writes to stderr only if the block fails."""
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(tempfile.TemporaryFile())
            original = os.dup(2)
        except OSError:
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _keras_put_off() -> Iterator[None]:
    """Spares TensorFlow's import its last, optional step, which takes a third of its time. `tf.keras` still works."""
    name = "keras.src.optimizers"
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """An import makes no garbage to speak of, yet sets off many searches for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_WANTS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and "TF_ENABLE_ONEDNN_OPTS" not in os.environ
if _WANTS_ONEDNN:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # By itself, TensorFlow leaves it off without AVX-512.
_QUIET = "tensorflow" not in sys.modules and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
if _QUIET:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
with _stderr_held_back() if _QUIET else contextlib.nullcontext(), _keras_put_off(), _collector_paused():
    import tensorflow as tf
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled


def use_threads(wanted: int | None) -> int:
    """Ask for that many intra-op threads. Returns the number in force, which is fixed once TensorFlow runs."""
    config = tf.config.threading
    with contextlib.suppress(RuntimeError):
        config.set_intra_op_parallelism_threads(
            thread_count(wanted or config.get_intra_op_parallelism_threads() or core_count())
        )
    count = config.get_intra_op_parallelism_threads() or core_count()
    tf.constant(0)  # Starts the runtime, so that the count holds from here on.
    return count


class _Result:
    """The base of a read-only array over a tensor's memory, by which it goes back into a graph without a copy."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self._view = tensor, np.asarray(memoryview(tensor))
        self.__array_interface__ = self._view.__array_interface__


def _as_tensor(array: np.ndarray) -> Any:
    # The base of a slice is the array that it was cut from, so only a whole result passes.
    return array.base.tensor if isinstance(array.base, _Result) else tf.constant(array)


# XLA ends the process at a flag that it does not know, so only versions that are known to have these get them.
_TAKES_FLAGS = tf.__version__.startswith(("2.21.", "2.22."))
_flags_lock = threading.Lock()


@contextlib.contextmanager
def _scheduled(serial: bool) -> Iterator[None]:
    """Chooses XLA's scheduler for what compiles in the block, unless the user has flags. Results stay the same."""
    with _flags_lock:
        if not _TAKES_FLAGS or "XLA_FLAGS" in os.environ:
            yield
            return
        choice = f"--xla_cpu_enable_concurrency_optimized_scheduler={str(not serial).lower()}"
        os.environ["XLA_FLAGS"] = f"--xla_flags_reset=true {choice}"
        try:
            yield
        finally:
            del os.environ["XLA_FLAGS"]


def compiled(function: Callable[..., Any], xla: bool = True, serial: bool = False) -> Callable[..., list[np.ndarray]]:
    """A function from arrays to a list of read-only arrays, run on the CPU and compiled once per shape.

    Without `xla` it stays a plain graph, where oneDNN's convolutions take a fifth of the time of XLA's.
    `serial` suits operations that are too small to be worth running side by side.
    """
    if not xla and _WANTS_ONEDNN and not IsMklEnabled():
        warnings.warn(
            "TensorFlow was imported without oneDNN, so this network trains more slowly and rounds differently than"
            " in other processes; set TF_ENABLE_ONEDNN_OPTS=1 before importing it",
            stacklevel=2,
        )
    graph = tf.function(function, jit_compile=xla, autograph=False)
    traces: dict[Any, Any] = {}

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        key = tuple((array.dtype, array.shape) for array in arrays)
        compiles = xla and key not in traces
        with tf.device("/CPU:0"), _scheduled(serial) if compiles else contextlib.nullcontext():
            tensors = [_as_tensor(array) for array in arrays]
            if key not in traces:
                trace = graph.get_concrete_function(*tensors)
                traces[key] = trace, trace.captured_inputs
            trace, captured = traces[key]
            # The key has checked the arguments. Calling the trace itself would do so again, at 30 us for each.
            results = trace.inference_fn.call_flat(*tensors, *captured)
        return [np.asarray(_Result(tensor)) for tensor in results]

    return call

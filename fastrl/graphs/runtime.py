"""Starts TensorFlow quietly, and keeps track of the thread count on which its results depend."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastrl._base.threads import thread_count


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


_QUIET = "tensorflow" not in sys.modules and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
if _QUIET:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
with _stderr_held_back() if _QUIET else contextlib.nullcontext():
    import tensorflow as tf


def use_threads(wanted: int | None) -> int:
    """Ask for that many intra-op threads. Returns the number in force, which is fixed once TensorFlow runs."""
    config = tf.config.threading
    with contextlib.suppress(RuntimeError):
        config.set_intra_op_parallelism_threads(
            thread_count(wanted or config.get_intra_op_parallelism_threads() or None)
        )
    count = config.get_intra_op_parallelism_threads() or thread_count(None)
    tf.constant(0)  # Starts the runtime, so that the count holds from here on.
    return count


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a graph, compiled on its own."""
    return tf.function(function, jit_compile=True, autograph=False)


def compiled(function: Callable[..., Any], whole: bool = True) -> Callable[..., list[np.ndarray]]:
    """An XLA function from arrays to a list of arrays, run on the CPU and compiled once per shape.

    XLA's convolutions are ten times slower inside its own loops. A function with those is not compiled `whole`,
    and passes the bodies of its loops through `fused`.
    """
    graph = tf.function(function, jit_compile=whole, autograph=False)
    traces: dict[Any, Any] = {}

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        key = tuple((array.dtype, array.shape) for array in arrays)
        with tf.device("/CPU:0"):
            tensors = [tf.constant(array) for array in arrays]
            if key not in traces:
                traces[key] = graph.get_concrete_function(*tensors)
            return [tensor.numpy() for tensor in traces[key](*tensors)]

    call.traces = traces  # type: ignore[attr-defined]
    return call

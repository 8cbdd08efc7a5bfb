"""Runs a scan in TensorFlow's own runtime, as one call.

XLA compiles it where that is faster. Dropout then differs from the player's, since XLA draws other random numbers.
"""

import contextlib
import importlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from fastrl._base.threads import core_count, thread_count
from fastrl.graphs.library import WANTS_ONEDNN, Tensor, environment_defaults, tf
from fastrl.graphs.seam import Arguments, Outputs, Signature, Slot

# XLA ends the process at a flag that it does not know, so only versions that are known to have ours get them.
_VERSIONS_WITH_FLAGS = ("2.21.", "2.22.")
# Below this many rows times weights, handing a step's operations to another thread costs more than it saves.
_SERIAL_WORK = 5_000_000
# Each argument costs as much as copying some 100 kB, so those with fewer numbers than this travel as one.
_SMALL = 2**15
_flags_lock = threading.Lock()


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

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._view = np.asarray(memoryview(tensor))
        self.__array_interface__ = self._view.__array_interface__


def _as_tensor(array: np.ndarray) -> Tensor:
    # The base of a slice is the array that it was cut from, so only a whole result passes.
    return array.base.tensor if isinstance(array.base, _Result) else tf.constant(array)


@contextlib.contextmanager
def _scheduled(serial: bool) -> Iterator[None]:
    """Chooses XLA's scheduler for what compiles in the block, unless the user has flags. Results stay the same."""
    choice = f"--xla_cpu_enable_concurrency_optimized_scheduler={str(not serial).lower()}"
    flags = (
        {"XLA_FLAGS": f"--xla_flags_reset=true {choice}"} if tf.version.VERSION.startswith(_VERSIONS_WITH_FLAGS) else {}
    )
    with _flags_lock, environment_defaults(**flags):
        yield


def _warn_without_onednn() -> None:
    if WANTS_ONEDNN and not importlib.import_module("tensorflow.python.util._pywrap_util_port").IsMklEnabled():
        warnings.warn(
            "TensorFlow was imported without oneDNN, so this network trains more slowly and rounds differently than"
            " in other processes; set TF_ENABLE_ONEDNN_OPTS=1 before importing it",
            stacklevel=2,
        )


def _is_small(slot: Slot) -> bool:
    return slot.dtype == np.float32 and math.prod(slot.shape) < _SMALL


def _has_little_work(signature: Signature) -> bool:
    """Whether it steps over a table's rows, with few of them and few weights."""
    weights = max((math.prod(slot.shape) for slot in (*signature.state, *signature.scalars)), default=0)
    return len(signature.order_shape) > 1 and signature.order_shape[1] * weights < _SERIAL_WORK


class TensorFlowScan:
    """A Program. Without `xla` it stays a plain graph, where oneDNN's convolutions take a fifth of XLA's time."""

    def __init__(self, signature: Signature, xla: bool) -> None:
        self._signature = signature
        self._xla = xla
        self._slots = (*signature.data, *signature.scalars)
        self._small = [_is_small(slot) for slot in self._slots]
        self._output_shapes: dict[str, tuple[int, ...]] = {}
        self._trace: Tensor = None

    def __call__(self, arguments: Arguments) -> tuple[list[np.ndarray], Outputs]:
        inputs = list(zip((*arguments.data, *arguments.scalars), self._small, strict=True))
        packed = np.concatenate([np.zeros(0, np.float32), *(array for array, small in inputs if small)], axis=None)
        arrays = (packed, arguments.order, *arguments.state, *(array for array, small in inputs if not small))
        with tf.device("/CPU:0"):
            tensors = [_as_tensor(array) for array in arrays]
            results = self._run(tensors) if self._trace else self._compile_and_run(tensors)
        *state, table = (np.asarray(_Result(tensor)) for tensor in results)
        outputs = {}
        start = 0
        for name, shape in self._output_shapes.items():
            end = start + math.prod(shape)
            outputs[name] = table[: arguments.count, start:end].reshape(arguments.count, *shape)
            start = end
        return state, outputs

    def _run(self, tensors: list[Tensor]) -> list[Tensor]:
        # The signature has checked the arguments. Calling the trace itself would do so again, at 30 us for each.
        return self._trace.inference_fn.call_flat(*tensors, *self._captured)

    def _compile_and_run(self, tensors: list[Tensor]) -> list[Tensor]:
        trace = tf.function(self._scan, jit_compile=self._xla, autograph=False).get_concrete_function(*tensors)
        self._captured = trace.captured_inputs
        self._trace = trace
        if not self._xla:
            _warn_without_onednn()
            return self._run(tensors)
        with _scheduled(_has_little_work(self._signature)):
            return self._run(tensors)

    def _unpacked(self, packed: Tensor, large: Sequence[Tensor]) -> list[Tensor]:
        sizes = [math.prod(slot.shape) for slot in self._slots if _is_small(slot)]
        parts = iter(tf.split(packed, sizes) if sizes else ())
        others = iter(large)
        return [tf.reshape(next(parts), slot.shape) if _is_small(slot) else next(others) for slot in self._slots]

    def _scan(self, packed: Tensor, order: Tensor, *others: Tensor) -> list[Tensor]:
        """The last state, and a table with a row of outputs for each step."""
        signature = self._signature
        state = list(others[: len(signature.state)])
        inputs = self._unpacked(packed, others[len(state) :])
        data = inputs[: len(signature.data)]
        scalars = inputs[len(signature.data) :]
        length = signature.order_shape[0]

        def step(i: Tensor, state: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            rows = order[i]
            pairs = zip(signature.data, data, strict=True)
            batch = [array[i] if slot.per_step else tf.gather(array, rows) for slot, array in pairs]
            state, outputs = signature.trace_step(state, batch, scalars)
            self._output_shapes = {name: tuple(output.shape) for name, output in outputs.items()}
            # The first number keeps the row from being empty.
            return state, tf.concat([*(tf.reshape(output, [-1]) for output in outputs.values()), [0.0]], axis=0)

        if signature.order_shape == (1,):  # A loop would copy the whole state before its first turn.
            state, row = step(0, state)
            return [*state, row[None]]

        def turn(i: Tensor, state: list[Tensor], table: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
            state, row = step(i, state)
            return i + 1, state, table.write(i, row)

        count = tf.reduce_sum(tf.cast(tf.reshape(order, [length, -1])[:, 0] >= 0, tf.int32))
        start = tf.constant(0), state, tf.TensorArray(tf.float32, length)
        _, state, table = tf.while_loop(lambda i, *_: i < count, turn, start)
        return [*state, table.stack()]

"""Scans that play in the kernel."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from fastrl.graphs.player import cache
from fastrl.graphs.player.bytecode import Bytecode
from fastrl.graphs.player.checker import check
from fastrl.graphs.player.kernel import codes, scans
from fastrl.graphs.player.lowering.pipeline import lower
from fastrl.graphs.player.stage import Stage
from fastrl.graphs.seam import Arguments, Outputs, Signature


class KernelScan:
    """A `Program`. Callers on several threads each get a stage of their own."""

    def __init__(self, bytecode: Bytecode, signature: Signature) -> None:
        check(bytecode, signature)
        self.bytecode = bytecode
        self._order_shape = signature.order_shape
        self._types = [(slot.dtype, slot.shape) for slot in (*signature.state, *signature.data, *signature.scalars)]
        rows = [
            (0, place.offset, slot.shape[0], math.prod(slot.shape[1:]), slot.dtype.itemsize == 1, slot.per_step)
            for slot, place in zip(signature.data, bytecode.places.batch, strict=True)
        ]
        self._sources = np.array(rows, np.int64).reshape(-1, scans.SOURCE_WIDTH)
        outputs = bytecode.places.outputs.values()
        self._results = np.array([(place.offset, place.size) for place in outputs], np.int64).reshape(-1, 2)
        self._output_size = sum(place.size for place in outputs)
        self._idle_stages: list[Stage] = []

    @contextlib.contextmanager
    def staged(self, arguments: Arguments) -> Iterator[Stage]:
        """A stage with their state and scalars on it, for a compiled loop that plays steps itself."""
        self._check_arguments(arguments)
        try:
            stage = self._idle_stages.pop()
        except IndexError:
            stage = self.new_stage()
        for target, array in zip(stage.state + stage.scalars, arguments.state + arguments.scalars, strict=True):
            target[...] = array
        yield stage
        self._idle_stages.append(stage)

    def new_stage(self) -> Stage:
        return Stage(self.bytecode)

    def __call__(self, arguments: Arguments) -> tuple[list[np.ndarray], Outputs]:
        with self.staged(arguments) as stage:
            outputs = self._play(stage, arguments)
            return [array.copy() for array in stage.state], outputs

    def _check_arguments(self, arguments: Arguments) -> None:
        types = [(array.dtype, array.shape) for array in arguments.state + arguments.data + arguments.scalars]
        is_contiguous = all(array.flags.c_contiguous for array in arguments.data)
        if types != self._types or arguments.order.shape != self._order_shape or not is_contiguous:
            raise ValueError("the arguments do not have the types and shapes for which the scan was compiled")
        if not 0 < arguments.count <= len(arguments.order):
            raise ValueError(f"count must be from 1 to {len(arguments.order)}, not {arguments.count}")

    def _play(self, stage: Stage, arguments: Arguments) -> Outputs:
        count = arguments.count
        sources = self._sources.copy()
        sources[:, scans.ADDRESS] = [array.ctypes.data for array in arguments.data]
        order = np.array(arguments.order[:count], np.int32, order="C").reshape(count, -1)
        joined = np.empty(count * self._output_size, np.float32)
        with stage.helped(count):
            played = scans.scan(
                stage.step_function, stage.control_address, stage.arena_address, sources, order, self._results, joined
            )
        if played < count:
            raise IndexError(f"step {played} of the order asks for a row that the data does not have")
        outputs = {}
        start = 0
        for name, array in stage.outputs.items():
            stop = start + count * array.size
            outputs[name] = joined[start:stop].reshape(count, *array.shape)
            start = stop
        return outputs


def compile_scan(signature: Signature, threads: int, cached: bool = True) -> KernelScan:
    """Raises NotLowered if the step's graph has an operation that the kernel lacks.

    The results do not depend on `threads`. With `cached`, the program is looked for on disk, and kept there.
    """
    lanes = min(threads, codes.MAX_LANES)
    key = cache.key_of(signature, lanes) if cached else None
    bytecode = cache.load(key, signature) if key else None
    if bytecode is None:
        bytecode = lower(signature, lanes)
        if key:
            cache.store(key, bytecode)
    return KernelScan(bytecode, signature)

"""The seam through which every update goes."""

import dataclasses
import functools
import warnings
from typing import TypeVar

import numpy as np

from fastrl._base import checks
from fastrl._base.threads import MAX_THREADS, thread_count
from fastrl._base.treefile import Tree
from fastrl.graphs import library, seam, trees
from fastrl.graphs.library import Tensor
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.playing import KernelScan, compile_scan
from fastrl.graphs.reference import TensorFlowScan, use_threads
from fastrl.graphs.seam import Outputs, Program, Signature, Step

RUNNERS = ("auto", "kernel", "tensorflow")
State = TypeVar("State")
_ONCE = np.zeros(1, np.int32)

# Agents whose steps are equal share what was compiled.
_tensorflow_scan = functools.lru_cache(maxsize=128)(TensorFlowScan)
_kernel_scan = functools.lru_cache(maxsize=16)(compile_scan)


@dataclasses.dataclass(frozen=True)
class _WithoutBatch:
    function: Step

    def __call__(self, state: object, batch: None, scalars: object) -> tuple[object, dict[str, Tensor]]:
        return self.function(state, scalars)


class Runner:
    """Runs steps, which `fastrl.graphs.seam` describes: in the kernel or in TensorFlow, as `choice` says.

    XLA's sums depend on its thread count, so an exact resume needs the count that the run had: that is its state.
    """

    def __init__(self, choice: str = "auto", threads: int | None = None) -> None:
        self._choice = choice
        self._threads = threads
        # The first operation that has kept a step out of the kernel.
        self.obstacle: str | None = None
        self._tries_kernel = choice != "tensorflow"
        self._kernel_scans: dict[Signature, KernelScan | None] = {}
        self._tensorflow_threads: int | None = None
        self._tensorflow_started = False

    @property
    def in_use(self) -> str:
        """The name "kernel" as long as every step plays there, and otherwise "tensorflow"."""
        return "kernel" if self._tries_kernel and self.obstacle is None else "tensorflow"

    def expect(self, operation: str) -> None:
        """Says beforehand that the steps have an operation which the kernel lacks, so that none is tried there."""
        if self._tries_kernel:
            self._note(NotLowered(operation))
            self._tries_kernel = False

    def _note(self, error: NotLowered) -> None:
        if self._choice == "kernel":
            raise ValueError(f"runner='kernel', but {error}; use runner='auto' or 'tensorflow'") from None
        self.obstacle = self.obstacle or error.operation

    def kernel_scan(self, signature: Signature) -> KernelScan | None:
        """None if TensorFlow is to run it."""
        if not self._tries_kernel:
            return None
        try:
            return self._kernel_scans[signature]
        except KeyError:
            pass
        try:
            scan = _kernel_scan(signature, thread_count(self._threads))
        except NotLowered as error:
            is_news = self.obstacle != error.operation
            self._note(error)
            if is_news:
                warnings.warn(f"an update runs in TensorFlow, since {error}", stacklevel=2)
            scan = None
        self._kernel_scans[signature] = scan
        return scan

    def _program(self, signature: Signature, xla: bool) -> Program:
        if scan := self.kernel_scan(signature):
            return scan
        self._start_tensorflow()
        return _tensorflow_scan(signature, xla)

    def scan(
        self, step: Step, state: State, data: object, order: np.ndarray, scalars: object, *, xla: bool = True
    ) -> tuple[State, Outputs]:
        """`step(state, batch, scalars)` for each row of `order`, which picks the batch from `data`.

        Returns the last state, and each of the step's outputs with a row for each step. `xla` says whether
        TensorFlow should compile it, if that is where it runs.
        """
        signature, arguments = seam.prepare(step, state, data, order, scalars)
        leaves, outputs = self._program(signature, xla)(arguments)
        return trees.unflatten(signature.state_structure, iter(leaves)), outputs

    def call(self, function: Step, state: State, scalars: object, *, xla: bool = True) -> tuple[State, Outputs]:
        """`function(state, scalars)`, once."""
        state, outputs = self.scan(_WithoutBatch(function), state, None, _ONCE, scalars, xla=xla)
        return state, {name: rows[0] for name, rows in outputs.items()}

    def _start_tensorflow(self) -> None:
        if self._tensorflow_started:
            return
        earlier = self._tensorflow_threads
        self._tensorflow_threads = use_threads(earlier or self._threads)
        self._tensorflow_started = True
        if earlier and earlier != self._tensorflow_threads:
            warnings.warn(
                f"the run used {earlier} TensorFlow threads, but TensorFlow has already started with"
                f" {self._tensorflow_threads}: the resume is not bit-exact",
                stacklevel=2,
            )

    def state_dict(self) -> Tree:
        return {"threads": self._tensorflow_threads}

    def load_state_dict(self, state: Tree) -> None:
        stored = state["threads"]
        if stored is not None:
            stored = checks.integer("TensorFlow's thread count", stored, 1, MAX_THREADS)
        self._tensorflow_threads = stored
        self._tensorflow_started = False
        # It costs nothing once TensorFlow is there, and any warning then comes before training does.
        if stored and self.in_use == "tensorflow" and library.is_imported():
            self._start_tensorflow()

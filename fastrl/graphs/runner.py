"""The seam through which every update goes."""

import dataclasses
import functools
import warnings
from typing import TypeVar

import numpy as np

from fastrl._base import checks
from fastrl._base.threads import MAX_THREADS
from fastrl._base.treefile import Tree
from fastrl.graphs import library, seam, trees
from fastrl.graphs.library import Tensor
from fastrl.graphs.reference import TensorFlowScan, use_threads
from fastrl.graphs.seam import Outputs, Step

State = TypeVar("State")
_ONCE = np.zeros(1, np.int32)

# Agents whose steps are equal share what was compiled.
_tensorflow_scan = functools.lru_cache(maxsize=128)(TensorFlowScan)


@dataclasses.dataclass(frozen=True)
class _WithoutBatch:
    function: Step

    def __call__(self, state: object, batch: None, scalars: object) -> tuple[object, dict[str, Tensor]]:
        return self.function(state, scalars)


class Runner:
    """Runs steps, which `fastrl.graphs.seam` describes.

    XLA's sums depend on its thread count, so an exact resume needs the count that the run had: that is its state.
    """

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._tensorflow_threads: int | None = None
        self._tensorflow_started = False

    def scan(
        self, step: Step, state: State, data: object, order: np.ndarray, scalars: object, *, xla: bool = True
    ) -> tuple[State, Outputs]:
        """`step(state, batch, scalars)` for each row of `order`, which picks the batch from `data`.

        Returns the last state, and each of the step's outputs with a row for each step. `xla` says whether
        TensorFlow should compile it.
        """
        signature, arguments = seam.prepare(step, state, data, order, scalars)
        self._start_tensorflow()
        leaves, outputs = _tensorflow_scan(signature, xla)(arguments)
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
        if stored and library.is_imported():  # It costs nothing then, and any warning comes before training does.
            self._start_tensorflow()

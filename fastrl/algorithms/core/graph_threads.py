"""XLA's sums depend on its thread count, so an exact resume needs the count that the run had."""

import warnings

from fastrl._base import checks
from fastrl._base.threads import MAX_THREADS
from fastrl._base.treefile import Tree


class GraphThreads:
    def __init__(self, wanted: int | None) -> None:
        self._wanted = wanted
        self._used: int | None = None

    def start(self) -> None:
        """Call before each update. The first call imports TensorFlow."""
        if self._used is None:
            from fastrl.graphs.runtime import use_threads

            self._used = use_threads(self._wanted)

    def state_dict(self) -> Tree:
        return {"threads": self._used}

    def load_state_dict(self, state: Tree) -> None:
        stored, self._used = state["threads"], None
        if stored is None:
            return
        self._wanted = checks.integer("TensorFlow's thread count", stored, 1, MAX_THREADS)
        self.start()
        if self._used != stored:
            warnings.warn(
                f"the run used {stored} TensorFlow threads, but TensorFlow has already started with {self._used}:"
                " the resume is not bit-exact",
                stacklevel=4,
            )

"""TensorFlow, imported when a graph first needs it.

If this module is the first to import it, any GPU is hidden from it, and on x86-64 oneDNN is switched on for the
convolutions. No environment variable is left behind.
"""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

Tensor = Any
WANTS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and "TF_ENABLE_ONEDNN_OPTS" not in os.environ


@contextlib.contextmanager
def environment_defaults(**values: str) -> Iterator[None]:
    """Sets those that the user has not, for the block only, so that neither their code nor their children see them."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def is_imported() -> bool:
    return "tensorflow" in sys.modules


@functools.cache
def _imported() -> tuple[ModuleType, int]:
    """And the process that first used it."""
    is_ours = not is_imported()
    onednn = {"TF_ENABLE_ONEDNN_OPTS": "1"} if WANTS_ONEDNN else {}  # TensorFlow leaves it off without AVX-512.
    with environment_defaults(TF_CPP_MIN_LOG_LEVEL="3", **onednn):
        import tensorflow

        if is_ours:
            tensorflow.config.set_visible_devices([], "GPU")  # It would take a GPU's memory, and never use it.
    return tensorflow, os.getpid()


class _LazyTensorFlow:
    """The module `tensorflow`, which is imported when the first of its names is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's globals must not start TensorFlow.
            raise AttributeError(name)
        tensorflow, process = _imported()
        if process != os.getpid():
            raise RuntimeError(
                "TensorFlow was in use before this process was forked, and would hang in it;"
                " start the process with multiprocessing.get_context('spawn')"
            )
        return getattr(tensorflow, name)


tf = _LazyTensorFlow()

"""TensorFlow, imported quietly when a graph first needs it."""

import contextlib
import functools
import gc
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

Tensor = Any
WANTS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and "TF_ENABLE_ONEDNN_OPTS" not in os.environ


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


@functools.cache
def _imported() -> ModuleType:
    if WANTS_ONEDNN:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # By itself, TensorFlow leaves it off without AVX-512.
    quiet = not is_imported() and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    if quiet:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with _stderr_held_back() if quiet else contextlib.nullcontext(), _keras_put_off(), _collector_paused():
        import tensorflow
    return tensorflow


def is_imported() -> bool:
    return "tensorflow" in sys.modules


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's globals must not start TensorFlow.
            raise AttributeError(name)
        return getattr(_imported(), name)


tf = _LazyTensorFlow()

"""How Numba kernels are compiled and cached."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import filelock
import numba
import numpy as np
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.types import Type
from numba.core.typing import Signature

from fastrl._ext.constants import digest_of_constants

# A function that Numba compiles, to be called from Python or from another such function.
Compiled: TypeAlias = CPUDispatcher

log = logging.getLogger("fastrl.kernels")

# Kernels never allocate, so they can do without Numba's atomic reference counts.
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "_nrt": False}
# How long a process waits for another one to compile a kernel, before it compiles that itself.
_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for the user's own functions. Kernels are made of intrinsics, which Python cannot run."""
    with global_compiler_lock:
        was_disabled = numba.config.DISABLE_JIT
        numba.config.DISABLE_JIT = False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


class _Kernel(CPUDispatcher):
    def compile(self, signature: Signature) -> object:
        with jit_enabled(), _turn_at(self._cache, signature):
            return super().compile(signature)


class _Helper(_Kernel):
    frozen_constants: str | None = None

    def __call__(self, *arguments: object) -> object:
        with np.errstate(over="ignore"):  # Integers wrap around, as they do in compiled code.
            return self.py_func(*arguments)

    def get_call_template(self, arguments: Sequence[Type], keywords: Mapping[str, Type]) -> tuple:
        self.frozen_constants = self.frozen_constants or digest_of_constants(self.py_func)
        # Numba would compile a copy for each constant argument, although inlining folds constants anyway.
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def inlined(function: Callable[..., object]) -> Compiled:
    """Compile a helper into each kernel that calls it. Called from Python, it runs as plain Python."""
    # Entry points from Python and C would only add to the time it takes to compile.
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _Helper(function, targetoptions=options)


def kernel(function: Callable[..., object]) -> Compiled:
    """Compile an entry point on first call, and keep it on disk."""
    dispatcher = _Kernel(function, targetoptions={**_OPTIONS, "no_cfunc_wrapper": True})
    dispatcher._cache = _disk_cache(function, function)
    return dispatcher


def callback(function: Callable[..., object], signature: Signature, cache_as: Callable[..., object] | None) -> CFunc:
    """Compile a C-callable closure, kept on disk under the name of the function `cache_as`."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    if cache_as:
        compiled._cache = _disk_cache(cache_as, function)
    with jit_enabled(), _turn_at(compiled._cache, signature):
        compiled.compile()
    return compiled


@functools.cache
def _digest_of_sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


class _LabelledFiles(IndexDataCacheFile):
    """Processes that compile at once can give two entries one file name, so each file says what it holds."""

    def save(self, key: Hashable, data: object) -> None:
        super().save(key, (key, data))

    def load(self, key: Hashable) -> object:
        label, data = super().load(key) or (None, None)
        return data if label == key else None


class _SourceCache(FunctionCache):
    """Numba's cache watches one file. This one watches all that a kernel can call into, and values patched since."""

    def __init__(self, owner: Callable[..., object], function: Callable[..., object]) -> None:
        super().__init__(owner)
        self._function = function
        self._digests = tuple(_digest_of_sources(Path(file).parent) for file in (__file__, owner.__code__.co_filename))
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _LabelledFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Signature, codegen: Codegen) -> Hashable:
        constants = digest_of_constants(self._function)
        return str(signature), codegen.magic_tuple(), self._digests, constants, numba.config.BOUNDSCHECK

    def lock_for(self, signature: Signature) -> filelock.BaseFileLock:
        digest = hashlib.sha256(f"{signature} {self._digests}".encode()).hexdigest()[:16]
        return filelock.FileLock(Path(self.cache_path, f"{self._impl.filename_base}.{digest}.lock"))

    def load_overload(self, signature: Signature, target_context: BaseContext) -> CompileResult | None:
        try:
            # Numba would first import its whole compiler, and SciPy with it. Machine code needs only the runtime.
            rtsys.initialize(target_context)
            found = self._load_overload(signature, target_context)
        except Exception:  # A damaged cache only costs a compilation.
            with contextlib.suppress(OSError):
                self.flush()
            found = None
        if found is None:
            log.info("compiling the kernel %r for this CPU; later runs load it from disk", self._py_func.__name__)
        return found

    def save_overload(self, signature: Signature, data: CompileResult) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, data)


@contextlib.contextmanager
def _turn_at(cache: FunctionCache | NullCache, signature: Signature) -> Iterator[None]:
    """Of processes that need one kernel at once, the first compiles it and the others then load it."""
    with contextlib.ExitStack() as stack:
        if isinstance(cache, _SourceCache):
            with contextlib.suppress(OSError, NotImplementedError):  # A time-out, or a file system without locks.
                stack.enter_context(cache.lock_for(signature).acquire(_PATIENCE_SECONDS))
        yield


def _disk_cache(owner: Callable[..., object], function: Callable[..., object]) -> FunctionCache | NullCache:
    try:
        return _SourceCache(owner, function)
    except (RuntimeError, OSError):  # Nowhere is writable.
        return NullCache()

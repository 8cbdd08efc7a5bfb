"""Programs on disk. Whatever is wrong with the folder or with a file only costs the time to lower again.

A program's name is a digest of the step, its shapes, the thread count, fastrl's sources and TensorFlow's version. So a
changed loss never meets an old program. Beyond MAX_BYTES, the programs that were used longest ago are dropped.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import io
import json
import os
import types
from pathlib import Path

import numpy as np
import platformdirs

from fastrl._base.atomic import replacing
from fastrl.graphs.player.bytecode import Bytecode, Place, Places
from fastrl.graphs.player.checker import check
from fastrl.graphs.seam import Signature

MAX_BYTES = 256 * 2**20
_PACKAGE = Path(__file__).parents[2]
_TENSORFLOW_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")
_CHECKSUM_BYTES = 32
_ARRAYS = ("instructions", "operands", "tasks", "constants")


class _Foreign(Exception):
    """A value may hold code or data that the key would not cover."""


def folder() -> Path:
    return Path(os.environ.get("FASTRL_CACHE_DIR") or platformdirs.user_cache_dir("fastrl")) / "programs"


def _digest_of_package() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken now, since the files may change later while this process goes on running the old code.
_SOURCES = _digest_of_package()


@functools.cache
def _tensorflow_versions() -> list[str]:
    versions = []
    for name in _TENSORFLOW_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    return versions


def _name_of(code: type | types.FunctionType) -> str:
    """Only of what has one meaning, which a closure or a lambda does not.

    The key covers fastrl's own sources. Other code may vouch for itself with a text in its attribute `cache_version`.
    """
    is_ours = code in (tuple, dict) or code.__module__.partition(".")[0] == "fastrl"
    version = "" if is_ours else vars(code).get("cache_version")
    if not isinstance(version, str) or "<" in code.__qualname__:
        raise _Foreign
    return f"{code.__module__}.{code.__qualname__} {version}"


def _describe(value: object) -> object:
    """All that the value holds, as data for JSON."""
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, np.dtype | np.generic):
        return repr(value)
    if isinstance(value, type | types.FunctionType):
        return _name_of(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return [repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, enum.Enum):
        return [_name_of(type(value)), value.name]
    if isinstance(value, tuple):
        return [_name_of(type(value)), *map(_describe, value)]
    if dataclasses.is_dataclass(value):
        return [_name_of(type(value)), *(_describe(getattr(value, field.name)) for field in dataclasses.fields(value))]
    raise _Foreign


def key_of(signature: Signature, lanes: int) -> str | None:
    """A digest of all that a program depends on, or None if that is more than fastrl's own code and plain values."""
    if not _tensorflow_versions():
        return None
    try:
        described = [_describe(signature), lanes, _SOURCES, _tensorflow_versions()]
    except _Foreign:
        return None
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _checksum(key: str, content: bytes) -> bytes:
    """With the key in it, a whole file under the wrong name is noticed too."""
    return hashlib.sha256(key.encode() + content).digest()


def _to_bytes(bytecode: Bytecode) -> bytes:
    stream = io.BytesIO()
    stream.write(json.dumps([bytecode.arena_size, bytecode.nanoseconds, bytecode.places]).encode() + b"\n")
    for name in _ARRAYS:
        np.save(stream, getattr(bytecode, name), allow_pickle=False)
    return stream.getvalue()


def _from_bytes(content: bytes) -> Bytecode:
    stream = io.BytesIO(content)
    arena_size, nanoseconds, (*inputs, outputs) = json.loads(stream.readline())
    state, batch, scalars = (tuple(Place(offset, tuple(shape)) for offset, shape in group) for group in inputs)
    named = {name: Place(offset, tuple(shape)) for name, (offset, shape) in outputs.items()}
    arrays = {name: np.lib.format.read_array(stream, allow_pickle=False) for name in _ARRAYS}
    places = Places(state, batch, scalars, named)
    return Bytecode(**arrays, arena_size=arena_size, places=places, nanoseconds=int(nanoseconds))


def load(key: str, signature: Signature) -> Bytecode | None:
    path = folder() / key
    try:
        stored = path.read_bytes()
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, content):
            return None
        bytecode = _from_bytes(content)
        check(bytecode, signature)
    except Exception:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # What was used last is dropped last.
    return bytecode


def _drop_oldest() -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder())]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            os.unlink(path)


def store(key: str, bytecode: Bytecode) -> None:
    content = _to_bytes(bytecode)
    with contextlib.suppress(OSError, ValueError):
        with replacing(folder() / key) as stream:
            stream.write(_checksum(key, content) + content)
        _drop_oldest()

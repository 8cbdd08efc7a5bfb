"""The itr_N.npz files in which hgail keeps its networks' weights."""

import reprlib
from typing import Any

import numpy as np

from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath
from fastrl.storage.archives import NpzArchive, opened_archive
from fastrl.storage.inert_pickle import Record, array_of, decode

MAX_PARAMETER_BYTES = 2**26
MAX_VALUES = 100_000
MAX_DEPTH = 16


class _Rebuilder:
    """Turns Records into arrays. A pickle can name one value many times over, so this counts what it makes."""

    def __init__(self) -> None:
        self._values = self._bytes = 0

    def __call__(self, node: object, depth: int = 0) -> object:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH or self._bytes > MAX_PARAMETER_BYTES:
            raise FileFormatError(
                f"it is over the limit of {MAX_VALUES:,} values, {MAX_DEPTH} levels or {MAX_PARAMETER_BYTES:,} bytes"
            )
        if isinstance(node, dict):
            return {key: self(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self(value, depth + 1) for value in node]
        if not isinstance(node, Record):
            return node
        array = array_of(node)
        self._bytes += array.nbytes
        return array[()]


def load_hgail_parameters(path: FilePath) -> dict[str | int, Any]:
    """The dict in one of hgail's itr_N.npz files, with NumPy arrays for its weights. Its pickle is never run.

    Its keys are "policy", "critic", "recognition" and "normalzing" (so spelt), or a hierarchy's integers. The file does
    not describe its networks, so the result is not a `Policy`. The limits are 64 MiB, 1,048,576 pickle instructions,
    100,000 values and 16 levels of nesting.
    """
    with opened_archive(path) as archive:
        if not isinstance(archive, NpzArchive) or "params" not in archive.names():
            raise FileFormatError(
                f"it is not an .npz file with the key 'params': it has {reprlib.repr(archive.names())}"
            )
        with archive.member("params") as (header, stream):
            if header.shape != () or header.dtype != np.dtype(object):
                raise FileFormatError(f"its params must be one object, but is {header.dtype} of shape {header.shape}")
            data = stream.read(MAX_PARAMETER_BYTES + 1)
        try:
            (content,) = decode(data, (), MAX_PARAMETER_BYTES).state[4]
            parameters = _Rebuilder()(content)
        except AttributeError as error:
            raise FileFormatError("its params are not a pickled array") from error
        if not isinstance(parameters, dict):
            raise FileFormatError(f"its params must be a dict, but are a {type(parameters).__name__}")
        return parameters

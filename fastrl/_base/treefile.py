"""The container of every fastrl file: a tree of JSON values and numeric arrays in HDF5.

docs/files.md describes the layout. Nothing in a file is ever imported or run.
"""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

import h5py
import numpy as np

from fastrl._base import checks
from fastrl._base.atomic import replacing
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path

Tree = dict[str, Any]
_Keys = list[str | int]  # The way from a tree's root to one of its nodes.

FORMAT_VERSION = 2
MAX_MANIFEST_BYTES = 2**24
MAX_OBJECTS = 10_000
_MANIFEST = "manifest.json"
_NUMERIC_KINDS = "biuf"


def write_tree(path: FilePath, kind: str, tree: Tree) -> None:
    """Atomically write nested dicts and lists of arrays, numbers, text and None."""
    arrays: list[tuple[_Keys, np.ndarray]] = []
    values = _split_off_arrays(tree, [], arrays)
    index = [{"keys": keys, "crc32": _checksum(array)} for keys, array in arrays]
    manifest = json.dumps({"kind": kind, "values": values, "arrays": index}).encode()
    if len(manifest) > MAX_MANIFEST_BYTES or 2 * len(arrays) > MAX_OBJECTS:
        raise ValueError(f"too much to store: {len(manifest):,} bytes of text and {len(arrays):,} arrays")
    with replacing(path) as stream:
        sink = _DeferredErrors(stream)
        # From format 1.10 on, HDF5 checksums its own structures.
        with h5py.File(sink, "w", libver=("v110", "v110")) as file:
            file.attrs["fastrl_format_version"] = FORMAT_VERSION
            file.attrs["manifest_crc32"] = zlib.crc32(manifest)
            file[_MANIFEST] = np.frombuffer(manifest, np.uint8)
            for keys, array in arrays:
                file[_dataset_name(keys)] = array
        if sink.error:
            raise sink.error


def check_storable(name: str, tree: Tree) -> None:
    _split_off_arrays(tree, [name], [])


def read_tree(
    path: FilePath, kinds: Collection[str], only: Collection[str] | None = None, rows: int | None = None
) -> Tree:
    """Read a file of one of `kinds`, or `only` some of its top-level entries, or its arrays' leading `rows`."""
    with opened(path) as file:
        return _read(file, kinds, only, rows)


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[h5py.File]:
    """An HDF5 file to read. Whatever goes wrong in the block becomes a FileFormatError that names it."""
    path = full_path(path)
    if path.exists() and not path.is_file():  # Opening a pipe could wait for ever.
        raise FileFormatError(f"cannot read {path}: it is not a regular file")
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except FileFormatError as error:
            raise FileFormatError(f"cannot read {path}: {error}") from None
        except (OSError, LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise FileFormatError(f"cannot read {path}: it is cut off, damaged or not a fastrl file") from error


def _split_off_arrays(node: object, keys: _Keys, arrays: list[tuple[_Keys, np.ndarray]]) -> object:
    if isinstance(node, np.ndarray) and node.dtype.kind in _NUMERIC_KINDS:
        arrays.append((keys, np.asarray(node, order="C")))
        return None
    if isinstance(node, dict) and all(isinstance(key, str) for key in node):
        return {key: _split_off_arrays(value, [*keys, key], arrays) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_split_off_arrays(value, [*keys, i], arrays) for i, value in enumerate(node)]
    if isinstance(node, np.bool_ | np.integer | np.floating):
        return node.item()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise TypeError(f"cannot store {'/'.join(map(str, keys))}: {type(node).__name__} is not plain data")


def _dataset_name(keys: _Keys) -> str:
    return "/".join(quote(str(key), safe="").replace(".", "%2E") or "%" for key in keys)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


class _DeferredErrors:
    """A stream that holds back its first failure, since HDF5 cannot close a file after a failed write."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self._stream, name)

        def guarded(*arguments: object) -> object:
            try:
                return 0 if self.error else method(*arguments)
            except OSError as error:
                self.error = error
                return 0

        return guarded


def _read(file: h5py.File, kinds: Collection[str], only: Collection[str] | None, rows: int | None) -> Tree:
    if "fastrl_format_version" not in file.attrs:
        raise FileFormatError("it is an HDF5 file, but not one written by fastrl")
    version = _integer_attribute(file, "fastrl_format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise FileFormatError(
            f"it has format version {version}, and this fastrl reads 1 to {FORMAT_VERSION}; upgrade fastrl"
        )
    datasets = plain_datasets(file)
    if datasets[_MANIFEST].nbytes > MAX_MANIFEST_BYTES:
        raise FileFormatError(f"its manifest is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
    manifest = json.loads(_verified(datasets[_MANIFEST], _integer_attribute(file, "manifest_crc32")).tobytes())
    if manifest["kind"] not in kinds:
        raise FileFormatError(f"its kind is {manifest['kind']!r:.60}, expected {' or '.join(map(repr, kinds))}")
    tree = {key: value for key, value in dict(manifest["values"]).items() if only is None or key in only}
    entries = [entry for entry in manifest["arrays"] if entry["keys"][0] in tree]
    sources = [datasets.pop(_dataset_name(entry["keys"])) for entry in entries]
    cut = [rows is not None and bool(source.shape) and rows < len(source) for source in sources]
    sizes = (x.nbytes // len(x) * rows if short else x.nbytes for x, short in zip(sources, cut, strict=True))
    try:
        checks.fits_in_memory("its content", sum(sizes))
    except ValueError as error:
        raise FileFormatError(str(error)) from None
    for entry, source, short in zip(entries, sources, cut, strict=True):
        parent: Any = tree
        for key in entry["keys"][:-1]:
            parent = parent[key]
        # A checksum covers only a whole array.
        parent[entry["keys"][-1]] = source[:rows] if short else _verified(source, entry["crc32"])
    return tree


def _integer_attribute(file: h5py.File, name: str) -> int:
    attribute = file.attrs.get_id(name)
    if attribute.shape != () or attribute.dtype.kind not in "iu":
        raise FileFormatError(f"its attribute {name} is not an integer")
    return int(file.attrs[name])


def plain_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Every dataset by name, refusing whatever could reach outside the file or expand beyond its size."""
    file_size = file.id.get_filesize()  # HDF5 refuses to open a file that is shorter than it claims.
    datasets = {}
    groups = [("", file)]
    objects = declared = 0
    while groups:
        prefix, group = groups.pop()
        objects += len(group)
        if objects > MAX_OBJECTS:
            raise FileFormatError(f"it holds more than the limit of {MAX_OBJECTS:,} objects")
        for key in group:
            name = prefix + key
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise FileFormatError(f"{name!r:.80} is a link")
            node = group[key]
            if isinstance(node, h5py.Group):
                groups.append((name + "/", node))
                continue
            if not isinstance(node, h5py.Dataset) or node.dtype.kind not in _NUMERIC_KINDS:
                raise FileFormatError(f"{name!r:.80} is not a numeric array")
            if node.is_virtual or node.external or node.chunks:
                raise FileFormatError(f"{name!r:.80} uses virtual, external or chunked storage")
            declared += math.prod(node.shape) * node.dtype.itemsize
            if declared > file_size:
                raise FileFormatError(f"{name!r:.80} declares more data than the file holds")
            datasets[name] = node
    return datasets


def _verified(dataset: h5py.Dataset, checksum: int) -> np.ndarray:
    array = dataset[...]
    if _checksum(array) != checksum:
        raise FileFormatError(f"{dataset.name!r:.80} is damaged: its checksum does not match")
    return array

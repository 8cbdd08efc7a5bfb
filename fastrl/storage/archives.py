"""The leading rows of arrays in other projects' .npz and HDF5 files. Sizes are checked before anything is allocated."""

import abc
import contextlib
import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import h5py
import numpy as np

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path

MAX_BYTES = 2**32
MAX_ENTRIES = 10_000
MAX_CHUNK_BYTES = 2**28
# Deflate reaches 1,032 to 1. Whatever claims more was never written.
MAX_EXPANSION = 1100
_MIN_STORED_CHUNK_BYTES = 16
_PIECE_BYTES = 2**20
# For any other filter, HDF5 would look for a plug-in and run it.
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}
_DAMAGE = (OSError, EOFError, LookupError, TypeError, ValueError, RuntimeError, OverflowError, SyntaxError)
_DAMAGE_IN_ZIPS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError)

# How much of the first axes to read; () is all of the array.
Extent = tuple[int, ...]


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False


class Archive(abc.ABC):
    """Arrays by name."""

    def __init__(self, file_size: int) -> None:
        self._file_size = file_size
        self._spent = 0

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Those at the top level."""

    @abc.abstractmethod
    def header(self, name: str) -> Header | None:
        """None for what is not an array."""

    @abc.abstractmethod
    def _cost(self, name: str, header: Header, shape: tuple[int, ...]) -> int:
        """The items that must be held to get that leading corner of an array."""

    @abc.abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...

    def holds_numbers(self, name: str) -> bool:
        header = self.header(name)
        return bool(header and header.shape and header.dtype.kind in "biuf")

    def _numeric_header(self, name: str) -> Header:
        header = self.header(name)
        if not (header and header.shape and header.dtype.kind in "biuf"):
            found = f"{header.dtype} of shape {header.shape}" if header else "no array"
            if header and header.dtype.hasobject and isinstance(self, NpzArchive):
                found += ", a pickle, which is never run"
            raise FileFormatError(f"its {name!r:.80} must be an array of numbers, but is {found:.120}")
        return header

    def shape(self, name: str) -> tuple[int, ...]:
        return self._numeric_header(name).shape

    def require_rows(self, expected: Mapping[str, int], reason: str) -> None:
        for name, rows in expected.items():
            if (found := self.shape(name)[0]) != rows:
                raise FileFormatError(f"its {name!r:.80} has {found:,} rows, but {reason} call for {rows:,}")

    def spend(self, size: int) -> None:
        """Count bytes that are about to be read."""
        self._spent += size
        if self._spent > MAX_EXPANSION * self._file_size:
            raise FileFormatError("it declares more data than it holds")
        require_room(self._spent)

    def read(self, extents: Mapping[str, Extent]) -> list[np.ndarray]:
        shapes = {}
        for name, extent in extents.items():
            header = self._numeric_header(name)
            if len(extent) > len(header.shape) or any(map(int.__gt__, map(int, extent), header.shape)):
                raise FileFormatError(f"its {name!r:.80} has the shape {header.shape}, too small for {extent}")
            shapes[name] = (*map(int, extent), *header.shape[len(extent) :])
            self.spend(self._cost(name, header, shapes[name]) * header.dtype.itemsize)
        return [self._read(name, shape) for name, shape in shapes.items()]

    def peek(self, extents: Mapping[str, Extent]) -> list[np.ndarray]:
        """Read what is not kept, and so does not count towards later limits."""
        spent = self._spent
        arrays = self.read(extents)
        self._spent = spent
        return arrays


def require_room(size: int) -> None:
    advice = "read a part with max_steps or max_episodes"
    if size > MAX_BYTES:
        raise FileFormatError(f"its arrays are over the limit of {MAX_BYTES:,} bytes; {advice}")
    try:
        checks.fits_in_memory("reading it", 3 * size)  # With the copies that joining and checking make.
    except ValueError as error:
        raise FileFormatError(f"{error}; {advice}") from None


def _few_enough(entries: int, limit: int) -> None:
    if entries > limit:
        raise FileFormatError(f"it has {entries:,} entries in one place, over the limit of {limit:,}")


class NpzArchive(Archive):
    def __init__(self, file: zipfile.ZipFile, file_size: int) -> None:
        super().__init__(file_size)
        _few_enough(len(file.infolist()), MAX_ENTRIES)
        self._file = file
        self._members = {each.filename.removesuffix(".npy"): each for each in file.infolist()}

    def names(self) -> list[str]:
        return list(self._members)

    @contextlib.contextmanager
    def member(self, name: str) -> Iterator[tuple[Header, IO[bytes]]]:
        """An array's header, and the stream of what follows it."""
        entry = self._members[name]
        # Python cannot unpack the other methods a piece at a time.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise FileFormatError(f"its {name!r:.80} is encrypted, or not compressed as NumPy does it")
        with self._file.open(entry) as stream:
            if np.lib.format.read_magic(stream) != (1, 0):  # Later ones are for huge headers and named fields.
                raise FileFormatError(f"its {name!r:.80} is not in version 1.0 of NumPy's format")
            with warnings.catch_warnings(action="ignore"):  # About headers from Python 2.
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
            if min(shape, default=0) < 0 or (
                not dtype.hasobject and math.prod(shape) * dtype.itemsize > entry.file_size
            ):
                raise FileFormatError(f"its {name!r:.80} declares more data than it holds")
            yield Header(shape, dtype, fortran_order), stream

    def header(self, name: str) -> Header | None:
        if not self._members[name].filename.endswith(".npy"):
            return None
        with self.member(name) as (header, _):
            return header

    @staticmethod
    def _stored_shape(header: Header, shape: tuple[int, ...]) -> tuple[int, ...]:
        return header.shape if header.fortran_order else (shape[0], *header.shape[1:])

    def _cost(self, name: str, header: Header, shape: tuple[int, ...]) -> int:
        return math.prod(self._stored_shape(header, shape))

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        with self.member(name) as (header, stream):
            stored = self._stored_shape(header, shape)
            data = np.empty(math.prod(stored) * header.dtype.itemsize, np.uint8)
            for start in range(0, len(data), _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                if len(got := stream.read(len(piece))) < len(piece):
                    raise EOFError(name)
                piece[:] = np.frombuffer(got, np.uint8)
        array = data.view(header.dtype).reshape(stored, order="F" if header.fortran_order else "C")
        return array[tuple(map(slice, shape))]


class Hdf5Archive(Archive):
    """Names are paths, such as "episode_0/actions"."""

    def __init__(self, file: h5py.File, file_size: int, max_top_entries: int) -> None:
        super().__init__(file_size)
        _few_enough(len(file), max_top_entries)
        self.file = file
        self._nodes: dict[str, h5py.HLObject] = {}

    def _node(self, name: str) -> h5py.HLObject:
        if name not in self._nodes:
            if len(self._nodes) > 64:  # Open arrays take memory.
                self._nodes.clear()
            parent, _, key = name.rpartition("/")
            group = self._node(parent) if parent else self.file
            if not isinstance(group, h5py.Group) or not group.id.links.exists(key.encode()):
                raise FileFormatError(f"it has no {name!r:.80}")
            if group.id.links.get_info(key.encode()).type != h5py.h5l.TYPE_HARD:
                raise FileFormatError(f"its {name!r:.80} is a link")
            self._nodes[name] = group[key]
        return self._nodes[name]

    def names(self) -> list[str]:
        return [key for key in self.file if isinstance(key, str)]

    def children(self, name: str) -> list[str] | None:
        """None for what is not a group."""
        if not isinstance(group := self._node(name), h5py.Group):
            return None
        _few_enough(len(group), MAX_ENTRIES)
        return list(group)

    def header(self, name: str) -> Header | None:
        node = self._node(name)
        if not isinstance(node, h5py.Dataset):
            return None
        # Asking a virtual array for its shape would already open other files.
        storage = node.id.get_create_plist()
        if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
            raise FileFormatError(f"its {name!r:.80} is stored in other files")
        if not {storage.get_filter(i)[0] for i in range(storage.get_nfilters())} <= _FILTERS:
            raise FileFormatError(f"its {name!r:.80} is compressed by another method than gzip or lzf")
        return Header(node.shape or (), node.dtype)

    def _cost(self, name: str, header: Header, shape: tuple[int, ...]) -> int:
        if chunk := self._node(name).chunks:
            if math.prod(chunk) * header.dtype.itemsize > MAX_CHUNK_BYTES:
                raise FileFormatError(f"its {name!r:.80} has chunks over the limit of {MAX_CHUNK_BYTES:,} bytes")
            count = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
            # Chunks that were never written read as zeros, which only flags and counts may rely on.
            unwritten = header.dtype.kind == "f" and self._node(name).id.get_num_chunks() < count
            if unwritten or count * _MIN_STORED_CHUNK_BYTES > self._file_size:
                raise FileFormatError("it declares more data than it holds")
        return math.prod(shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        node = self._node(name)
        array = np.empty(shape, node.dtype)
        if array.size and not node.id.get_storage_size():
            raise FileFormatError(f"its {name!r:.80} declares more data than it holds")
        # HDF5 takes kilobytes for each chunk that one call touches.
        rows = 256 * node.chunks[0] if node.chunks else max(len(array), 1)
        for start in range(0, len(array) if array.size else 0, rows):
            array[start : start + rows] = node[slice(start, min(start + rows, shape[0])), *map(slice, shape[1:])]
        return array


@contextlib.contextmanager
def opened_archive(path: FilePath, max_top_entries: int = MAX_ENTRIES) -> Iterator[Archive]:
    """Told apart by content. Whatever goes wrong in the block becomes a FileFormatError that names the file."""
    path = full_path(path)
    if path.exists() and not path.is_file():  # Opening a pipe could wait for ever.
        raise FileFormatError(f"cannot read {path}: it is not a regular file")
    with open(path, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        try:
            if stream.read(2) == b"PK":
                with zipfile.ZipFile(stream) as members:
                    yield NpzArchive(members, size)
            elif h5py.is_hdf5(path):
                with h5py.File(stream, "r") as file:
                    yield Hdf5Archive(file, size, max_top_entries)
            else:
                raise FileFormatError("it is neither an .npz nor an HDF5 file")
        except FileFormatError as error:
            raise FileFormatError(f"cannot read {path}: {error}") from None
        except (*_DAMAGE, *_DAMAGE_IN_ZIPS) as error:
            raise FileFormatError(f"cannot read {path}: it is cut off or damaged") from error

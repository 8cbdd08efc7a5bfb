"""The log of a run's episodes: the latest in memory, and all of them in the run folder's episodes.npy."""

import math
import os
import struct
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._ext.rollout import Batch
from fastrl.envs.results import SUCCESS_KEY, succeeded

EPISODES_NAME = "episodes.npy"
KEPT_IN_MEMORY = 100_000
_FIELDS = [("episode", "<i8"), ("steps", "<i8"), ("env", "<i8"), ("length", "<i8"), ("return", "<f8")]
_ROWS_AT_ONCE = 2**16
_MAX_HEADER_BYTES = 2**20


def endings(batch: Batch) -> np.ndarray:
    """The flat places at which episodes end. A lost life terminates only for training, and has NaN for its return."""
    places = np.flatnonzero(batch.terminated | batch.truncated)
    return places[~np.isnan(batch.episode_returns.take(places))]


class Ended(NamedTuple):
    """Episodes in the order of their endings."""

    steps: np.ndarray  # that had been taken by then, counted from the start of their batch
    envs: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    info: np.ndarray  # a column for each key of log_info, and a last one for is_success; NaN where not given

    @classmethod
    def in_batch(cls, batch: Batch, info: np.ndarray, first_env: int = 0) -> "Ended":
        places = endings(batch)
        steps = places + 1 if batch.valid.all() else batch.valid.cumsum()[places]
        envs = places % batch.valid.shape[1] + first_env
        return cls(steps, envs, batch.episode_steps.take(places) + 1, batch.episode_returns.take(places), info)

    @classmethod
    def in_turn(cls, returns: np.ndarray, lengths: np.ndarray, info: np.ndarray) -> "Ended":
        """Whole episodes, as if each had an environment of its own and they were played one after another."""
        return cls(lengths.cumsum(), np.arange(len(lengths)), lengths, returns, info)


def row_type(logged: Sequence[str]) -> np.dtype:
    return np.dtype([*_FIELDS, *((name, "<f8") for name in logged)])


def logged_names(dtype: np.dtype) -> tuple[str, ...]:
    return (dtype.names or ())[len(_FIELDS) :]


def widened(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """With NaN for the logged values that they lack."""
    if rows.dtype == dtype:
        return rows
    wide = np.empty(len(rows), dtype)
    for name in dtype.names or ():
        wide[name] = rows[name] if name in (rows.dtype.names or ()) else np.nan
    return wide


class EpisodeLog:
    """The rows of the latest episodes. Those before them are in `folder`, if anywhere."""

    def __init__(self, logged: Sequence[str]) -> None:
        self._logged = logged
        self.dtype = row_type(logged)  # It gains a field once an episode says whether it succeeded.
        # The run folder that the run was loaded from, or last wrote to.
        self.folder: Path | None = None
        self._pieces: list[np.ndarray] = []
        self._held = 0

    def add(self, ended: Ended, episodes_before: int, steps_before: int) -> None:
        if not (count := len(ended.returns)):
            return
        given = ended.info[:, -1]
        if SUCCESS_KEY not in logged_names(self.dtype) and not np.isnan(given).all():
            self.dtype = row_type([*self._logged, SUCCESS_KEY])
            self._pieces = [widened(piece, self.dtype) for piece in self._pieces]
        rows = np.empty(count, self.dtype)
        rows["episode"] = np.arange(episodes_before + 1, episodes_before + count + 1)
        rows["steps"] = ended.steps + steps_before
        rows["env"] = ended.envs
        rows["length"] = ended.lengths
        rows["return"] = ended.returns
        for name, column in zip(self._logged, ended.info.T[:-1], strict=True):
            rows[name] = column
        if SUCCESS_KEY in logged_names(self.dtype):
            rows[SUCCESS_KEY] = np.where(np.isnan(given), np.nan, succeeded(given))
        # Small pieces are joined, since each array costs as much as three rows.
        if self._pieces and len(self._pieces[-1]) + count <= 256:
            rows = np.frombuffer(self._pieces.pop().tobytes() + rows.tobytes(), self.dtype)
        self._pieces.append(rows)
        self._held += count

    def after(self, episode: int) -> list[np.ndarray]:
        """In pieces, the rows in memory that have a higher number."""
        pieces = []
        for piece in reversed(self._pieces):
            known = episode + 1 - int(piece["episode"][0])
            if known < len(piece):
                pieces.append(piece[max(known, 0) :])
            if known >= 0:
                break
        return pieces[::-1]

    def latest(self) -> np.ndarray:
        joined = bytearray().join(piece.view(np.uint8).data for piece in self._pieces)
        return np.frombuffer(joined, self.dtype)[-KEPT_IN_MEMORY:]

    def trim(self, written: float = math.inf) -> None:
        """Episodes after that number stay in any case, since the run folder still waits for them."""
        while self._pieces and self._held - len(self._pieces[0]) >= KEPT_IN_MEMORY:
            if self._pieces[0]["episode"][-1] > written:
                break
            self._held -= len(self._pieces.pop(0))

    def forget_after(self, steps: int) -> None:
        self._pieces = [piece[piece["steps"] <= steps] for piece in self._pieces if piece["steps"][0] <= steps]
        self._held = sum(map(len, self._pieces))


def header(dtype: np.dtype, rows: int) -> bytes:
    """Equally long for any count of rows. NumPy's own writers take only Latin-1 names."""
    text = f"{{'descr': {dtype.descr!a}, 'fortran_order': False, 'shape': ({rows:20d},)}}"
    text += " " * (-(len(text) + 13) % 64) + "\n"
    return np.lib.format.magic(2, 0) + struct.pack("<I", len(text)) + text.encode()


def _read_header(stream: BinaryIO) -> tuple[np.dtype, int]:
    readers = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
    shape, _, dtype = readers[np.lib.format.read_magic(stream)](stream, max_header_size=_MAX_HEADER_BYTES)
    if len(shape) != 1 or shape[0] < 0 or dtype != row_type(logged_names(dtype)):
        raise ValueError("other columns")
    return dtype, shape[0]


class StoredEpisodes:
    """The whole rows that an episodes.npy has now. Its run may still be writing."""

    def __init__(self, file: Path) -> None:
        self._file = file
        if file.exists() and not file.is_file():  # Opening a pipe could wait for ever.
            raise FileFormatError(f"cannot read {file}: it is not a regular file")
        with open(file, "rb") as stream:
            try:
                self.dtype, self.declared = _read_header(stream)
            except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, tokenize.TokenError) as error:
                message = f"cannot read {file}: it is damaged or no log of episodes; the run can go on without it"
                raise FileFormatError(message) from error
            self._start = stream.tell()
            self.count = min(self.declared, (os.fstat(stream.fileno()).st_size - self._start) // self.dtype.itemsize)

    def read(self, first: int, count: int) -> np.ndarray:
        offset = self._start + first * self.dtype.itemsize
        return np.fromfile(self._file, self.dtype, min(count, self.count - first), offset=offset)

    def pieces(self) -> Iterator[np.ndarray]:
        return (self.read(first, _ROWS_AT_ONCE) for first in range(0, self.count, _ROWS_AT_ONCE))


def stored_episodes(path: FilePath) -> StoredEpisodes:
    """Of a run folder or its episodes.npy, with a warning if some are missing."""
    file = full_path(path)
    if file.is_dir():
        if not (file / EPISODES_NAME).exists():
            hint = "".join(f"; try {seed}" for seed in sorted(file.glob("seed-*"))[:1])
            raise FileNotFoundError(f"the folder {file} has no {EPISODES_NAME}{hint}")
        file /= EPISODES_NAME
    stored = StoredEpisodes(file)
    if stored.count < stored.declared:
        warnings.warn(f"{file} is cut off after {stored.count:,} of {stored.declared:,} episodes", stacklevel=3)
    last = int(stored.read(stored.count - 1, 1)["episode"][0]) if stored.count else 0
    if last > stored.count:
        warnings.warn(
            f"{file} lacks {last - stored.count:,} of {last:,} episodes, which ended while the run kept no such log",
            stacklevel=3,
        )
    return stored


def load_episodes(path: FilePath) -> np.ndarray:
    """Read every training episode of a run folder as a structured array, in the order in which they ended.

    Its fields are:

    - `episode`: the episode's number, from 1.
    - `steps`: the run's steps when it ended. Environments side by side count in turn, and the members of ES count one
      after another.
    - `env`: the environment that played it. For ES this is the member, for HAPG and TENPO it is the episode's place in
      its iteration, and for REPS it is 0.
    - `length` and `return`: its steps, and the sum of its unscaled rewards.
    - `info/KEY`: the last value of each key in `log_info`, or NaN if the episode gave none.
    - `is_success`, if the environment gives it: 1 or 0, or NaN for an episode that did not say.

    `numpy.load` also opens episodes.npy, even during training. A row takes 40 bytes, and 8 more for each logged key.

    A run that is killed and resumed has the same log as an uninterrupted one. A run that continues in a new folder
    takes its earlier episodes along. Checkpoints do not hold episodes, so those that ended while the run had no folder
    may be missing. The numbers then have a gap, and this function warns.
    """
    stored = stored_episodes(path)
    checks.fits_in_memory(f"{stored.count:,} episodes", stored.count * stored.dtype.itemsize)
    return stored.read(0, stored.count)

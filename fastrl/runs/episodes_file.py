"""Writes episodes.npy. Its rows are binary, since a fast run ends episodes faster than text can be formatted."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fastrl._base.atomic import replacing
from fastrl.storage.episodes import EPISODES_NAME, EpisodeLog, StoredEpisodes, header, logged_names, row_type, widened

_SECONDS_BETWEEN_WRITES = 0.1


class Earlier(NamedTuple):
    """A folder's log, which is this run's up to that many steps."""

    stored: StoredEpisodes
    steps: int


class EpisodesFile:
    def __init__(self, folder: Path, log: EpisodeLog) -> None:
        self.file = folder / EPISODES_NAME
        self._log = log
        self._dtype = log.dtype
        self._due_at = 0.0
        self._rows = 0
        self.last_episode = 0

    @contextlib.contextmanager
    def written_anew(self, sources: Sequence[Earlier]) -> Iterator[None]:
        """From those and the rows in memory. The new file takes its place when the block has succeeded."""
        types = [*(source.stored.dtype for source in sources), self._log.dtype]
        self._dtype = row_type(list(dict.fromkeys(name for dtype in types for name in logged_names(dtype))))
        self._rows = 0
        self.last_episode = 0
        with replacing(self.file) as stream:
            for stored, steps in sources:
                known = self.last_episode
                pieces = (rows[(rows["episode"] > known) & (rows["steps"] <= steps)] for rows in stored.pieces())
                self._append(stream, pieces)
            self._append(stream, self._log.after(self.last_episode))
            os.fsync(stream.fileno())
            yield

    def _size(self, rows: int) -> int:
        return self._header_size + rows * self._dtype.itemsize

    def _append(self, stream: BinaryIO, pieces: Iterable[np.ndarray]) -> None:
        """The header counts the rows only once they are there, so the file can be read at any moment."""
        count = self._rows
        last_episode = self.last_episode
        self._header_size = len(header(self._dtype, 0))
        stream.seek(self._size(count))
        for rows in filter(len, pieces):
            stream.write(widened(rows, self._dtype).view(np.uint8).data)
            count += len(rows)
            last_episode = int(rows["episode"][-1])
        stream.seek(0)
        stream.write(header(self._dtype, count))
        stream.flush()
        self._rows = count
        self.last_episode = last_episode

    def catch_up_if_due(self) -> None:
        """A write costs a fast run's iteration a tenth of its time."""
        if time.monotonic() >= self._due_at:
            self.catch_up()

    def catch_up(self, *, sync: bool = False) -> None:
        """Log the episodes that have ended since. `sync` waits until all are on the disk."""
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_WRITES
        pieces = self._log.after(self.last_episode)
        if not pieces and not sync:
            return
        if not self.file.exists() or self.file.stat().st_size < self._size(self._rows):
            with self.written_anew([]):  # Somebody has deleted it.
                return
        if not set(logged_names(self._log.dtype)) <= set(logged_names(self._dtype)):
            with self.written_anew([Earlier(StoredEpisodes(self.file), sys.maxsize)]):  # With the new field.
                return
        with open(self.file, "r+b") as stream:
            self._append(stream, pieces)
            if sync:
                os.fsync(stream.fileno())

"""A run's folder: config.toml, metrics.csv and checkpoint.h5."""

import csv
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import tomli_w

from fastrl._base.atomic import PARTIAL_SUFFIX, replacing
from fastrl._base.treefile import FilePath, Tree, read_tree, write_tree
from fastrl.storage.checkpoints import CHECKPOINT_NAME, interpreting
from fastrl.storage.history import History

_LOCK_NAME = ".lock"


def _as_toml(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_toml(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _as_toml(value.tolist())
    if isinstance(value, list | tuple):
        return [_as_toml(item) for item in value]
    if value is None:
        return "none"
    return value if isinstance(value, bool | int | float) else str(value)


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def _csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    lines = []
    for row in rows:
        # The writer quotes only the line breaks of its own terminator, so it keeps the default that has both.
        csv.writer(text := io.StringIO()).writerow("" if _is_nan(cell) else cell for cell in row)
        lines.append(text.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines).encode()


class RunFolder:
    """Holds a folder for one run. It must be new, empty, or an earlier stage of this same run."""

    def __init__(self, path: FilePath, checkpoint: Tree, config: Mapping[str, Any], history: History) -> None:
        self._path, self._history = Path(path), history
        self._columns: list[str] = []
        if self._path.is_file():
            raise ValueError(f"out must be a folder, but {path} is a file")
        self._refuse_foreign(checkpoint)  # Before a lock file is left in somebody's folder.
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._path / _LOCK_NAME)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"another run is writing to {path}") from None
        try:
            self._refuse_foreign(checkpoint)
            for leftover in self._path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            self.save(checkpoint)
            with replacing(self._path / "config.toml") as stream:
                tomli_w.dump(_as_toml(config), stream)
            self._rewrite_metrics()
        except BaseException:
            self._lock.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _refuse_foreign(self, checkpoint: Tree) -> None:
        if not any(not entry.name.startswith(".") for entry in self._path.glob("*")):
            return
        file = self._path / CHECKPOINT_NAME
        if not file.exists():
            raise ValueError(f"the folder {self._path} is not empty; choose another one")
        stored = read_tree(file, ["agent"], ["algorithm", "settings", "environment", "history"])
        with interpreting(file):
            ours, theirs = (
                (t["algorithm"], t["settings"]["seed"], t["environment"]["id"]) for t in (checkpoint, stored)
            )
            same_run = ours == theirs and self._history.continues(History.from_tree(stored["history"]))
        if not same_run:
            raise ValueError(
                f"the folder {self._path} holds another run, or a later stage of this one; choose another folder,"
                f" or continue that run with `fastrl resume {self._path}` or fastrl.load"
            )

    def _rewrite_metrics(self) -> None:
        # From the history, which drops any rows that an interrupted run logged after its last checkpoint.
        self._columns = list(self._history[0]) if self._history else []
        with replacing(self._path / "metrics.csv") as stream:
            if self._columns:
                stream.write(_csv_bytes([self._columns]) + _csv_bytes(row.values() for row in self._history))

    def log_latest(self) -> None:
        row = self._history[-1]
        if list(row) != self._columns:
            self._rewrite_metrics()
            return
        with open(self._path / "metrics.csv", "ab") as stream:
            stream.write(_csv_bytes([row.values()]))

    def save(self, checkpoint: Tree) -> None:
        write_tree(self._path / CHECKPOINT_NAME, "agent", checkpoint)

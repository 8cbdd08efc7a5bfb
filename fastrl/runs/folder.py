"""A run's folder: who may write to it, and what is written when."""

import contextlib
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from fastrl._base.atomic import PARTIAL_SUFFIX
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree, read_tree, write_tree
from fastrl.runs import numbered_checkpoints
from fastrl.runs.config import CONFIG_NAME, Config, config_of, write_config
from fastrl.runs.lock import LOCK_NAME, holding
from fastrl.runs.metrics_file import CsvLog
from fastrl.runs.tensorboard_log import TensorBoardLog, require_tensorboard
from fastrl.storage.checkpoints import CHECKPOINT_NAME, interpreting
from fastrl.storage.environments import is_same_task
from fastrl.storage.history import History

BEST_NAME = "best.h5"
_SECONDS_AFTER_REFUSAL = 30  # A write that is refused has first waited, which no run should do at every iteration.


def is_unused(folder: Path) -> bool:
    if folder.is_file():
        raise ValueError(f"out must be a folder, but {folder} is a file")
    return all(entry.name.startswith(".") for entry in folder.glob("*"))


def _have_one_origin(first: Tree, second: Tree) -> bool:
    alike = (first["algorithm"], first["settings"]["seed"]) == (second["algorithm"], second["settings"]["seed"])
    return alike and is_same_task(first["environment"], second["environment"])


def refuse_foreign(folder: Path, checkpoint: Tree, history: History) -> None:
    """Unless the folder is new, empty, or an earlier stage of the run that has this checkpoint and history."""
    if is_unused(folder):
        return
    file = folder / CHECKPOINT_NAME
    if not file.exists():
        raise ValueError(f"the folder {folder} is not empty; choose another one")
    stored = read_tree(file, ["agent"], ["algorithm", "settings", "environment", "history"])
    with interpreting(file):
        earlier = History.from_tree(stored["history"])
        same_run = _have_one_origin(checkpoint, stored) and history.continues(earlier)
    if not same_run:
        raise ValueError(
            f"the folder {folder} holds another run, a later stage of this one, or one with other env_kwargs;"
            f" choose another folder, or continue that run with `fastrl resume {folder}` or fastrl.load"
        )


def stamp(file: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Visit(NamedTuple):
    """How a run left its folder."""

    path: Path
    config: Config
    steps: int
    rows: int
    best_steps: int | None
    stamps: dict[Path, tuple[int, int, int] | None]
    logs: list[CsvLog | TensorBoardLog]


# By the id of a living history. With these, `learn(out=...)` in a loop does not write every log anew each time.
_last_visits: dict[int, _Visit] = {}


class RunFolder:
    """Holds a folder for one run. It must be new, empty, or an earlier stage of this same run."""

    def __init__(self, path: FilePath, checkpoint_now: Callable[[], Tree], history: History) -> None:
        self._path = full_path(path, "out")
        self._checkpoint_now = checkpoint_now
        self._history = history
        checkpoint = checkpoint_now()
        self._settings = checkpoint["settings"]
        self._environment = checkpoint["environment"]
        self._config = config_of(checkpoint)
        self._steps = self._saved_steps = checkpoint["counters"]["steps"]
        self._rows = len(history)
        self._best_steps = checkpoint["best"]["steps"] if checkpoint.get("best") else None
        self._unwritten_best: Tree | None = None
        self._held_files: set[str] = set()
        self._logs_due_at = 0.0
        self._saved_at = time.monotonic()
        if self._settings["tensorboard"]:
            require_tensorboard()
        if not (self._path / LOCK_NAME).exists():
            refuse_foreign(self._path, checkpoint, history)  # Before a lock file is left in somebody's folder.
        with contextlib.ExitStack() as stack:
            stack.enter_context(holding(self._path))
            self._logs = self._logs_as_left() or self._write_anew(checkpoint)
            self._lock = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if error_type is None:
                self._note_visit()

    def _note_visit(self) -> None:
        files = [self._path / name for name in (CHECKPOINT_NAME, CONFIG_NAME, BEST_NAME)]
        stamps = {file: stamp(file) for file in files + [log.file for log in self._logs]}
        key = id(self._history)
        if key not in _last_visits:
            weakref.finalize(self._history, _last_visits.pop, key)
        _last_visits[key] = _Visit(
            self._path, self._config, self._saved_steps, self._rows, self._best_steps, stamps, self._logs
        )

    def _logs_as_left(self) -> list[CsvLog | TensorBoardLog] | None:
        """Those of the run's last visit, if neither the run nor its files have changed since."""
        visit = _last_visits.get(id(self._history))
        if visit is None or visit.path != self._path or visit.config != self._config:
            return None
        if visit.steps != self._steps or visit.rows != self._rows or visit.best_steps != self._best_steps:
            return None
        return visit.logs if all(stamp(file) == left for file, left in visit.stamps.items()) else None

    def _write_anew(self, checkpoint: Tree) -> list[CsvLog | TensorBoardLog]:
        refuse_foreign(self._path, checkpoint, self._history)
        for folder in (self._path, self._path / numbered_checkpoints.FOLDER_NAME):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self._save(checkpoint, numbered=False)
        write_config(self._path, self._config)
        self._write_best(checkpoint.get("best"))
        logs: list[CsvLog | TensorBoardLog] = [CsvLog(self._path, self._history)]
        if self._settings["tensorboard"]:
            logs.append(TensorBoardLog(self._path, self._history))
        return logs

    def record_iteration(self, best: Tree | None) -> None:
        """Log the history's new rows, and write whichever files are due."""
        before = self._steps
        self._steps = self._history[-1]["steps"]
        self._rows = len(self._history)
        if time.monotonic() >= self._logs_due_at:
            self._update_logs()
        if best and best["steps"] > before:
            self._unwritten_best = best
            self._update_best()
        every = self._settings["checkpoint_every"]
        with self._unless_held():
            if every and self._steps // every > before // every:
                self._save(self._checkpoint_now(), numbered=True)
            elif time.monotonic() - self._saved_at >= self._settings["checkpoint_seconds"]:
                self._update_checkpoint()

    def save(self) -> None:
        """Bring every file up to date, as `learn` ends."""
        try:
            self._update_checkpoint()
        except PermissionError as error:
            spare = numbered_checkpoints.save_numbered(self._path, self._checkpoint_now(), keep=None)
            error.strerror = f"the run is saved as {spare}, but not in its usual place: {error.strerror}"
            raise
        if self._held_files:
            self._update_logs()
            self._update_best()

    @contextlib.contextmanager
    def _unless_held(self) -> Iterator[None]:
        """On Windows, a spreadsheet or a viewer keeps others from writing its file. That must not end the run."""
        try:
            yield
        except PermissionError as error:
            self._logs_due_at = time.monotonic() + _SECONDS_AFTER_REFUSAL
            if error.filename not in self._held_files:
                self._held_files.add(error.filename)
                message = f"cannot write {error.filename}; the run goes on, and catches up once no program has it open"
                warnings.warn(message, stacklevel=2)

    def _update_logs(self) -> None:
        for log in self._logs:
            with self._unless_held():
                log.catch_up(self._history)

    def _update_best(self) -> None:
        with self._unless_held():
            self._write_best(self._unwritten_best)
            self._unwritten_best = None

    def _update_checkpoint(self) -> None:
        if self._steps != self._saved_steps:
            numbered = self._settings["keep_checkpoints"] and not self._settings["checkpoint_every"]
            self._save(self._checkpoint_now(), bool(numbered))

    def _save(self, checkpoint: Tree, numbered: bool) -> None:
        if numbered:  # First, so that a run that is killed in between comes to this step again.
            numbered_checkpoints.save_numbered(self._path, checkpoint, self._settings["keep_checkpoints"])
        try:
            write_tree(self._path / CHECKPOINT_NAME, "agent", checkpoint)
        finally:
            self._saved_at = time.monotonic()  # Also the next try waits its turn.
        self._saved_steps = checkpoint["counters"]["steps"]

    def _write_best(self, best: Tree | None) -> None:
        if best:
            write_tree(self._path / BEST_NAME, "policy", best | {"environment": self._environment})
            self._best_steps = best["steps"]

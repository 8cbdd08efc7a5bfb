"""A run's folder: who may write to it, and what is written when.

A checkpoint includes what a callback changed or logged in that iteration. Once a run has had such a change or metric,
the checkpoint is therefore written after the callback instead of before it.

A file that another program holds, as a spreadsheet does on Windows, gets a warning and catches up later. If
checkpoint.h5 is still held at the end, the run is saved in checkpoints/, and the error names that file.
"""

import contextlib
import dataclasses
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from fastrl._base.atomic import PARTIAL_SUFFIX
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree, read_tree, write_tree
from fastrl.runs import numbered_checkpoints
from fastrl.runs.changes_file import ChangesFile
from fastrl.runs.config import CONFIG_NAME, Config, config_of, write_config
from fastrl.runs.episodes_file import Earlier, EpisodesFile
from fastrl.runs.lock import LOCK_NAME, holding
from fastrl.runs.metrics_file import CsvLog
from fastrl.runs.tensorboard_log import TensorBoardLog, require_tensorboard
from fastrl.storage.changes import Changes
from fastrl.storage.checkpoints import CHECKPOINT_NAME, interpreting
from fastrl.storage.environments import is_same_task
from fastrl.storage.episodes import EPISODES_NAME, EpisodeLog, StoredEpisodes
from fastrl.storage.history import History, shared_steps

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


class FolderSettings(Protocol):
    @property
    def checkpoint_seconds(self) -> float: ...
    @property
    def checkpoint_every(self) -> int | None: ...
    @property
    def keep_checkpoints(self) -> int | None: ...
    @property
    def tensorboard(self) -> bool: ...


class Recorded(Protocol):
    """A run, as far as its folder follows it."""

    steps: int
    best: Tree | None
    history: History
    episodes: EpisodeLog
    changes: Changes

    @property
    def settings(self) -> FolderSettings: ...


def _episodes_in(folder: Path, run: Recorded) -> Earlier | None:
    """A log agrees with the checkpoint beside it, and so with any run as far as that shares its history."""
    if not (folder / EPISODES_NAME).exists() or not (file := folder / CHECKPOINT_NAME).exists():
        return None
    stored = read_tree(file, ["agent"], ["history", "counters"])
    with interpreting(file):
        steps = shared_steps(run.history, run.steps, History.from_tree(stored["history"]), stored["counters"]["steps"])
    return Earlier(StoredEpisodes(folder / EPISODES_NAME), steps)


class _Stage(NamedTuple):
    """Differs whenever a checkpoint would."""

    steps: int
    last_row: bytes
    changes: int

    @classmethod
    def of(cls, run: Recorded) -> "_Stage":
        return cls(run.steps, run.history.table(-1).tobytes(), len(run.changes.lines))


@dataclasses.dataclass
class _Logs:
    metrics: CsvLog
    episodes: EpisodesFile
    changes: ChangesFile
    tensorboard: TensorBoardLog | None


class _Visit(NamedTuple):
    """How a run left its folder."""

    path: Path
    config: Config
    stage: _Stage
    best_steps: int | None
    stamps: dict[Path, tuple[int, int, int] | None]
    logs: _Logs


# By the id of a living history. With these, `learn(out=...)` in a loop does not write every log anew each time.
_last_visits: dict[int, _Visit] = {}


class RunFolder:
    """Holds a folder for one run. It must be new, empty, or an earlier stage of this same run."""

    def __init__(self, path: FilePath, checkpoint_now: Callable[[], Tree], run: Recorded) -> None:
        self._path = full_path(path, "out")
        self._checkpoint_now = checkpoint_now
        self._run = run
        self._history = run.history
        checkpoint = checkpoint_now()
        self._environment = checkpoint["environment"]
        self._config = config_of(checkpoint)
        self._steps = run.steps
        self._saved = _Stage.of(run)
        self._numbered: _Stage | None = None
        self._best_steps = checkpoint["best"]["steps"] if checkpoint.get("best") else None
        self._unwritten_best: Tree | None = None
        self._held_files: set[str] = set()
        self._logs_due_at = 0.0
        self._saved_at = time.monotonic()
        if run.settings.tensorboard:
            require_tensorboard()
        if not (self._path / LOCK_NAME).exists():
            refuse_foreign(self._path, checkpoint, run.history)  # Before a lock file is left in somebody's folder.
        with contextlib.ExitStack() as stack:
            stack.enter_context(holding(self._path))
            if logs := self._logs_as_left():
                self._logs = logs
            else:
                refuse_foreign(self._path, checkpoint, run.history)
                self._write_anew(checkpoint)
            self._lock = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if error_type is None:
                self._note_visit()

    def _note_visit(self) -> None:
        files = [self._path / name for name in (CHECKPOINT_NAME, CONFIG_NAME, BEST_NAME)]
        stamps = {file: stamp(file) for file in files + [log.file for log in vars(self._logs).values() if log]}
        key = id(self._history)
        if key not in _last_visits:
            weakref.finalize(self._history, _last_visits.pop, key)
        _last_visits[key] = _Visit(self._path, self._config, self._saved, self._best_steps, stamps, self._logs)

    def _logs_as_left(self) -> _Logs | None:
        """Those of the run's last visit, if the run has not trained since and its files have not changed."""
        visit = _last_visits.get(id(self._history))
        if visit is None or visit.path != self._path:
            return None
        if visit.stage.steps != self._steps or visit.best_steps != self._best_steps:
            return None
        if any(stamp(file) != left for file, left in visit.stamps.items()):
            return None
        if visit.config != self._config and visit.stage == self._saved:  # As when `learn` has settled total_steps.
            return None
        self._config = visit.config
        self._saved = visit.stage
        return visit.logs

    def _earlier_episodes(self) -> list[Earlier]:
        """The folder's own log, and that of the folder that the run comes from."""
        found = [_episodes_in(self._path, self._run)]
        if (origin := self._run.episodes.folder) not in (None, self._path):
            try:
                found.append(_episodes_in(origin, self._run))
            except (FileFormatError, OSError) as error:
                warnings.warn(f"the run's earlier episodes stay out of its new log: {error}", stacklevel=2)
        return [earlier for earlier in found if earlier]

    def _write_anew(self, checkpoint: Tree) -> None:
        run = self._run
        sources = self._earlier_episodes()
        for folder in (self._path, self._path / numbered_checkpoints.FOLDER_NAME):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        episodes = EpisodesFile(self._path, run.episodes)
        with episodes.written_anew(sources):  # Without a checkpoint, the folder would be nobody's.
            self._write_checkpoint(checkpoint)
        run.episodes.folder = self._path
        self._write_config(config_of(checkpoint))
        self._write_best(checkpoint.get("best"))
        tensorboard = TensorBoardLog(self._path, run.history) if run.settings.tensorboard else None
        self._logs = _Logs(CsvLog(self._path, run.history), episodes, ChangesFile(self._path, run.changes), tensorboard)

    @property
    def episodes_written(self) -> int:
        return self._logs.episodes.last_episode

    def record_iteration(self) -> None:
        """Log the history's new rows, and write the best policy and a numbered checkpoint if they are due."""
        before = self._steps
        self._steps = self._run.steps
        if time.monotonic() >= self._logs_due_at:
            self._update_logs()
        best = self._run.best
        if best and best["steps"] > before:
            self._unwritten_best = best
            self._update_best()
        every = self._run.settings.checkpoint_every
        if every and self._steps // every > before // every:
            with self._unless_held():
                self._save_numbered(self._checkpoint_now())

    def save_if_due(self) -> None:
        """Also if the run has changed since a checkpoint of this same step."""
        has_step = self._run.steps in (self._saved.steps, self._numbered and self._numbered.steps)
        if has_step or time.monotonic() - self._saved_at >= self._run.settings.checkpoint_seconds:
            with self._unless_held():
                self._update_checkpoint()

    def record_callback(self) -> None:
        """Log whatever it has added or changed."""
        self._follow_loaded_state()
        if time.monotonic() >= self._logs_due_at:
            self._update_logs()
        self.save_if_due()

    def _follow_loaded_state(self) -> None:
        """A callback may set the run back with `load_state_dict`."""
        if self._run.history is not self._history:
            self._history = self._run.history
            self._steps = self._run.steps
            self._write_anew(self._checkpoint_now())

    def save(self) -> None:
        """Bring every file up to date, as `learn` ends."""
        self._follow_loaded_state()
        try:
            self._update_checkpoint()
        except PermissionError as error:
            spare = numbered_checkpoints.save_numbered(self._path, self._checkpoint_now(), keep=None)
            error.strerror = f"the run is saved as {spare}, but not in its usual place: {error.strerror}"
            raise
        self._update_logs()
        with self._unless_held():
            self._logs.episodes.catch_up()
        self._update_best()
        self._run.episodes.trim(self.episodes_written)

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
        logs = self._logs
        with self._unless_held():
            logs.metrics.catch_up(self._history)
        with self._unless_held():
            logs.episodes.catch_up_if_due()
        with self._unless_held():
            logs.changes.catch_up()
        if self._run.settings.tensorboard:
            with self._unless_held():
                logs.tensorboard = logs.tensorboard or TensorBoardLog(self._path, self._history)
                logs.tensorboard.catch_up(self._history)

    def _update_best(self) -> None:
        with self._unless_held():
            self._write_best(self._unwritten_best)
            self._unwritten_best = None

    def _update_checkpoint(self) -> None:
        stage = _Stage.of(self._run)
        if stage == self._saved:
            return
        settings = self._run.settings
        checkpoint = self._checkpoint_now()
        is_numbered = self._numbered and self._numbered.steps == stage.steps
        follows_time = settings.keep_checkpoints and not settings.checkpoint_every
        # First, so that a run that is killed in between comes to this step again.
        if (is_numbered or follows_time) and stage != self._numbered:
            self._save_numbered(checkpoint)
        with self._unless_held():
            self._logs.episodes.catch_up(sync=True)  # No checkpoint holds them.
        self._write_checkpoint(checkpoint)
        if (config := config_of(checkpoint)) != self._config:
            with self._unless_held():
                self._write_config(config)

    def _save_numbered(self, checkpoint: Tree) -> None:
        numbered_checkpoints.save_numbered(self._path, checkpoint, self._run.settings.keep_checkpoints)
        self._numbered = _Stage.of(self._run)

    def _write_checkpoint(self, checkpoint: Tree) -> None:
        try:
            write_tree(self._path / CHECKPOINT_NAME, "agent", checkpoint)
        finally:
            self._saved_at = time.monotonic()  # Also the next try waits its turn.
        self._saved = _Stage.of(self._run)

    def _write_config(self, config: Config) -> None:
        write_config(self._path, config)
        self._config = config

    def _write_best(self, best: Tree | None) -> None:
        if best:
            write_tree(self._path / BEST_NAME, "policy", best | {"environment": self._environment})
            self._best_steps = best["steps"]

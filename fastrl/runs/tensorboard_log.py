"""The metrics as a TensorBoard event file, written without TensorFlow."""

import contextlib
import io
import math
import re
import time
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fastrl._base.atomic import replacing
from fastrl._base.extras import import_extra
from fastrl.storage.history import History, Metrics

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.fastrl")


def require_tensorboard() -> tuple[ModuleType, type]:
    """TensorBoard's messages and its framing. Its own file writers would import TensorFlow."""
    names = ("tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer")
    messages, records = (import_extra(name, "tensorboard", "a TensorBoard log") for name in names)
    return messages, records.RecordWriter


class TensorBoardLog:
    """Starts from the history, like metrics.csv, so a resumed run has each step once."""

    def __init__(self, folder: Path, history: History) -> None:
        self._messages, self._record_writer = require_tensorboard()
        self._note_written(history)
        now = time.time()
        earlier = {int(match[1]): path for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}
        # A running TensorBoard moves on to a later name, and forgets what it had read at the session's start.
        self.file = folder / f"events.out.tfevents.{max(int(now), max(earlier, default=0) + 1)}.fastrl"
        began = now - (history[-1]["seconds"] if history else 0)
        event = self._messages.Event
        opening = [
            event(wall_time=began, file_version="brain.Event:2"),
            event(wall_time=began, session_log={"status": self._messages.SessionLog.START}),
        ]
        with replacing(self.file) as stream:
            stream.write(self._framed(opening))
            stream.write(self._framed(self._scalars(row, began + row["seconds"]) for row in history))
        for path in earlier.values():
            with contextlib.suppress(PermissionError):  # On Windows, a running TensorBoard has it open.
                path.unlink(missing_ok=True)

    def _scalars(self, row: Metrics, wall_time: float) -> "Event":
        values = [{"tag": name, "simple_value": x} for name, x in row.items() if name != "steps" and not math.isnan(x)]
        return self._messages.Event(wall_time=wall_time, step=row["steps"], summary={"value": values})

    def _framed(self, events: Iterable["Event"]) -> bytes:
        writer = self._record_writer(buffer := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        return buffer.getvalue()

    def _note_written(self, history: History) -> None:
        self._rows = len(history)
        self._last_row = history[-1] if history else {}

    def _amendment(self, history: History) -> list[Metrics]:
        """What was added to the last row that is logged, as a row of its own."""
        row = history[self._rows - 1] if self._rows else {}
        added = {name: x for name, x in row.items() if not math.isnan(x) and x != self._last_row.get(name)}
        return [added | {"steps": row["steps"]}] if added else []

    def catch_up(self, history: History) -> None:
        """Log what the history has gained."""
        now = time.time()
        events = [self._scalars(row, now) for row in self._amendment(history)]
        rows = history[self._rows :]
        events += [self._scalars(row, now - rows[-1]["seconds"] + row["seconds"]) for row in rows]
        if events:
            with open(self.file, "ab") as stream:
                stream.write(self._framed(events))
        self._note_written(history)

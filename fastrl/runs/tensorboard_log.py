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
        self._rows = len(history)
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

    def catch_up(self, history: History) -> None:
        """Log the rows that the history has gained."""
        began = time.time() - history[-1]["seconds"]
        with open(self.file, "ab") as stream:
            stream.write(self._framed(self._scalars(row, began + row["seconds"]) for row in history[self._rows :]))
        self._rows = len(history)

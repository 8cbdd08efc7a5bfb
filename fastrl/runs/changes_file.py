"""changes.jsonl: a line for each setting that was changed after the run had begun. Without any, there is no file."""

from pathlib import Path

from fastrl._base.atomic import replacing
from fastrl.storage.changes import Changes

CHANGES_NAME = "changes.jsonl"


class ChangesFile:
    """Starts from the run's record, which drops what an interrupted run changed after its last checkpoint."""

    def __init__(self, folder: Path, changes: Changes) -> None:
        self.file = folder / CHANGES_NAME
        self._changes = changes
        self._written = len(changes.lines)
        if not changes.lines:
            self.file.unlink(missing_ok=True)
            return
        with replacing(self.file) as stream:
            stream.write(changes.lines)

    def catch_up(self) -> None:
        if new := self._changes.lines[self._written :]:
            with open(self.file, "ab") as stream:
                stream.write(new)
            self._written += len(new)

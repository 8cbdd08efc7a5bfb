"""checkpoints/step-N.h5: earlier stages of a run, of which the highest steps are kept."""

import contextlib
import re
from pathlib import Path

from fastrl._base.treefile import Tree, write_tree

FOLDER_NAME = "checkpoints"
_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.h5")


def save_numbered(run: Path, checkpoint: Tree, keep: int | None) -> Path:
    folder = run / FOLDER_NAME
    steps = checkpoint["counters"]["steps"]
    file = folder / f"step-{steps}.h5"
    write_tree(file, "agent", checkpoint)
    if keep is None:
        return file
    # Copying a folder changes modification times, so only names count.
    found = {int(match[1]): path for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}
    # A run that was set back must not lose its new checkpoints to those that it wrote before.
    reached = sorted(step for step, path in found.items() if step <= steps and path.is_file())
    for step in reached[:-keep]:
        with contextlib.suppress(PermissionError):  # Windows keeps an open file. The next pruning takes it.
            found[step].unlink(missing_ok=True)
    return file

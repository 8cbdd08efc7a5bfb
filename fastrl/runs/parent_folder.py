"""The folder that holds several seeds of one run, and their shared config."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fastrl._base.atomic import replacing
from fastrl.runs.config import CONFIG_NAME, Config, write_config
from fastrl.runs.folder import is_unused, stamp
from fastrl.runs.lock import holding
from fastrl.runs.seed_folders import seed_folders
from fastrl.storage.checkpoints import CHECKPOINT_NAME


def _checkpoint_stamps(parent: Path) -> list[object]:
    return [found for folder in seed_folders(parent).values() if (found := stamp(folder / CHECKPOINT_NAME))]


@contextlib.contextmanager
def holding_seeds(parent: Path, config: Config, is_new: bool) -> Iterator[None]:
    """Holds it while the seeds train under `config`. If they all refuse, the config is put back as it was."""
    with holding(parent):
        if is_new and not is_unused(parent):
            raise ValueError(f"another run has just been written to {parent}")
        for folder in seed_folders(parent).values():
            with holding(folder):  # Somebody may be resuming one seed alone.
                pass
        file = parent / CONFIG_NAME
        earlier = None if is_new else file.read_bytes()
        stamps = _checkpoint_stamps(parent)
        write_config(parent, config)
        yield
        if _checkpoint_stamps(parent) != stamps:
            return
        if earlier is None:
            file.unlink()
        else:
            with replacing(file) as stream:
                stream.write(earlier)

"""Reads demonstrations in whichever layout a file has."""

import math
import os
import reprlib
from pathlib import Path

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import FilePath, Tree, plain_datasets, read_tree
from fastrl.storage.archives import Hdf5Archive, opened_archive, require_room
from fastrl.storage.checkpoints import interpreting
from fastrl.storage.demonstrations.layouts import EVERYTHING, Wanted, read_layout
from fastrl.storage.demonstrations.steps import FILE_KIND, Demonstrations, demonstrations_from_tree, whole_lengths

MAX_MINARI_EPISODES = 1_000_000
_MINARI_FILE = "main_data.hdf5"


def _file_in(folder: Path) -> Path:
    for data in (folder / "data", folder):
        if (data / _MINARI_FILE).exists():
            return data / _MINARI_FILE
        if (data / "metadata.json").exists():
            raise FileFormatError(
                f"cannot read {folder}: it has no {_MINARI_FILE}, and fastrl reads only Minari's data_format 'hdf5'"
            )
    raise FileFormatError(
        f"cannot read {folder}: it is a folder, but not a Minari dataset with data/{_MINARI_FILE};"
        " `fastrl record` makes demonstrations from a run folder"
    )


def _read_own(path: Path, wanted: Wanted, row_bytes: int) -> Tree:
    stored = read_tree(path, [FILE_KIND], ["timesteps"], rows=min(wanted.episodes, wanted.steps))
    with interpreting(path):
        lengths = wanted.of(whole_lengths("timesteps", stored["timesteps"], path.stat().st_size))
    rows = int(lengths.sum())
    try:
        require_room(rows * row_bytes)
    except FileFormatError as error:
        raise FileFormatError(f"cannot read {path}: {error}") from None
    return read_tree(path, [FILE_KIND], rows=rows) | {"timesteps": lengths}


def load_demonstrations(
    path: FilePath, *, max_steps: int | None = None, max_episodes: int | None = None
) -> Demonstrations:
    """The demonstrations in a file or a Minari folder, or only the leading ones. Nothing is ever unpickled.

    The layout is recognised by content: fastrl's, hgail's, stable-baselines', openai/imitation's,
    HumanCompatibleAI/imitation's or Minari's. `max_steps` may cut the last episode.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file of demonstrations, got {reprlib.repr(path)}")
    limits = {"max_steps": max_steps, "max_episodes": max_episodes}
    counts = (EVERYTHING if value is None else checks.integer(name, value, 1) for name, value in limits.items())
    wanted = Wanted(*(min(count, EVERYTHING) for count in counts))
    file = _file_in(Path(path)) if Path(path).is_dir() else Path(path)
    tree = None
    with opened_archive(file, MAX_MINARI_EPISODES) as archive:
        if isinstance(archive, Hdf5Archive) and "fastrl_format_version" in archive.file.attrs:
            arrays = [array for name, array in plain_datasets(archive.file).items() if name != "timesteps"]
            row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        else:
            tree = read_layout(archive, wanted)
    tree = tree or _read_own(file, wanted, row_bytes)
    with interpreting(file):
        return demonstrations_from_tree(tree)

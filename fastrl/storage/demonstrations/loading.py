"""Reads demonstrations in whichever layout a file has."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree, plain_datasets, read_tree
from fastrl.storage.archives import Hdf5Archive, opened_archive, require_room
from fastrl.storage.checkpoints import interpreting
from fastrl.storage.demonstrations import minari_datasets
from fastrl.storage.demonstrations.layouts import read_layout
from fastrl.storage.demonstrations.steps import (
    EPISODE_ENDS,
    FILE_KIND,
    Demonstrations,
    demonstrations_from_tree,
    leading,
    whole_lengths,
)
from fastrl.storage.demonstrations.wanted import EVERYTHING, Wanted

if TYPE_CHECKING:
    from minari import MinariDataset

MAX_MINARI_EPISODES = 1_000_000


def _read_own(path: Path, wanted: Wanted, row_bytes: int) -> Tree:
    stored = read_tree(path, [FILE_KIND], ["timesteps"], rows=min(wanted.episodes, wanted.steps))
    with interpreting(path):
        whole = whole_lengths("timesteps", stored["timesteps"], path.stat().st_size)
    lengths = wanted.of(whole)
    is_cut = bool(lengths[-1] < whole[len(lengths) - 1])
    rows = int(lengths.sum())
    try:
        require_room(rows * row_bytes)
    except FileFormatError as error:
        raise FileFormatError(f"cannot read {path}: {error}") from None
    tree = read_tree(path, [FILE_KIND], rows=rows + is_cut)
    with interpreting(path):
        return leading(tree, lengths, is_cut)


def _read_file(file: Path, wanted: Wanted) -> Tree:
    with opened_archive(file, MAX_MINARI_EPISODES) as archive:
        if not isinstance(archive, Hdf5Archive):
            return read_layout(archive, wanted)
        is_own = "fastrl_format_version" in archive.file.attrs
        if is_own:
            datasets = plain_datasets(archive.file).items()
            arrays = [
                array for name, array in datasets if name != "timesteps" and not name.startswith(f"{EPISODE_ENDS}/")
            ]
            row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        elif "episode_0" not in (names := archive.names()) or "actions" in names:
            return read_layout(archive, wanted)
        elif minari_datasets.holds_plain_arrays(archive):
            return minari_datasets.read_plain_arrays(archive, wanted)
        elif file.name != minari_datasets.HDF5_NAME:
            raise FileFormatError("it holds JPEG or text, which only Minari reads; give the dataset's folder")
        else:
            minari_datasets.check_episodes(archive, wanted)
    return _read_own(file, wanted, row_bytes) if is_own else minari_datasets.read_through_minari(file.parent, wanted)


def _read_path(path: Path, wanted: Wanted) -> Tree:
    if not path.is_dir():
        return _read_file(path, wanted)
    data = minari_datasets.data_folder(path)
    if (data / minari_datasets.HDF5_NAME).exists():
        return _read_file(data / minari_datasets.HDF5_NAME, wanted)
    return minari_datasets.read_through_minari(data, wanted)


def load_demonstrations(
    path: "FilePath | MinariDataset", *, max_steps: int | None = None, max_episodes: int | None = None
) -> Demonstrations:
    """The demonstrations in a file or a Minari dataset, or only the leading ones. Nothing is ever unpickled.

    A file's layout is recognised by content. A Minari dataset is a folder, the id of a local one, or an object.
    `max_steps` may cut the last episode.
    """
    limits = {"max_steps": max_steps, "max_episodes": max_episodes}
    counts = (EVERYTHING if value is None else checks.integer(name, value, 1) for name, value in limits.items())
    wanted = Wanted(*(min(count, EVERYTHING) for count in counts))
    if minari_datasets.is_dataset(path):
        tree = minari_datasets.read_dataset(path, wanted)
        source = Path(path.storage.data_path)
    else:
        source = minari_datasets.folder_of_id(str(path)) if minari_datasets.is_id(path) else full_path(path)
        tree = _read_path(source, wanted)
    with interpreting(source):
        return demonstrations_from_tree(tree)

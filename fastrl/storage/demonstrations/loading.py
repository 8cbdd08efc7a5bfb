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

    These layouts are read, with optional keys in brackets:

    - fastrl, sisl/hgail and D4RL: `observations`, `actions`, (`timesteps`). Other arrays with a row for each step
      become extras.
    - stable-baselines: `obs`, `actions`, `episode_starts`, (`rewards`). Images that are stored as paths are not read.
    - openai/baselines: `obs`, `acs`, (`rews`, `ep_rets`, `lens`), with a row for each episode or for each step.
      Episodes of uneven length must be padded, since NumPy would pickle them.
    - openai/imitation: `obs_B_T_Do`, `a_B_T_Da`, `len_B`, (`r_B_T`). The padding is dropped.
    - HumanCompatibleAI/imitation's .npz: `obs`, `acts`, `indices`, (`rews`, `terminal`). `infos` is not read.
    - Your own script, with a row for each step: `obs` or `obs_old`; `actions`, `acts` or `act`; (`rewards`, `rews`,
      `rew` or `reward`). `next_obs` or `obs_new` becomes the extra `next_observations`.

    Where a file has a row for each step, the first of the following that it has divides it into episodes. With none of
    them, it is one episode. Rewards, flags and lengths that do not fit the steps are left out with a warning.

    - The lengths, as `timesteps`, `episode_lengths`, `lengths`, `ep_lens` or `lens`.
    - `episode_starts`, as flags or as positions.
    - The end flags that `Demonstrations` lists, and any change of `episode_id`, `episode_ids` or `episode_index`.
      Without an id or a flag for time-outs, an episode also ends where a row's next observation is not the next row's
      observation. That rule is not used if it would end most rows, as in a shuffled file.

    A Minari dataset of plain arrays in HDF5 loads without Minari, even from its `main_data.hdf5` alone. JPEG, text,
    Arrow, Parquet and ids need the `minari` extra. Nothing is downloaded, and a file or folder wins over an id of the
    same name. A `MinariDataset` keeps its choice of episodes. Text observations are left out with a warning, and text
    actions are refused. So is a dataset whose metadata lacks its spaces, since Minari would import its environment to
    find them.

    Only the rows asked for are read, besides the episodes' boundaries and any array in Fortran order. A file that is
    read in part is not checked against its checksums. A NaN, a cut-off file, an unknown layout or a file beyond these
    limits raises `FileFormatError`:

    - The arrays that are read may take 4 GiB, a third of the machine's memory, and 1,100 times the file's size. This is
      checked before they are allocated. What Minari decodes is counted by its declared sizes, a whole episode at a
      time.
    - An HDF5 file may have 1,000,000 entries at its top, and a group or an .npz 10,000. Observations may nest 16 levels
      deep.
    - HDF5 may use gzip or lzf, and chunks of up to 256 MiB. Links and external or virtual storage are refused.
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

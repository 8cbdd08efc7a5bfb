"""Minari's datasets. Minari reads them, except for plain arrays in HDF5, which load without it."""

import itertools
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.errors import FileFormatError, explained
from fastrl._base.extras import how_to_install, import_extra
from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree
from fastrl.envs.spaces import Observation, mapped
from fastrl.storage.archives import MAX_ENTRIES, Hdf5Archive, require_room
from fastrl.storage.demonstrations.steps import MAX_NESTING, map_parts, with_finals
from fastrl.storage.demonstrations.wanted import Wanted

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

HDF5_NAME = "main_data.hdf5"
METADATA_NAME = "metadata.json"
MAX_METADATA_BYTES = 2**28  # It lists both bounds of every pixel.
_NESTS = ("observations", "actions")
_COLUMNS = {"rewards": "rewards", "terminated": "terminations", "truncated": "truncations"}
_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
_JPEG_START = b"\xff\xd8\xff"


def is_dataset(value: object) -> TypeGuard["MinariDataset"]:
    """Whoever has one has imported Minari."""
    minari = sys.modules.get("minari")
    return minari is not None and isinstance(value, minari.MinariDataset)


def is_id(path: FilePath) -> bool:
    """Such as D4RL/door/human-v2, unless a file or a folder has that name."""
    return isinstance(path, str) and bool(_ID.fullmatch(path)) and not os.path.exists(path)


def folder_of_id(dataset_id: str) -> Path:
    try:
        storage = import_extra("minari.storage", "minari", "a Minari id")
    except ValueError as error:
        raise FileNotFoundError(f"there is no file {dataset_id}, and {error}") from None
    folder = Path(storage.get_dataset_path(dataset_id))
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{dataset_id} is neither a file nor one of Minari's local datasets, which would be in {folder};"
            f" `minari download {dataset_id}` fetches a published one"
        )
    return folder


def data_folder(folder: Path) -> Path:
    for data in (folder / "data", folder):
        if (data / HDF5_NAME).exists() or (data / METADATA_NAME).exists():
            return data
    raise FileFormatError(
        f"cannot read {folder}: it is a folder, but not a Minari dataset with data/{METADATA_NAME};"
        " `fastrl record` makes demonstrations from a run folder"
    )


def _joined(episodes: Iterable[Tree], wanted: Wanted) -> Tree:
    """From each episode's columns, of which the observations have the final one too."""
    kept: list[Tree] = []
    lengths: list[int] = []
    missing = wanted.steps
    for episode in episodes:
        if steps := min(len(_leaves(episode["actions"])[0]), missing):
            kept.append(episode)
            lengths.append(steps)
        if not (missing := missing - steps):
            break
    if not kept:
        raise FileFormatError("its episodes have no steps")

    def join(name: str, *parts: np.ndarray) -> np.ndarray:
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise FileFormatError(f"the shape of its {name} changes between episodes: {sorted(shapes)[:2]}")
        return np.concatenate([part[:steps] for part, steps in zip(parts, lengths, strict=True)])

    def finals_of(_: str, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate([part[steps : steps + 1] for part, steps in zip(parts, lengths, strict=True)])

    with explained():
        tree = {name: map_parts(join, name, *(episode[name] for episode in kept)) for name in kept[0]}
        finals = map_parts(finals_of, "observations", *(episode["observations"] for episode in kept))
    return with_finals(tree | {"timesteps": lengths}, finals)


def _episode_names(archive: Hdf5Archive) -> list[str]:
    names = [name for name in archive.names() if re.fullmatch(r"episode_[0-9]{1,18}", name)]
    return sorted(names, key=lambda name: int(name.removeprefix("episode_")))


def _part_names(archive: Hdf5Archive, name: str, seen: Iterator[int]) -> str | tuple | dict:
    """The names of a group's arrays, in the dicts and tuples that Minari stored as groups."""
    if next(seen) > MAX_ENTRIES or name.count("/") > MAX_NESTING:
        raise FileFormatError(f"its {name!r:.80} has over {MAX_ENTRIES:,} parts or {MAX_NESTING} levels")
    if (keys := archive.children(name)) is None:
        return name
    positions = [f"_index_{i}" for i in range(len(keys))]
    if set(keys) == set(positions):
        return tuple(_part_names(archive, f"{name}/{key}", seen) for key in positions)
    return {key: _part_names(archive, f"{name}/{key}", seen) for key in keys}


def _leaves(parts: Observation) -> list[Any]:
    if not isinstance(parts, tuple | dict):
        return [parts]
    return [leaf for part in (parts.values() if isinstance(parts, dict) else parts) for leaf in _leaves(part)]


def _is_plain(archive: Hdf5Archive, name: str) -> bool:
    if not archive.holds_numbers(name):
        return False
    # Pictures that all take the same number of bytes are stored as an ordinary array of those.
    shape = archive.shape(name)
    could_be_pictures = len(shape) == 2 and shape[0] > 0 and shape[1] > 100
    return not (could_be_pictures and archive.peek({name: (1, len(_JPEG_START))})[0].tobytes() == _JPEG_START)


def holds_plain_arrays(archive: Hdf5Archive) -> bool:
    """No JPEG and no text. Older datasets do not say whether they hold JPEG, so this looks."""
    names = [_part_names(archive, f"episode_0/{column}", itertools.count()) for column in _NESTS]
    return all(_is_plain(archive, name) for name in _leaves(tuple(names)))


def _plain_episodes(archive: Hdf5Archive, wanted: Wanted) -> Iterator[Tree]:
    nests = {name: _part_names(archive, f"episode_0/{name}", itertools.count()) for name in _NESTS}
    if not all(map(_leaves, nests.values())):
        raise FileFormatError("its observations and its actions must hold arrays")
    names = mapped(lambda name: name.partition("/")[2], nests) | _COLUMNS
    observed = _leaves(names["observations"])
    missing = wanted.steps
    for episode in _episode_names(archive)[: wanted.episodes]:
        steps = archive.shape(f"{episode}/{_leaves(names['actions'])[0]}")[0]
        rows = {name: steps + (name in observed) for name in _leaves(names)}
        archive.require_rows({f"{episode}/{name}": count for name, count in rows.items()}, "its actions")
        steps = min(steps, missing)
        missing -= steps
        wanted_rows = {f"{episode}/{name}": (steps + (name in observed),) for name in rows}
        arrays = dict(zip(rows, archive.read(wanted_rows), strict=True))
        yield mapped(arrays.get, names)


def read_plain_arrays(archive: Hdf5Archive, wanted: Wanted) -> Tree:
    return _joined(_plain_episodes(archive, wanted), wanted)


def check_episodes(archive: Hdf5Archive, wanted: Wanted) -> None:
    """Minari would follow links and trust sizes, so all that it is about to read is checked first."""
    missing = wanted.steps
    for episode in _episode_names(archive)[: wanted.episodes]:
        for name in _leaves(_part_names(archive, episode, itertools.count())):
            if header := archive.header(name):
                archive.spend(math.prod(header.shape) * header.dtype.itemsize)
        if (missing := missing - archive.shape(f"{episode}/rewards")[0]) <= 0:
            break


def _without_text(space: Space, given: Observation) -> Observation:
    """None where nothing but text is left."""
    if isinstance(space, spaces.Dict):
        parts = {key: _without_text(part, given[key]) for key, part in space.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    if isinstance(space, spaces.Tuple):
        return tuple(part for part in map(_without_text, space, given) if part is not None) or None
    return None if isinstance(space, spaces.Text) else np.asarray(given)


def _named_parts(space: Space, name: str) -> Iterator[tuple[str, Space]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name, space
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _named_parts(part, f"{name}[{key!r}]")


def _decoded_episodes(dataset: "MinariDataset", wanted: Wanted) -> Iterator[Tree]:
    parts = dict(_named_parts(dataset.observation_space, "observations"))
    texts = [name for name, part in parts.items() if isinstance(part, spaces.Text)]
    if len(texts) == len(parts):
        raise FileFormatError("its observations are only text, and a policy needs numbers")
    action_parts = [part for _, part in _named_parts(dataset.action_space, "actions")]
    if any(isinstance(part, spaces.Text) for part in action_parts):
        raise FileFormatError(f"its actions must be numbers, but their space is {dataset.action_space}")
    if texts:
        warnings.warn(f"the demonstrations' text is left out: {', '.join(texts)}", stacklevel=2)
    arrays = [part for part in (*parts.values(), *action_parts) if not isinstance(part, spaces.Text)]
    row_bytes = sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in arrays)
    indices = dataset.episode_indices[: wanted.episodes]
    steps = 0
    episodes: Iterator[EpisodeData] = dataset.iterate_episodes(indices)
    for about in dataset.storage.get_episode_metadata(indices):
        steps += int(about["total_steps"])
        require_room(steps * row_bytes)
        episode = next(episodes)
        observations = _without_text(dataset.observation_space, episode.observations)
        columns = {ours: getattr(episode, name) for ours, name in _COLUMNS.items()}
        yield {"observations": observations, "actions": _without_text(dataset.action_space, episode.actions), **columns}


def read_dataset(dataset: "MinariDataset", wanted: Wanted) -> Tree:
    return _joined(_decoded_episodes(dataset, wanted), wanted)


def _check_metadata(file: Path) -> None:
    if not file.is_file():
        raise FileFormatError(f"it holds JPEG or text, which only Minari reads, and Minari needs its {file}")
    if file.stat().st_size > MAX_METADATA_BYTES:
        raise FileFormatError(f"its {METADATA_NAME} is over the limit of {MAX_METADATA_BYTES:,} bytes")
    # Without them, Minari would import and make the environment that the file names.
    if not {"observation_space", "action_space"} <= json.loads(file.read_bytes()).keys():
        raise FileFormatError(
            f"its {METADATA_NAME} does not give its spaces; if you trust it, pass the result of minari.load_dataset"
        )


def read_through_minari(data: Path, wanted: Wanted) -> Tree:
    try:
        _check_metadata(data / METADATA_NAME)
        import minari

        return read_dataset(minari.MinariDataset(data), wanted)
    except ImportError as error:
        raise FileFormatError(
            f"cannot read {data}: JPEG, text, Arrow and Parquet need the minari extra: {how_to_install('minari')}"
        ) from error
    except FileFormatError as error:
        raise FileFormatError(f"cannot read {data}: {error}") from None
    except Exception as error:  # Minari, Pillow and Arrow each have their own, and Minari asserts.
        raise FileFormatError(f"cannot read {data}: Minari failed with {error!r:.300}") from error

"""How other projects lay out demonstrations. Each reader returns the entries of our own files."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import Tree
from fastrl.storage.archives import MAX_ENTRIES, Archive, Hdf5Archive
from fastrl.storage.demonstrations.steps import MAX_NESTING, map_parts, whole_lengths

EVERYTHING = 2**62
_LISTED_KEYS = 12
_END_FLAGS = ("terminals", "timeouts", "dones", "terminated", "truncated")


@dataclasses.dataclass(frozen=True)
class Wanted:
    steps: int = EVERYTHING
    episodes: int = EVERYTHING

    def of(self, lengths: np.ndarray) -> np.ndarray:
        """The lengths of the leading episodes, of which the last may be cut."""
        lengths = lengths[: self.episodes]
        kept = np.minimum(lengths, self.steps - (lengths.cumsum() - lengths))
        return kept[kept > 0]


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Keeps the message of a failed check, which would otherwise count as mere damage."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise FileFormatError(str(error)) from None


def _lengths(name: str, values: object, longest: int) -> np.ndarray:
    with explained():
        return whole_lengths(f"its {name}", values, longest)


def _require_rows(archive: Archive, expected: dict[str, int], reason: str) -> None:
    for name, rows in expected.items():
        if (found := archive.shape(name)[0]) != rows:
            raise FileFormatError(f"its {name!r:.80} has {found:,} rows, but {reason} call for {rows:,}")


def _present(archive: Archive, **names: str) -> dict[str, str]:
    """Our names with the file's, for the arrays that it has."""
    found = archive.names()
    return {ours: theirs for ours, theirs in names.items() if theirs in found}


def _leading(archive: Archive, names: dict[str, str], lengths: np.ndarray) -> Tree:
    arrays = archive.read(dict.fromkeys(names.values(), (int(lengths.sum()),)))
    return {**dict(zip(names, arrays, strict=True)), "timesteps": lengths}


def hgail(archive: Archive, wanted: Wanted) -> Tree:
    steps = archive.shape("actions")[0]
    _require_rows(archive, {"observations": steps}, "its actions")
    lengths = _lengths("actions' rows", [steps], EVERYTHING)
    if "timesteps" in archive.names():
        lengths = _lengths("timesteps", archive.read({"timesteps": ()})[0], steps)
        _require_rows(archive, {"actions": sum(lengths.tolist())}, "its timesteps, the episodes' lengths,")
    elif ends := {name: steps for name in _END_FLAGS if name in archive.names()}:
        _require_rows(archive, ends, "its actions")
        rows = min(steps, wanted.steps)
        ended = np.any([flags.reshape(rows, -1).any(axis=1) for flags in archive.read(dict.fromkeys(ends, (rows,)))], 0)
        lengths = np.diff([0, *(np.flatnonzero(ended[:-1]) + 1), rows])
    names = [name for name in archive.names() if name != "timesteps" and archive.holds_numbers(name)]
    return _leading(archive, {name: name for name in names if archive.shape(name)[0] == steps}, wanted.of(lengths))


def stable_baselines(archive: Archive, wanted: Wanted) -> Tree:
    names = _present(archive, observations="obs", actions="actions", rewards="rewards")
    steps = archive.shape("actions")[0]
    _require_rows(archive, dict.fromkeys([*names.values(), "episode_starts"], steps), "its actions")
    (flags,) = archive.read({"episode_starts": (min(steps, wanted.steps),)})
    if flags.size != len(flags) or not flags.size or not ((flags == 0) | (flags == 1)).all():
        raise FileFormatError("its episode_starts must be a flag for each of one or more steps")
    starts = np.flatnonzero(flags.ravel()[1:]) + 1
    return _leading(archive, names, wanted.of(np.diff(starts, prepend=0, append=len(flags))))


def openai_imitation(archive: Archive, wanted: Wanted) -> Tree:
    names = _present(archive, observations="obs_B_T_Do", actions="a_B_T_Da", rewards="r_B_T")
    if len(shape := archive.shape("a_B_T_Da")) < 2:
        raise FileFormatError(f"its a_B_T_Da must have axes for episodes and steps, but has the shape {shape}")
    _require_rows(archive, dict.fromkeys([*names.values(), "len_B"], shape[0]), "its actions")
    (stored,) = archive.read({"len_B": (min(shape[0], wanted.episodes),)})
    lengths = wanted.of(_lengths("len_B", stored, shape[1]))
    padded = archive.read(dict.fromkeys(names.values(), (len(lengths), int(lengths.max()))))
    valid = np.arange(lengths.max()) < lengths[:, None]
    return {**{name: array[valid] for name, array in zip(names, padded, strict=True)}, "timesteps": lengths}


def human_compatible(archive: Archive, wanted: Wanted) -> Tree:
    """Its `terminal` is also true at a time limit, and so says nothing about termination."""
    names = _present(archive, actions="acts", rewards="rews")
    steps = archive.shape("acts")[0]
    (indices,) = archive.read({"indices": ()})
    if indices.ndim != 1:
        raise FileFormatError(f"its indices must be a list of positions, but have the shape {indices.shape}")
    with np.errstate(all="ignore"):
        lengths = _lengths("indices' differences", np.diff(indices.astype(float), prepend=0, append=steps), steps)
    _require_rows(
        archive, {**dict.fromkeys(names.values(), steps), "obs": steps + len(lengths)}, "its acts and indices"
    )
    lengths = wanted.of(lengths)
    rows = int(lengths.sum())
    observations, *rest = archive.read({"obs": (rows + len(lengths) - 1,), **dict.fromkeys(names.values(), (rows,))})
    observations = np.delete(observations, (lengths + 1).cumsum()[:-1] - 1, axis=0)
    return {"observations": observations, **dict(zip(names, rest, strict=True)), "timesteps": lengths}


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


def minari(archive: Archive, wanted: Wanted) -> Tree:
    if not isinstance(archive, Hdf5Archive):
        raise FileFormatError("it has episodes as Minari names them, but is not an HDF5 file")
    names = [name for name in archive.names() if re.fullmatch(r"episode_[0-9]{1,18}", name)]
    episodes = sorted(names, key=lambda name: int(name.removeprefix("episode_")))[: wanted.episodes]
    parts = _part_names(archive, f"{episodes[0]}/observations", itertools.count())
    others = {"actions": "actions", "rewards": "rewards", "terminated": "terminations", "truncated": "truncations"}
    columns: dict[str, list[np.ndarray]] = {name: [] for name in others.values()}
    with explained():
        map_parts(lambda _, name: columns.setdefault(name.partition("/")[2], []), "its observations", parts)
    lengths = []
    missing = wanted.steps
    for episode in episodes:
        steps = archive.shape(f"{episode}/actions")[0]
        rows = {f"{episode}/{name}": steps + name.startswith("observations") for name in columns}
        _require_rows(archive, rows, "its actions")
        if steps := min(steps, missing):
            for (name, column), array in zip(columns.items(), archive.read(dict.fromkeys(rows, (steps,))), strict=True):
                if column and array.shape[1:] != column[0].shape[1:]:
                    raise FileFormatError(f"the shape of its {name!r:.80} changes in {episode}")
                column.append(array)
            lengths.append(steps)
        if not (missing := missing - steps):
            break
    if not lengths:
        raise FileFormatError("its episodes have no steps")
    joined = {name: np.concatenate(column) for name, column in columns.items()}
    observations = map_parts(lambda _, name: joined[name.partition("/")[2]], "observations", parts)
    return {"observations": observations, **{ours: joined[name] for ours, name in others.items()}, "timesteps": lengths}


LAYOUTS: dict[tuple[str, ...], Callable[[Archive, Wanted], Tree]] = {
    ("observations", "actions"): hgail,
    ("obs", "actions", "episode_starts"): stable_baselines,
    ("obs_B_T_Do", "a_B_T_Da", "len_B"): openai_imitation,
    ("obs", "acts", "indices"): human_compatible,
    ("episode_0",): minari,
}


def read_layout(archive: Archive, wanted: Wanted) -> Tree:
    names = archive.names()
    for keys, read in LAYOUTS.items():
        if set(keys) <= set(names):
            return read(archive, wanted)
    found = ", ".join(f"{name!r:.40}" for name in names[:_LISTED_KEYS]) + ", ..." * (len(names) > _LISTED_KEYS)
    known = "; or ".join(", ".join(keys) for keys in LAYOUTS)
    raise FileFormatError(
        f"its layout is unknown: it has {f'the keys {found}' if names else 'no keys'}. Known: {known}"
    )

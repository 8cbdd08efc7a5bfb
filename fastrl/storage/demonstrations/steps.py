"""An expert's steps, episode after episode."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree, write_tree
from fastrl._base.values import as_array
from fastrl.envs.spaces import Action, Observation, mapped, numeric
from fastrl.storage.demonstrations.endings import END_FLAGS, any_flag, lengths_between

FILE_KIND = "demonstrations"
MAX_NESTING = 16
# The lengths go by hgail's name, so that its tools read our files.
_STORED_NAMES = ("observations", "actions", "timesteps")
# A file's group for what has a row for each episode.
EPISODE_ENDS = "episode_ends"
# Extras that training reads: each step's true successor, and the actions that a step and its successor allowed.
SUCCESSORS = "next_observations"
MASKS = "action_masks"
NEXT_MASKS = "next_action_masks"


def map_parts(function: Callable[..., object], name: str, *nests: Observation, depth: int = 0) -> Observation:
    """`function(name, *arrays)` on each part of observations or actions, which may be dicts and tuples of arrays."""
    first = nests[0]
    if not isinstance(first, Mapping | tuple):
        return function(name, *nests)
    if not first or depth == MAX_NESTING:
        raise ValueError(f"{name} must hold arrays, at most {MAX_NESTING} levels deep")
    if isinstance(first, Mapping) and not all(isinstance(key, str) for key in first):
        raise TypeError(f"the keys of {name} must be text, got {list(first)!r:.80}")
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    parts = [map_parts(function, f"{name}[{key!r}]", *(nest[key] for nest in nests), depth=depth + 1) for key in keys]
    return dict(zip(keys, parts, strict=True)) if isinstance(first, Mapping) else tuple(parts)


def _column(name: str, values: object, steps: int | None, finite: bool = True) -> np.ndarray:
    array = numeric(name, values)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} must have a row of numbers for each step, got the shape {array.shape}")
    if steps not in (None, len(array)):
        raise ValueError(f"{name} has {len(array):,} rows, but there are {steps:,} actions")
    if finite and not (good := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise ValueError(f"{name} has a NaN or an infinity in row {good.argmin():,}")
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    array.flags.writeable = False
    return array


def _row_count(nest: Observation) -> int | None:
    """Of its first part, unchecked."""
    parts: list[object] = []
    map_parts(lambda _, part: parts.append(part), "observations", nest)
    return None if (array := as_array(parts[0])) is None or not array.ndim else len(array)


def _are_rows(actions: tuple, steps: int | None) -> bool:
    """Whether it has an action for each step, rather than an array for each part. If it could be both, it has."""
    array = as_array(actions)
    if array is None or array.shape[1:2] != (steps,):
        return array is not None
    return len(array) == steps


def _checked_actions(actions: Action, observations: Observation) -> tuple[Action, int]:
    """With the number of steps."""
    if isinstance(actions, tuple) and _are_rows(actions, _row_count(observations)):
        actions = list(actions)
    counts: list[int] = []

    def checked(name: str, part: object) -> np.ndarray:
        column = _column(name, part, counts[0] if counts else None)
        counts.append(len(column))
        return column

    return map_parts(checked, "actions", actions), counts[0]


def whole_lengths(name: str, values: object, longest: int) -> np.ndarray:
    """As int64. Some writers store them as floats, or as a column."""
    array = numeric(name, values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must hold each episode's length, got the shape {array.shape}")
    with np.errstate(all="ignore"):
        lengths = array.astype(np.int64)
    if (wrong := (lengths != array) | (lengths < 1) | (lengths > longest)).any():
        raise ValueError(
            f"{name} must be whole numbers from 1 to {longest:,}, got {array[wrong][0]} for episode {wrong.argmax():,}"
        )
    return lengths


def _shapes(name: str, nest: Observation) -> Observation:
    return map_parts(lambda _, part: part.shape[1:], name, nest)


def _final_observations(given: Observation, observations: Observation, episodes: int) -> Observation:
    """They need only be finite where they are used."""

    def checked(name: str, part: object) -> np.ndarray:
        if len(column := _column(name, part, None, finite=False)) != episodes:
            raise ValueError(f"{name} has {len(column):,} rows, but there are {episodes:,} episodes")
        return column

    finals = map_parts(checked, "final_observations", given)
    found = _shapes("final_observations", finals)
    wanted = _shapes("observations", observations)
    if found != wanted:
        raise ValueError(f"final_observations must be like the observations, {wanted} each, but are {found}")
    return finals


class Demonstrations:
    """Read-only copies of an expert's steps: a row of `observations` and of `actions` for each.

    Each is an array, or a dict or tuple of them. `lengths` divides the rows into episodes; without it they
    end where flags in `extras` say. Those are further arrays with a row for each step, such as "rewards", "terminated"
    and "truncated". `final_observations` has a row for each episode: what its last action led to.

    The flags at an episode's last step say whether it terminated. In these rules, an episode is short if it is below
    the environment's time limit or, without a limit, shorter than the longest episode. Plural names may also be
    singular.

    - With "terminated" or "terminations", that flag decides.
    - With "terminals" or "dones" and also "truncated", "truncations" or "timeouts", the first must be set and the
      second not.
    - With only "terminals" or "dones", it must be set and the episode short, since some projects set it at time limits
      too.
    - With only a flag for time-outs, it must not be set, and the episode must be short and not the last.
    - Without flags, the episode must be short and not the last. If all have one length, a warning says that they were
      probably cut.

    To fit an environment, rows may be flattened or have further axes of length 1, and Discrete values may be one-hot.
    Box actions are clipped to their bounds. That holds for each part of a Dict or a Tuple of actions, whose masks may
    be by part or flat. Any other mismatch is an error that names both shapes.

    A replay buffer also needs each step's successor. The extra "next_observations" gives those, and the rows may then
    be in any order. Otherwise `final_observations` follow the last steps. With neither, the last step of an episode
    that timed out is left out. That of an episode that terminated is kept, except with `hindsight`. With neither and no
    flag for time-outs, an episode beyond the time limit is an error, and a single episode without any flag gets a
    warning. An end flag inside an episode is an error for a replay, and GAIL ignores it with a warning. Without
    "action_masks", every action counts as allowed, with a warning if the environment forbids some.
    """

    def __init__(
        self,
        observations: Observation,
        actions: Action,
        *,
        lengths: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
        final_observations: Observation | None = None,
    ) -> None:
        self._actions, steps = _checked_actions(actions, observations)
        self._observations = map_parts(lambda name, part: _column(name, part, steps), "observations", observations)
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping) or not all(isinstance(key, str) for key in extras):
            raise TypeError(f"extras must be a dict of arrays by name, got {reprlib.repr(extras)}")
        self._extras: dict[str, Any] = {}
        for key, values in extras.items():
            if key in _STORED_NAMES or (key == EPISODE_ENDS and final_observations is not None):
                raise ValueError(f"extras cannot have the name {key!r}, which files use")
            if key in (MASKS, NEXT_MASKS) and not isinstance(self._actions, np.ndarray):
                self._extras[key] = map_parts(lambda name, part: _column(name, part, steps), key, values)
                continue
            known = key in ("rewards", "terminated", "truncated")
            column = _column(key, values, steps, finite=known)
            if known and column.size != steps:
                raise ValueError(f"{key} must have one number for each step, got the shape {column.shape}")
            self._extras[key] = column.ravel() if known else column
        if lengths is None:
            ended = any_flag(self._extras, END_FLAGS)
            lengths = [steps] if ended is None else lengths_between(ended)
        self._lengths = whole_lengths("lengths", lengths, steps)
        self._lengths.flags.writeable = False
        if self._lengths.sum() != steps:
            raise ValueError(f"lengths add up to {self._lengths.sum():,}, but there are {steps:,} actions")
        self._finals = None
        if final_observations is not None:
            self._finals = _final_observations(final_observations, self._observations, len(self._lengths))

    @property
    def observations(self) -> Observation:
        return map_parts(lambda _, part: part, "observations", self._observations)

    @property
    def final_observations(self) -> Observation | None:
        return None if self._finals is None else map_parts(lambda _, part: part, "final_observations", self._finals)

    @property
    def actions(self) -> Action:
        return mapped(np.asarray, self._actions)

    @property
    def lengths(self) -> np.ndarray:
        return self._lengths

    @property
    def extras(self) -> dict[str, Any]:
        return mapped(np.asarray, self._extras)

    @property
    def returns(self) -> np.ndarray | None:
        """Each episode's sum of extras["rewards"], if there are any."""
        if "rewards" not in self._extras:
            return None
        return np.add.reduceat(self._extras["rewards"].astype(np.float64), self._lengths.cumsum() - self._lengths)

    def save(self, path: FilePath) -> None:
        """Write a file for `fastrl.load_demonstrations`. A failure leaves any old file whole."""
        write_tree(path, FILE_KIND, demonstrations_to_tree(self))

    def __repr__(self) -> str:
        earned = "" if (returns := self.returns) is None else f", mean return {returns.mean():.6g}"
        return f"Demonstrations({len(self._lengths):,} episodes, {self._lengths.sum():,} steps{earned})"


def demonstrations_to_tree(given: Demonstrations) -> Tree:
    tree = dict(zip(_STORED_NAMES, (given.observations, given.actions, given.lengths), strict=True)) | given.extras
    return tree if given.final_observations is None else with_finals(tree, given.final_observations)


def with_finals(tree: Tree, final_observations: Observation) -> Tree:
    return tree | {EPISODE_ENDS: {"observations": final_observations}}


def _without_finals(tree: Tree) -> tuple[Tree, Observation | None]:
    """The rest, and the final observations. In an older file, an extra may have their group's name."""
    if not isinstance(ends := tree.get(EPISODE_ENDS), dict):
        return tree, None
    return {key: values for key, values in tree.items() if key != EPISODE_ENDS}, _with_tuples(ends["observations"])


def leading(tree: Tree, lengths: np.ndarray, is_cut: bool) -> Tree:
    """A file's first episodes. Where the last `is_cut`, the tree has the row after it, which becomes its final one."""
    tree, finals = _without_finals(tree)
    rows = int(lengths.sum())

    def finals_of(_: str, ends: np.ndarray, observations: np.ndarray) -> np.ndarray:
        ends = ends[: len(lengths)]
        return np.concatenate([ends[:-1], observations[rows:]]) if is_cut else ends

    columns = {key: _with_tuples(values) for key, values in tree.items() if key != "timesteps"}
    kept = map_parts(lambda _, part: part[:rows], "the file", columns, depth=-1) | {"timesteps": lengths}
    if finals is None:
        return kept
    return with_finals(kept, map_parts(finals_of, "final_observations", finals, columns["observations"]))


def _with_tuples(stored: object, depth: int = 0) -> Observation:
    """Files hold tuples as lists."""
    if depth > MAX_NESTING or not isinstance(stored, dict | list):
        return stored
    if isinstance(stored, list):
        return tuple(_with_tuples(part, depth + 1) for part in stored)
    return {key: _with_tuples(part, depth + 1) for key, part in stored.items()}


def demonstrations_from_tree(tree: Tree) -> Demonstrations:
    tree, finals = _without_finals(tree)
    extras = {key: _with_tuples(values) for key, values in tree.items() if key not in _STORED_NAMES}
    observations = _with_tuples(tree["observations"])
    actions = _with_tuples(tree["actions"])
    return Demonstrations(observations, actions, lengths=tree["timesteps"], extras=extras, final_observations=finals)

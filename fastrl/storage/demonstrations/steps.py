"""An expert's steps, episode after episode."""

import reprlib
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree, write_tree
from fastrl.envs.spaces import Observation, numeric
from fastrl.storage.demonstrations.endings import END_FLAGS, any_flag, lengths_between

FILE_KIND = "demonstrations"
MAX_NESTING = 16
# The lengths go by hgail's name, so that its tools read our files.
_STORED_NAMES = ("observations", "actions", "timesteps")


def map_parts(function: Callable[..., object], name: str, *nests: Observation, depth: int = 0) -> Observation:
    """`function(name, *arrays)` on each part of observations, which may be dicts and tuples of arrays."""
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


class Demonstrations:
    """Read-only copies of an expert's steps: a row of `observations` and of `actions` for each.

    `observations` is an array, or a dict or tuple of them. `lengths` divides the rows into episodes; without it they
    end where flags in `extras` say. Those are further arrays with a row for each step, such as "rewards", "terminated"
    and "truncated".
    """

    def __init__(
        self,
        observations: Observation,
        actions: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._actions = _column("actions", actions, None)
        steps = len(self._actions)
        self._observations = map_parts(lambda name, part: _column(name, part, steps), "observations", observations)
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping) or not all(isinstance(key, str) for key in extras):
            raise TypeError(f"extras must be a dict of arrays by name, got {reprlib.repr(extras)}")
        self._extras = {}
        for key, values in extras.items():
            if key in _STORED_NAMES:
                raise ValueError(f"extras cannot have the name {key!r}, which files use")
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

    @property
    def observations(self) -> Observation:
        return map_parts(lambda _, part: part, "observations", self._observations)

    @property
    def actions(self) -> np.ndarray:
        return self._actions

    @property
    def lengths(self) -> np.ndarray:
        return self._lengths

    @property
    def extras(self) -> dict[str, np.ndarray]:
        return dict(self._extras)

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
        return f"Demonstrations({len(self._lengths):,} episodes, {len(self._actions):,} steps{earned})"


def demonstrations_to_tree(given: Demonstrations) -> Tree:
    return {**dict(zip(_STORED_NAMES, (given.observations, given.actions, given.lengths), strict=True)), **given.extras}


def _with_tuples(stored: object, depth: int = 0) -> Observation:
    """Files hold tuples as lists."""
    if depth > MAX_NESTING or not isinstance(stored, dict | list):
        return stored
    if isinstance(stored, list):
        return tuple(_with_tuples(part, depth + 1) for part in stored)
    return {key: _with_tuples(part, depth + 1) for key, part in stored.items()}


def demonstrations_from_tree(tree: Tree) -> Demonstrations:
    extras = {key: values for key, values in tree.items() if key not in _STORED_NAMES}
    return Demonstrations(_with_tuples(tree["observations"]), tree["actions"], lengths=tree["timesteps"], extras=extras)

"""Between Gymnasium's spaces and the flat rows that kernels use."""

import math
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._base.values import as_array

# As Gymnasium passes them: a number, an array, or a dict or tuple of those. Only the space says which.
Observation = Any
Action = Any
Info = dict[str, Any]
Options = dict[str, Any]  # Keyword arguments of an environment, or of its `reset`.

Keys = tuple[Hashable, ...]  # The way to a part, through Dicts and Tuples.

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LEAF_NAMES = "Box, Discrete, MultiDiscrete or MultiBinary"
# Environments also write "unbounded" as the largest float32.
_UNBOUNDED = 1e30


def choices_of(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a discrete space, its number of values and the first of them."""
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        return np.full(size, 2), np.zeros(size, np.int64)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec  # type: ignore[attr-defined]
    return np.ravel(counts).astype(np.int64), np.ravel(space.start).astype(np.int64)  # type: ignore[attr-defined]


def is_bounded(space: spaces.Box) -> np.ndarray:
    """For each entry of the flattened space, whether both its bounds are real ones."""
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    return (low > -_UNBOUNDED) & (high < _UNBOUNDED)


def numeric(name: str, value: object) -> np.ndarray:
    array = as_array(value)
    if array is None:
        raise TypeError(f"{name} must be an array of numbers, got {reprlib.repr(value)}")
    return array


def has_parts(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def children_of(space: Space) -> dict[Hashable, Space]:
    """The parts of a Dict by name, or of a Tuple by position. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces.items())
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def sorted_children(space: Space) -> dict[Hashable, Space]:
    """In an order that equal spaces share."""
    parts = children_of(space)
    if not isinstance(space, spaces.Dict):
        return parts
    return {key: parts[key] for key in sorted(parts, key=lambda key: key if isinstance(key, str) else str(key))}


def _sorted_leaves(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, Space]]:
    if not (parts := sorted_children(space)):
        yield keys, space
    for key, part in parts.items():
        yield from _sorted_leaves(part, (*keys, key))


def boxes_of(space: Space) -> list[spaces.Box]:
    """An action space if it is a Box, or else those within it, in the order of a flat action."""
    return [leaf for _, leaf in _sorted_leaves(space) if isinstance(leaf, spaces.Box)]


def path_of(keys: Keys) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def nested(space: Space, values: Mapping[Keys, object], keys: Keys = ()) -> Any:
    """A value for each of the space's leaves, in dicts and tuples like its own."""
    if not has_parts(space):
        return values[keys]
    parts = {key: nested(part, values, (*keys, key)) for key, part in children_of(space).items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def unnested(name: str, space: Space, nest: Any, keys: Keys = ()) -> dict[Keys, Any]:
    """The reverse. The nest must have just the parts that the space has."""
    if not has_parts(space):
        return {keys: nest}
    parts = children_of(space)
    if isinstance(space, spaces.Dict) and not (isinstance(nest, Mapping) and nest.keys() == parts.keys()):
        got = f"the parts {list(nest)}" if isinstance(nest, Mapping) else reprlib.repr(nest)
        raise ValueError(f"{name}{path_of(keys)} must be a dict of the parts {list(parts)}, got {got}")
    if isinstance(space, spaces.Tuple) and not (isinstance(nest, tuple | list) and len(nest) == len(parts)):
        raise ValueError(f"{name}{path_of(keys)} must be a tuple of {len(parts)} parts, got {reprlib.repr(nest)}")
    values: dict[Keys, Any] = {}
    for key, part in parts.items():
        values |= unnested(name, part, nest[key], (*keys, key))
    return values


def mapped(function: Callable[..., object], *nests: Any) -> Any:
    """`function` of the leaves at each place in dicts and tuples of one form."""
    first = nests[0]
    if isinstance(first, dict):
        return {key: mapped(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple):
        return tuple(mapped(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)


class Leaf:
    """One array within an observation, and its columns in the flat row."""

    def __init__(self, space: Space, keys: tuple[Hashable, ...], start: int) -> None:
        self.keys = keys
        self.name = f"observation{path_of(keys)}"
        self.space = space
        self.shape: tuple[int, ...] = space.shape or ()
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        size = math.prod(self.shape)
        if self.one_hot:
            self.counts, self.firsts = choices_of(space)
            self.offsets = start + np.cumsum(self.counts) - self.counts
            size = sum(self.counts.tolist())
        self.columns = slice(start, start + size)

    def pick(self, observation: Observation) -> np.ndarray:
        try:
            for key in self.keys:
                observation = observation[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing") from None
        return numeric(self.name, observation)

    def write(self, observation: Observation, batch_shape: tuple[int, ...], rows: np.ndarray) -> None:
        values = self.pick(observation)
        if values.shape != batch_shape + self.shape:
            raise ValueError(f"{self.name} has shape {values.shape}, expected {batch_shape + self.shape}")
        if not len(rows):
            return
        values = values.reshape(len(rows), -1)
        if self.one_hot:
            indices = values - self.firsts
            if not np.all((indices >= 0) & (indices < self.counts) & (indices == np.floor(indices))):
                raise ValueError(f"{self.name} {reprlib.repr(values.ravel().tolist())} is not in {self.space}")
            np.put_along_axis(rows, self.offsets + indices.astype(np.int64), 1, axis=1)
        elif rows.dtype == values.dtype:
            rows[:, self.columns] = values
        else:
            with np.errstate(over="ignore", invalid="ignore"):  # Callers report what is not finite.
                rows[:, self.columns] = values
            if rows.dtype == np.uint8 and not np.array_equal(rows[:, self.columns], values):
                raise ValueError(f"{self.name} must hold whole numbers from 0 to 255, as in {self.space}")


class ObservationCodec:
    """Flattens observations. Discrete parts become one-hot; all-uint8 observations stay uint8."""

    def __init__(self, space: Space) -> None:
        self.leaves: list[Leaf] = []
        self.size = 0
        self._add(space, ())
        if self.size == 0:
            raise ValueError(f"the observation space {space} is empty")
        self.dtype: type = np.uint8 if all(leaf.space.dtype == np.uint8 for leaf in self.leaves) else np.float32

    def _add(self, space: Space, keys: tuple[Hashable, ...]) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            for key, part in parts:
                self._add(part, (*keys, key))
        elif isinstance(space, _LEAVES):
            self.leaves.append(Leaf(space, keys, self.size))
            self.size = self.leaves[-1].columns.stop
        else:
            remedy = f"; policy_keys can leave out the part {keys[0]!r}" if keys and isinstance(keys[0], str) else ""
            raise TypeError(f"observations must be {_LEAF_NAMES}, or a Dict or Tuple of these; got {space}{remedy}")

    def batch_shape(self, observation: Observation) -> tuple[int, ...]:
        """() for one observation, and the leading axes for a batch."""
        leaf = self.leaves[0]
        shape = leaf.pick(observation).shape
        leading = len(shape) - len(leaf.shape)
        if leading < 0 or shape[leading:] != leaf.shape:
            raise ValueError(f"{leaf.name} has shape {shape}, expected {leaf.shape} or a batch of those")
        return shape[:leading]

    def encode(self, observation: Observation, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """A new (rows, size) array."""
        rows: np.ndarray = np.zeros((math.prod(batch_shape), self.size), self.dtype)
        self.write(observation, rows, batch_shape)
        return rows

    def write(self, observation: Observation, zeroed_rows: np.ndarray, batch_shape: tuple[int, ...] = ()) -> None:
        for leaf in self.leaves:
            leaf.write(observation, batch_shape, zeroed_rows)


class ActionLeaf:
    """One array within an action, and its columns in the flat row."""

    def __init__(self, space: Space, keys: Keys, start: int) -> None:
        self.keys = keys
        self.name = f"actions{path_of(keys)}"
        if not (isinstance(space, _LEAVES) or has_parts(space)):
            raise TypeError(f"{self.name} must be {_LEAF_NAMES}, or a Dict or Tuple of these; got {space}")
        self.space = space
        self.shape: tuple[int, ...] = space.shape or ()
        self.size = 0 if has_parts(space) else math.prod(self.shape)
        if self.size == 0:
            raise ValueError(f"the action space{' at ' + path_of(keys) if keys else ''} {space} is empty")
        self.columns = slice(start, start + self.size)
        self._rounds = isinstance(space, spaces.Box) and space.dtype.kind != "f"
        self._limits = None
        if not isinstance(space, spaces.Box):
            counts, firsts = choices_of(space)
            self._limits = firsts.astype(np.float64)[None], (firsts + counts - 1.0)[None]

    def decode(self, rows: np.ndarray, batch_shape: tuple[int, ...]) -> Action:
        actions = (np.rint(rows) if self._rounds else rows).astype(self.space.dtype)
        actions = actions.reshape(batch_shape + self.shape)
        return actions[()] if isinstance(self.space, spaces.Discrete) else actions

    def encode(self, actions: Action, batch_shape: tuple[int, ...], used: np.ndarray | slice) -> np.ndarray:
        array = numeric(self.name, actions)
        if array.shape != batch_shape + self.shape:
            raise ValueError(f"{self.name} have shape {array.shape}, expected {batch_shape + self.shape}")
        rows = np.array(array, np.float64, order="C").reshape(-1, self.size)
        if self._limits is None:
            allowed = np.isfinite(rows)
        else:
            nearest = np.minimum(np.maximum(np.floor(rows), self._limits[0]), self._limits[1])
            allowed = nearest == rows
        if np.count_nonzero(allowed) < allowed.size and len(wrong := rows[used][~allowed[used]]):
            raise ValueError(f"{self.name} hold {wrong[0]:g}, which is not in {self.space}")
        return rows


class ActionCodec:
    """Converts between rows of float64 action values and what `env.step` takes.

    A row has the entries of the `discrete` parts, and then those of the Boxes. The parts of a Dict are sorted by name,
    so that a policy acts the same in whichever order an environment lists them.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.has_parts = has_parts(space)
        self.leaves: list[ActionLeaf] = []
        self.size = 0
        for keys, part in sorted(_sorted_leaves(space), key=lambda leaf: isinstance(leaf[1], spaces.Box)):
            self.leaves.append(ActionLeaf(part, keys, self.size))
            self.size = self.leaves[-1].columns.stop
        self.discrete = sum(leaf.size for leaf in self.leaves if not isinstance(leaf.space, spaces.Box))

    def decode(self, rows: np.ndarray, batch_shape: tuple[int, ...]) -> Action:
        if not self.has_parts:
            return self.leaves[0].decode(rows, batch_shape)
        parts = {leaf.keys: leaf.decode(rows[..., leaf.columns], batch_shape) for leaf in self.leaves}
        return nested(self.space, parts)

    def encode(
        self, actions: Action, batch_shape: tuple[int, ...], used: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """New rows, of which the `used` ones are checked."""
        if not self.has_parts:
            return self.leaves[0].encode(actions, batch_shape, used)
        parts = unnested("actions", self.space, actions)
        return np.hstack([leaf.encode(parts[leaf.keys], batch_shape, used) for leaf in self.leaves])


def describe_space(space: Space) -> Tree:
    """A space as plain data."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe_space(part) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    assert isinstance(space, spaces.Discrete)
    return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}


def _key(stored: object) -> Any:
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored  # Files hold tuples as lists.


def rebuild_space(data: Tree) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(_key(key), rebuild_space(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([rebuild_space(part) for part in data["parts"]])
        case "Box":
            return spaces.Box(data["low"], data["high"], data["low"].shape, data["low"].dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            space = spaces.MultiBinary(data["n"])
            checks.fits_in_memory("the space", 32 * math.prod(space.shape))
            return space
        case "Discrete":
            dtype = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
    raise ValueError(f"unknown kind of space {reprlib.repr(data['type'])}")


def only_parts(space: Space, keys: Sequence[str] | None, name: str = "keys") -> Space:
    """A Dict of those parts, in that order. None means the whole space."""
    if keys is None:
        return space
    if not isinstance(space, spaces.Dict):
        raise ValueError(f"{name} names parts of a Dict observation, but the environment has {space}")
    names = [key for key in space if isinstance(key, str)]
    return spaces.Dict([(key, space[checks.choice(f"part in {name}", key, names)]) for key in keys])


def ordered_like(space: Space, model: Space) -> Space:
    """`space`, with the parts of each Dict in the order of the model's where the two have the same names."""
    if isinstance(space, spaces.Dict) and isinstance(model, spaces.Dict) and space.keys() == model.keys():
        return spaces.Dict([(key, ordered_like(space[key], part)) for key, part in model.items()])
    if isinstance(space, spaces.Tuple) and isinstance(model, spaces.Tuple) and len(space) == len(model):
        return spaces.Tuple(map(ordered_like, space.spaces, model.spaces))
    return space


def columns_like(space: Space, model: Space) -> np.ndarray:
    """The columns of `space`'s flat rows, in the order in which an equal `model` flattens its parts."""
    columns = {leaf.keys: leaf.columns for leaf in ObservationCodec(space).leaves}
    return np.r_[tuple(columns[leaf.keys] for leaf in ObservationCodec(model).leaves)]


def layout(space: Space) -> object:
    """What a network depends on: equal for spaces that differ only in their bounds or float width."""
    if isinstance(space, spaces.Dict):
        return [(key, layout(part)) for key, part in space.spaces.items()]
    if isinstance(space, spaces.Tuple):
        return tuple(layout(part) for part in space.spaces)
    if isinstance(space, spaces.Box) or not isinstance(space, _LEAVES):
        return type(space).__name__, space.shape
    return isinstance(space, spaces.MultiBinary), space.shape, [part.tolist() for part in choices_of(space)]


def action_layout(space: Space) -> object:
    """As `layout`, but also equal for Dicts that list their parts in another order."""
    if not has_parts(space):
        return layout(space)
    return isinstance(space, spaces.Dict), [(key, action_layout(part)) for key, part in sorted_children(space).items()]

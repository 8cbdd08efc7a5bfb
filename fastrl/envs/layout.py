"""Where a compiled environment keeps the parts of its observation and action, its logged values and its masks."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastrl._ext.parts import Choices, Named, Numbers, Part
from fastrl.envs.masks import MASK_KEY, MaskCodec
from fastrl.envs.spaces import (
    ActionCodec,
    Keys,
    Observation,
    ObservationCodec,
    children_of,
    choices_of,
    has_parts,
    nested,
    path_of,
)

_MASK_NAME = f"obs[{MASK_KEY!r}]"


class Layout(NamedTuple):
    """The kernel's state is the environment's own, then the logged values, info's mask, and what all masks allow.

    So whatever carries a state, such as a checkpoint, carries those too.
    """

    own_size: int
    logged: tuple[str, ...]
    mask_edges: tuple[int, ...]  # between the entries of an action; empty where nothing can be forbidden
    observation: Named | None  # None for a Box
    action: Named | None  # None unless it is a Dict or a Tuple
    info: Named | None  # within the kernel's state; None without info_keys
    gives_mask: bool  # in its info
    # For each choice in turn, the column of the state and that of the observation with its flag, if they have a mask.
    given_flags: tuple[int, ...]
    observed_flags: tuple[int, ...]

    @property
    def has_parts(self) -> bool:
        """Whether its functions are given anything but flat arrays."""
        return bool(self.observation or self.action or self.info)

    @property
    def mask_size(self) -> int:
        return self.mask_edges[-1] if self.mask_edges else 0

    @property
    def logged_columns(self) -> slice:
        return slice(self.own_size, self.own_size + len(self.logged))

    @property
    def given_mask_columns(self) -> slice:
        return slice(self.logged_columns.stop, self.logged_columns.stop + self.gives_mask * self.mask_size)

    @property
    def allowed_columns(self) -> slice:
        return slice(self.given_mask_columns.stop, self.given_mask_columns.stop + self.mask_size)

    def whole_state(self, own: np.ndarray) -> np.ndarray:
        """Before a reset, the logged values are 0 and everything is allowed."""
        flags = self.allowed_columns.stop - self.logged_columns.stop
        return np.concatenate([own, np.zeros(len(self.logged)), np.ones(flags)])


def layout_of(own_size: int, observation_space: Space, action_space: Space, info_keys: Sequence[str]) -> Layout:
    logged = tuple(key for key in info_keys if key != MASK_KEY)
    gives_mask = MASK_KEY in info_keys
    codec = MaskCodec(action_space)
    observed_flags = _observed_flags(observation_space, action_space)
    given_flags: tuple[int, ...] = ()
    if gives_mask and not codec.size:
        raise ValueError(
            f"info_keys has {MASK_KEY!r}, which needs a Discrete, MultiDiscrete or MultiBinary action space,"
            f" got {action_space}"
        )
    edges = codec.edges if gives_mask or observed_flags else ()
    entries = [(key, Numbers(f"info[{key!r}]", own_size + i, ())) for i, key in enumerate(logged)]
    if gives_mask:
        mask = Numbers(f"info[{MASK_KEY!r}]", own_size + len(logged), (codec.size,))
        entries.append((MASK_KEY, mask))
        given_flags = tuple(codec.arranged(mask.name, mask.start + np.arange(codec.size), ()).tolist())
    observation = _part("obs", observation_space, 0)
    info = Named("info", tuple(entries)) if entries else None
    named = observation if isinstance(observation, Named) else None
    action = action_parts("action", action_space)
    return Layout(own_size, logged, edges, named, action, info, gives_mask, given_flags, observed_flags)


def action_parts(name: str, space: Space) -> Named | None:
    """Where they lie in a flat action, if the space has any."""
    starts = {leaf.keys: leaf.columns.start for leaf in ActionCodec(space).leaves}

    def part_at(keys: Keys, inner: Space) -> Part:
        title = f"{name}{path_of(keys)}"
        if not has_parts(inner):
            return Numbers(title, starts[keys], tuple(map(int, inner.shape or ())), isinstance(inner, spaces.Discrete))
        children = _named_children("action_space", inner)
        return Named(title, tuple((key, part_at((*keys, key), child)) for key, child in children.items()))

    whole = part_at((), space)
    return whole if isinstance(whole, Named) else None


def _named_children(name: str, space: Space) -> dict[Hashable, Space]:
    children = children_of(space)
    for key in children:
        if not isinstance(key, str | int):
            raise TypeError(f"the parts of {name} must be named by text, got {key!r}")
    return children


def _part(name: str, space: Space, start: int) -> Part:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = []
        for key, inner in _named_children("observation_space", space).items():
            parts.append((key, _part(f"{name}[{key!r}]", inner, start)))
            start += spaces.flatdim(inner)
        if not parts:
            raise ValueError(f"observation_space has an empty part, {name}")
        return Named(name, tuple(parts))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, firsts = choices_of(space)
        edges = (start, *(start + counts.cumsum()).tolist())
        return Choices(name, edges, tuple(firsts.tolist()), isinstance(space, spaces.Discrete))
    return Numbers(name, start, tuple(map(int, space.shape or ())))


def _observed_flags(observation_space: Space, action_space: Space) -> tuple[int, ...]:
    """`policy.act` follows such a part, so the kernels must."""
    if not (isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces):
        return ()
    space = observation_space[MASK_KEY]
    codec = MaskCodec(action_space)
    leaves = [leaf for leaf in ObservationCodec(observation_space).leaves if leaf.keys[0] == MASK_KEY]
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    if codec.size and (size != codec.size or any(leaf.one_hot for leaf in leaves)):
        raise ValueError(
            f"{_MASK_NAME} must have a flag for each of the {codec.size} choices of {action_space},"
            f" as MultiBinary({codec.size}) has; got {space}"
        )
    columns = {leaf.keys[1:]: np.r_[leaf.columns].reshape(leaf.shape) for leaf in leaves if not leaf.one_hot}
    codec.rows(_MASK_NAME, row_of(decoded(space, np.ones((1, size))), 0), ())
    return tuple(codec.arranged(_MASK_NAME, nested(space, columns), ()).tolist())


def blank_observation(space: Space) -> np.ndarray:
    """The flat observation before a reset: zeros, and the first value of each discrete part."""
    codec = ObservationCodec(space)
    row = np.zeros(codec.size, np.float32)
    for leaf in codec.leaves:
        if leaf.one_hot:
            row[leaf.offsets] = 1
    return row


def decoded(space: Space, rows: np.ndarray, wide: type = np.float64) -> Observation:
    """Flat rows as a new batch of the space's observations. Its float64 parts come as `wide`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {}
        start = 0
        for key, part in children_of(space).items():  # np.split would take several times as long, at every step.
            stop = start + spaces.flatdim(part)
            parts[key] = decoded(part, rows[:, start:stop], wide)
            start = stop
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, firsts = choices_of(space)
        rows = np.column_stack([hot.argmax(axis=1) for hot in np.split(rows, counts.cumsum()[:-1], axis=1)]) + firsts
    return rows.astype(wide if space.dtype == np.float64 else space.dtype).reshape(len(rows), *(space.shape or ()))


def row_of(batch: Observation, row: int) -> Observation:
    """One observation or action of a batch."""
    if isinstance(batch, dict):
        return {key: row_of(part, row) for key, part in batch.items()}
    return tuple(row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]

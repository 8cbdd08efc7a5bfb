"""Demonstrations fitted to an environment."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl.envs.spaces import ActionCodec, ObservationCodec
from fastrl.storage.demonstrations.steps import Demonstrations


class Expert(NamedTuple):
    """A row for each step."""

    observations: np.ndarray  # flat, as a batch has them
    actions: np.ndarray  # flat, and within the action space
    episode_steps: np.ndarray
    terminated: np.ndarray


def _shaped(name: str, rows: np.ndarray, space: Space) -> np.ndarray:
    """Allows for flattened rows, and for axes of length 1 that were added or dropped."""
    given, wanted = rows.shape[1:], space.shape or ()
    if [n for n in given if n != 1] != [n for n in wanted if n != 1] and given != (math.prod(wanted),):
        raise ValueError(f"their {name} have the shape {given} each, but its space is {space}")
    return rows.reshape(len(rows), *wanted)


def _arranged(name: str, given: Any, space: Space) -> Any:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        if not isinstance(given, np.ndarray):
            raise ValueError(f"their {name} have several parts, but its space is {space}")
        return _shaped(name, given, space)
    wanted = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
    parts = given if isinstance(given, Mapping) else dict(enumerate(given)) if isinstance(given, tuple) else {}
    if parts.keys() != wanted.keys():
        found = f"the parts {list(parts)}" if parts else f"the shape {given.shape[1:]} each"
        raise ValueError(f"their {name} have {found}, but its space is {space}")
    return {key: _arranged(f"{name}[{key!r}]", parts[key], part) for key, part in wanted.items()}


def _observation_rows(given: Any, space: Space, count: int) -> np.ndarray:
    codec = ObservationCodec(space)
    checks.fits_in_memory(f"imitating {count:,} steps of {codec.size:,} numbers", 16 * count * codec.size)
    flat = isinstance(given, np.ndarray) and given.shape == (count, codec.size) != (count, *(space.shape or ()))
    with np.errstate(over="ignore"):
        rows = given if flat else codec.encode(_arranged("observations", given, space), (count,))
        rows = rows.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        raise ValueError("their observations are too large for float32")
    return rows


def _action_rows(given: np.ndarray, space: Space) -> np.ndarray:
    if isinstance(space, spaces.Discrete) and space.n > 1 and given.shape[1:] == (space.n,):
        if not (np.isin(given, (0, 1)).all() and (given.sum(axis=1) == 1).all()):
            raise ValueError(f"their actions are {space.n} numbers each but not one-hot, and its space is {space}")
        given = given.argmax(axis=1) + space.start
    rows = ActionCodec(space).encode(_shaped("actions", given, space), (len(given),))
    if not isinstance(space, spaces.Box):
        return rows
    rows = rows.clip(space.low.ravel(), space.high.ravel())  # Many projects store a policy's draws unclipped.
    if np.abs(rows).max() > np.finfo(np.float32).max:
        raise ValueError("their actions are too large for float32")
    return rows


def _terminated(given: Demonstrations, limit: int | None) -> np.ndarray:
    lengths = given.lengths
    ends, flags = lengths.cumsum() - 1, np.zeros(len(given.actions), bool)
    if "terminated" in given.extras:
        flags[ends] = given.extras["terminated"][ends] != 0
    else:
        flags[ends[:-1]] = lengths[:-1] < (limit or lengths.max())  # The last may have been cut.
    return flags


def fitted(given: Demonstrations, observation_space: Space, action_space: Space, limit: int | None) -> Expert:
    """Unless they say otherwise, episodes terminated if they are shorter than the environment's time `limit`."""
    count, lengths = len(given.actions), given.lengths
    try:
        observations = _observation_rows(given.observations, observation_space, count)
        actions = _action_rows(given.actions, action_space)
    except ValueError as error:
        raise ValueError(f"the demonstrations do not fit the environment: {error}") from None
    episode_steps = np.arange(count) - np.repeat(lengths.cumsum() - lengths, lengths)
    return Expert(observations, actions, episode_steps, _terminated(given, limit))

"""Demonstrations fitted to an environment."""

import contextlib
import dataclasses
import math
import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl.envs.masks import IN_OBSERVATION, MaskCodec, mask_in
from fastrl.envs.spaces import Action, ActionCodec, ActionLeaf, Observation, ObservationCodec, unnested
from fastrl.policies.policy import Policy
from fastrl.policies.queries import samples_of
from fastrl.storage.checkpoints import interpreting
from fastrl.storage.demonstrations import minari_datasets
from fastrl.storage.demonstrations.endings import terminations
from fastrl.storage.demonstrations.loading import load_demonstrations
from fastrl.storage.demonstrations.steps import Demonstrations, demonstrations_from_tree, demonstrations_to_tree
from fastrl.training import fields as f
from fastrl.training.agent import Restore
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.settings import KeySettings


def _demonstrations_or_path(name: str, value: object) -> object:
    if isinstance(value, Demonstrations) or minari_datasets.is_dataset(value):
        return value
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"{name} must be a fastrl.Demonstrations, a Minari dataset or the path of some, got {reprlib.repr(value)}"
        )
    return os.fspath(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemonstrationSettings:
    demonstrations: Demonstrations | str | None = setting(
        None,
        f.optional(_demonstrations_or_path),
        "The recorded steps to learn from: a file, or the folder or id of a Minari dataset.",
    )
    demonstration_episodes: int | None = setting(
        None,
        f.optional(f.count),
        "Read only this many episodes of the demonstrations. None reads all.",
        needs=f.when("demonstrations"),
    )


def _restore(checkpoint: Tree, policy: Policy, given: None) -> Tree:
    with interpreting("the checkpoint"):
        return {"demonstrations": demonstrations_from_tree(checkpoint["demonstrations"])}


RESTORED_DEMONSTRATIONS: dict[str, Restore] = {"demonstrations": _restore}


class ExpertSteps(NamedTuple):
    """A row for each step."""

    observations: np.ndarray  # flat, as a batch has them
    actions: np.ndarray  # flat, and within the action space
    episode_steps: np.ndarray
    terminated: np.ndarray


def _shaped(name: str, rows: np.ndarray, space: Space) -> np.ndarray:
    """Allows for flattened rows, and for axes of length 1 that were added or dropped."""
    given = rows.shape[1:]
    wanted = space.shape or ()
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


def _action_rows(given: Action, space: Space) -> np.ndarray:
    if isinstance(space, spaces.Tuple) and isinstance(given, np.ndarray) and given.shape[:2] == (len(space),) * 2:
        given = tuple(given)  # As many parts as steps were taken for rows.
    parts = unnested("their actions", space, given)
    return np.hstack([_leaf_rows(parts[leaf.keys], leaf) for leaf in ActionCodec(space).leaves])


def _leaf_rows(given: Action, leaf: ActionLeaf) -> np.ndarray:
    space = leaf.space
    if not isinstance(given, np.ndarray):
        raise ValueError(f"their {leaf.name} have several parts, but its space is {space}")
    if isinstance(space, spaces.Discrete) and space.n > 1 and given.shape[1:] == (space.n,):
        if not (np.isin(given, (0, 1)).all() and (given.sum(axis=1) == 1).all()):
            raise ValueError(f"their {leaf.name} are {space.n} numbers each but not one-hot, and its space is {space}")
        given = given.argmax(axis=1) + space.start
    rows = leaf.encode(_shaped(leaf.name, given, space), (len(given),), slice(None))
    if not isinstance(space, spaces.Box):
        return rows
    rows = rows.clip(space.low.ravel(), space.high.ravel())  # Many projects store a policy's draws unclipped.
    if np.abs(rows).max() > np.finfo(np.float32).max:
        raise ValueError(f"their {leaf.name} are too large for float32")
    return rows


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the demonstrations do not fit the environment: {error}") from None


def episode_steps_of(lengths: np.ndarray) -> np.ndarray:
    """Each step's index in its episode."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def fitted(given: Demonstrations, observation_space: Space, action_space: Space, limit: int | None) -> ExpertSteps:
    """Unless they say otherwise, episodes terminated if they are shorter than the environment's time `limit`."""
    lengths = given.lengths
    with fitting():
        observations = _observation_rows(given.observations, observation_space, int(lengths.sum()))
        actions = _action_rows(given.actions, action_space)
    return ExpertSteps(observations, actions, episode_steps_of(lengths), terminations(lengths, given.extras, limit))


def rows_for(run: Run, observations: Observation, count: int) -> np.ndarray:
    """Flat, and without the parts that none of the run's networks sees."""
    space = run.policy.observation_space
    if run.settings_of(KeySettings).policy_keys and isinstance(observations, Mapping):
        assert isinstance(space, spaces.Dict)
        observations = {key: part for key, part in observations.items() if key in space.spaces}
    with fitting():
        return _observation_rows(observations, space, count)


def samples_for(run: Run, given: Demonstrations) -> np.ndarray:
    """What the run's policy would have had to draw."""
    with fitting():
        actions = _action_rows(given.actions, run.policy.action_space)
    return samples_of(run.actor.head, actions, nearest=True).astype(np.float32)


def masks_for(run: Run, count: int, observations: Observation, **extras: object) -> np.ndarray | None:
    """What a part of the `observations` and the `extras` all allow. None if there is no such thing."""
    codec = MaskCodec(run.policy.action_space)
    found = {**extras, IN_OBSERVATION: mask_in(observations) if codec.size else None}
    with fitting():
        masks = [codec.rows(key, mask, (count,)) for key, mask in found.items() if mask is not None]
    return np.all(masks, axis=0) if masks else None


def named_demonstrations(run: Run, algorithm: str) -> Demonstrations:
    """Those that the settings name."""
    settings = run.settings_of(DemonstrationSettings)
    given = settings.demonstrations
    if given is None:
        raise ValueError(f"{algorithm} needs demonstrations= (or --demonstrations FILE); `fastrl record` writes some")
    if isinstance(given, str) and (run.paths["demonstrations"].exists() or not minari_datasets.is_id(given)):
        given = str(run.paths["demonstrations"])
    if not isinstance(given, Demonstrations):
        given = load_demonstrations(given, max_episodes=settings.demonstration_episodes)
    elif len(given.lengths) > (settings.demonstration_episodes or len(given.lengths)):
        raise ValueError("demonstration_episodes applies to a file; use load_demonstrations(path, max_episodes=...)")
    return given


def expert_steps_of(run: Run, algorithm: str) -> ExpertSteps:
    """The demonstrations that the settings name, which every checkpoint then holds."""
    given = named_demonstrations(run, algorithm)
    steps = fitted(given, run.policy.observation_space, run.policy.action_space, run.source.time_limit)
    if frames := run.actor.frames:
        steps = steps._replace(observations=frames.along(steps.observations, steps.episode_steps > 0))
    # All that a checkpoint needs of them. Their rewards are never used.
    ends = {"terminated": steps.terminated}
    stored = Demonstrations(given.observations, given.actions, lengths=given.lengths, extras=ends)
    run.attachments["demonstrations"] = lambda: demonstrations_to_tree(stored)
    return steps


class ExpertCycle:
    """Indices of the expert's rows, in a new order for each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._held = -1, np.zeros(0, np.int64)

    def _order(self, index: int) -> np.ndarray:
        if self._held[0] != index:
            self._held = index, seeds.generator(self._seed, "expert rows", index).permutation(self._count)
        return self._held[1]

    def take(self, start: int, count: int) -> np.ndarray:
        """Those that follow the first `start`."""
        first, offset = divmod(start, self._count)
        last = (start + count - 1) // self._count
        orders = [self._order(index) for index in range(first, last + 1)]
        return (np.concatenate(orders) if last > first else orders[0])[offset : offset + count]

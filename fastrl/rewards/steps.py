"""A batch as reward sources see it."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import Space

from fastrl._ext.rollout import Batch
from fastrl.envs.spaces import Action, ActionCodec, mapped
from fastrl.policies.actor import Actor
from fastrl.policies.heads import to_actions


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    """Read-only arrays with a row for each step, and no padding.

    The rows form paths: consecutive steps of one episode, which may have begun in an earlier batch.

    - `observations` and `next_observations` are flat and unscaled, with discrete parts one-hot. The successor is the
      true one, also at an episode's end. Under an image policy, a row starts with the resized and stacked pixels of
      each image.
    - `actions` are what `env.step` got. For a Dict or a Tuple, they are a dict or a tuple of arrays.
    - `rewards`, `terminated` and `truncated` are the environment's.
    - `episode_steps` is each step's index in its episode.
    - `envs` is a number that an unfinished path shares with its continuation in the next batch.
    - `extras` has "latents" under TENPO, InfoGAIL and HGAIL, and "policies" under Diverse.
    """

    observations: np.ndarray  # flat and unscaled
    actions: Action  # as the environment got them: for a Dict or a Tuple, a dict or a tuple of arrays
    rewards: np.ndarray  # the environment's
    next_observations: np.ndarray  # the true successors, also where an episode ends
    terminated: np.ndarray
    truncated: np.ndarray
    episode_steps: np.ndarray  # each step's index in its episode
    envs: np.ndarray  # the same number for a path and its continuation in the next batch
    extras: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        arrays = {name: _read_only(name, getattr(self, name), len(self)) for name in _ARRAYS}
        actions = mapped(lambda part: _read_only("actions", part, len(self)), self.actions)
        extras = {name: _read_only(f"extras[{name!r}]", rows, len(self)) for name, rows in self.extras.items()}
        vars(self).update(arrays, actions=actions, extras=extras)

    def __len__(self) -> int:
        return len(self.observations)

    @property
    def lengths(self) -> np.ndarray:
        """Of the paths, in order."""
        starts = (self.episode_steps == 0) | (np.diff(self.envs, prepend=-1) != 0)
        return np.diff(np.flatnonzero(starts), append=len(self))


_ARRAYS = [field.name for field in dataclasses.fields(Steps) if field.name not in ("actions", "extras")]


def _read_only(name: str, rows: np.ndarray, count: int) -> np.ndarray:
    view = np.asarray(rows).view()
    if view.shape[:1] != (count,):
        raise ValueError(f"{name} must have a row for each of the {count} steps, got shape {view.shape}")
    view.flags.writeable = False
    return view


def steps_of(batch: Batch, actor: Actor, action_space: Space, **extras: np.ndarray) -> Steps:
    """The batch's valid steps, column after column. The `extras` start with the axes (T, N) too."""
    envs, times = np.nonzero(batch.valid.T)
    shared = {name: getattr(batch, name)[times, envs] for name in _ARRAYS if name in Batch._fields}
    actions = ActionCodec(action_space).decode(to_actions(actor.head, batch.samples[times, envs]), envs.shape)
    return Steps(**shared, actions=actions, envs=envs, extras={name: x[times, envs] for name, x in extras.items()})


def on_grid(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """A value for each of a batch's `steps_of`, as (T, N) with 0 elsewhere."""
    grid = np.zeros(valid.shape)
    grid.T[valid.T] = values
    return grid


def joined(parts: Sequence[Steps]) -> Steps:
    if len(parts) == 1:
        return parts[0]
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
    extras = {name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras}
    actions = mapped(lambda *rows: np.concatenate(rows), *(part.actions for part in parts))
    return Steps(**arrays, actions=actions, extras=extras)

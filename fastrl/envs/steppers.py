"""Steps Gymnasium environments of any kind and autoreset mode, and gives one result in flat arrays."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import DTypeLike

from fastrl._base.errors import NonFiniteError
from fastrl.envs.gymnasium_vector import Tidied, scalar
from fastrl.envs.masks import MASK_KEY, MaskCodec
from fastrl.envs.spaces import Action, ActionCodec, Info, Observation, ObservationCodec, numeric
from fastrl.envs.workers import Workers, shares

_MASK_NAME = f"info[{MASK_KEY!r}]"


class Step(NamedTuple):
    """A row for each environment."""

    successors: np.ndarray  # what the action led to, also where that ended the episode
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray  # False where no step was taken
    observations: np.ndarray  # what to act on next
    info: np.ndarray  # a column for each of info_keys; NaN unless an episode ended with that key
    successor_masks: np.ndarray
    masks: np.ndarray


class Stepper(abc.ABC):
    def __init__(self, num_envs: int, spaces: Sequence[gymnasium.Space], info_keys: Sequence[str]) -> None:
        self.num_envs = num_envs
        self.spaces = spaces
        self.observation_space, self.action_space = spaces
        self.info_keys = info_keys
        self._observations = ObservationCodec(self.observation_space)
        self._actions = ActionCodec(self.action_space)
        self._masks = MaskCodec(self.action_space)

    def reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Start new episodes in the first len(seeds) environments, or in all where that is the only way.

        Returns the observations and their action masks.
        """
        observations, masks = self._reset(seeds)
        _require_finite("observation", observations)
        self._masks.require_a_choice(_MASK_NAME, masks)
        return observations, masks

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        """Step all and restart those that end; or, to play single episodes, step only the `active` ones."""
        step = self._step(actions, active)
        if not np.isfinite(step.rewards.sum() + step.successors.sum() + step.observations.sum()):
            _require_finite("observation", step.successors)
            _require_finite("reward", step.rewards)
            _require_finite("observation", step.observations)
        if not (step.masks.all() and step.successor_masks.all()):
            # Nothing is chosen after an ending, so there a mask may forbid everything.
            ended = step.terminated | step.truncated | ~step.valid
            step.successor_masks[ended & self._masks.blocked(step.successor_masks)] = True
            if active is not None:
                step.masks[ended] = True
            self._masks.require_a_choice(_MASK_NAME, step.masks)
        return step

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]: ...

    @abc.abstractmethod
    def _step(self, actions: np.ndarray, active: np.ndarray | None) -> Step: ...

    def _blank_rows(self) -> np.ndarray:
        return np.zeros((self.num_envs, self._observations.size), self._observations.dtype)

    def _open_masks(self) -> np.ndarray:
        return np.ones((self.num_envs, self._masks.size), bool)

    def _read_mask(self, info: Info, row: np.ndarray) -> None:
        if self._masks.size:
            row[:] = self._masks.rows(_MASK_NAME, info[MASK_KEY], ())[0] if MASK_KEY in info else True

    def _blank_info(self) -> np.ndarray:
        return np.full((self.num_envs, len(self.info_keys)), np.nan)


def _require_finite(field: str, values: np.ndarray) -> None:
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        env = finite.argmin()
        raise NonFiniteError(f"env {env} returned a NaN or infinite {field}: {values[env]}")


def _common_spaces(pairs: Sequence[Sequence[gymnasium.Space]]) -> Sequence[gymnasium.Space]:
    for pair in pairs:
        if tuple(pair) != tuple(pairs[0]):
            raise ValueError(f"the environments must share their spaces, got {pairs[0]} and {pair}")
    return pairs[0]


class ListStepper(Stepper):
    """Separate Env objects, closed at the end if `owned`."""

    def __init__(self, envs: Sequence[gymnasium.Env], info_keys: Sequence[str], owned: bool) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ValueError("env is a factory that returns the same object each time; it must make a new one")
        spaces = _common_spaces([(env.observation_space, env.action_space) for env in envs])
        super().__init__(len(envs), spaces, info_keys)
        self._envs = envs
        self._owned = owned

    @classmethod
    def made(cls, make: Callable[[], gymnasium.Env], count: int, info_keys: Sequence[str]) -> "ListStepper":
        return cls([make() for _ in range(count)], info_keys, owned=True)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        rows = self._blank_rows()
        masks = self._open_masks()
        for i, seed in enumerate(seeds):
            observation, details = self._envs[i].reset(seed=seed)
            self._observations.write(observation, rows[i : i + 1])
            self._read_mask(details, masks[i])
        return rows, masks

    def _step(self, actions: np.ndarray, active: np.ndarray | None) -> Step:
        count = self.num_envs
        successors = self._blank_rows()
        rewards = np.zeros(count)
        info = self._blank_info()
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        decoded = self._actions.decode(actions, (count,))
        successor_masks = self._open_masks()
        restarts = []
        for i in range(count) if active is None else np.flatnonzero(active).tolist():
            observation, reward, ended, cut, details = self._envs[i].step(decoded[i])
            self._observations.write(observation, successors[i : i + 1])
            self._read_mask(details, successor_masks[i])
            rewards[i] = scalar("reward", reward)
            if ended or cut:
                terminated[i] = bool(ended)
                truncated[i] = bool(cut)
                info[i] = [scalar(f"info[{key!r}]", details.get(key, np.nan)) for key in self.info_keys]
                restarts.append(i)
        observations = successors.copy()
        masks = successor_masks.copy()
        for i in restarts if active is None else ():
            observation, details = self._envs[i].reset()
            observations[i] = self._observations.encode(observation)[0]
            self._read_mask(details, masks[i])
        valid = np.ones(count, bool) if active is None else active.copy()
        return Step(successors, rewards, terminated, truncated, valid, observations, info, successor_masks, masks)


class WorkerStepper(Stepper):
    """A ListStepper in each worker process."""

    def __init__(
        self, make: Callable[[], gymnasium.Env], num_envs: int, info_keys: Sequence[str], workers: int
    ) -> None:
        self._shares = dict(enumerate(shares(num_envs, workers)))
        counts = [share.stop - share.start for share in self._shares.values()]
        self._workers = Workers([functools.partial(ListStepper.made, make, n, info_keys) for n in counts])
        spaces = _common_spaces(self._workers.call("spaces", dict.fromkeys(self._shares, ())))
        super().__init__(num_envs, spaces, info_keys)

    def close(self) -> None:
        self._workers.close()

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        requests = {worker: (seeds[share],) for worker, share in self._shares.items()}
        observations, masks = zip(*self._workers.call("_reset", requests), strict=True)
        return np.concatenate(observations), np.concatenate(masks)

    def _step(self, actions: np.ndarray, active: np.ndarray | None) -> Step:
        requests = {w: (actions[s], None if active is None else active[s]) for w, s in self._shares.items()}
        return Step(*map(np.concatenate, zip(*self._workers.call("_step", requests), strict=True)))


class VectorStepper(Stepper):
    """A VectorEnv as the user built it, closed at the end if `owned`."""

    def __init__(self, envs: VectorEnv, info_keys: Sequence[str], owned: bool) -> None:
        super().__init__(envs.num_envs, (envs.single_observation_space, envs.single_action_space), info_keys)
        self._envs = envs
        self._owned = owned
        # Before Gymnasium 1.4, vector environments of one class share their metadata.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resetting = np.zeros(self.num_envs, bool)
        inner = envs.unwrapped
        self._tidied = [Tidied(env) for env in inner.envs] if isinstance(inner, SyncVectorEnv) else None

    def close(self) -> None:
        if self._owned:
            self._envs.close()

    def _rows(self, observations: Observation) -> np.ndarray:
        return self._observations.encode(observations, (self.num_envs,))

    def _column(self, name: str, values: object, dtype: DTypeLike) -> np.ndarray:
        array = numeric(name, values)
        if array.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise ValueError(f"{name} has shape {array.shape}, expected ({self.num_envs},)")
        return array.astype(dtype).ravel()

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        self._resetting[:] = False
        raw, details = self._envs.reset(seed=seeds[0])  # Not every VectorEnv takes a list.
        return self._rows(raw), self._masks_in(details)

    def _masks_in(self, details: Info) -> np.ndarray:
        masks = self._open_masks()
        if MASK_KEY in details:
            for i in np.flatnonzero(details.get(f"_{MASK_KEY}", np.ones(self.num_envs))):
                self._read_mask({MASK_KEY: details[MASK_KEY][i]}, masks[i])
        return masks

    def _step_tidily(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        if self._tidied is None:
            return self._envs.step(actions)
        inner: Any = self._envs.unwrapped
        originals = inner.envs
        inner.envs = self._tidied
        try:
            return self._envs.step(actions)
        finally:
            inner.envs = originals

    def _step(self, actions: np.ndarray, active: np.ndarray | None) -> Step:
        raw, rewards, terminated, truncated, details = self._step_tidily(
            self._actions.decode(actions, (self.num_envs,))
        )
        valid = ~self._resetting if active is None else active.copy()
        terminated, truncated = (self._column("an end flag", flags, bool) for flags in (terminated, truncated))
        ended = terminated | truncated
        observations = self._rows(raw)
        masks = self._masks_in(details)
        successors = observations.copy()
        successor_masks = masks.copy()
        info = self._blank_info()
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
            masks[ended] = True
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            raw, starts = self._envs.reset(options={"reset_mask": ended.copy()})
            observations[ended] = self._rows(raw)[ended]
            masks[ended] = self._masks_in(starts)[ended]
        elif ended.any():
            if "final_obs" not in details:
                raise ValueError("env uses same-step autoreset, but an episode ended without info['final_obs']")
            for i in np.flatnonzero(ended):
                successors[i] = self._observations.encode(details["final_obs"][i])[0]
            successor_masks[ended] = self._masks_in(details.get("final_info", {}))[ended]
            details = {**details, **details.get("final_info", {})}
        for column, key in enumerate(self.info_keys):
            if key in details:
                present = ended & valid & details.get(f"_{key}", True)
                info[present, column] = [scalar(f"info[{key!r}]", v) for v in np.asarray(details[key])[present]]
        rewards = np.where(valid, self._column("reward", rewards, np.float64), 0.0)
        return Step(
            successors,
            rewards,
            terminated & valid,
            truncated & valid,
            valid,
            observations,
            info,
            successor_masks,
            masks,
        )

"""Steps Gymnasium environments, and gives one result in flat arrays."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium
import numpy as np

from fastrl._base.errors import NonFiniteError
from fastrl.arrays.replay.hindsight import Verdict
from fastrl.envs import goals, results, time_limits
from fastrl.envs.layout import row_of
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ActionCodec, ObservationCodec
from fastrl.envs.workers import Workers, shares


class Step(NamedTuple):
    """A row for each environment."""

    successors: np.ndarray  # what the action led to, also where that ended the episode
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray  # False where no step was taken
    observations: np.ndarray  # what to act on next
    info: np.ndarray  # a column for each of info_keys; to be read where an episode ends, and NaN if it lacks the key
    successor_masks: np.ndarray
    masks: np.ndarray
    kept_info: np.ndarray  # as `info`, but of every step, for the keys given to `follow_goals`


class Stepper(abc.ABC):
    def __init__(
        self, num_envs: int, spaces: Sequence[gymnasium.Space], info_keys: Sequence[str], time_limit: int | None
    ) -> None:
        self.num_envs = num_envs
        self.time_limit = time_limit
        self.observation_space, self.action_space = spaces
        self.info_keys = info_keys
        self._kept_keys: Sequence[str] = ()
        self._actions = ActionCodec(self.action_space)
        self._masks = MaskCodec(self.action_space)

    @property
    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self.observation_space, self.action_space

    @functools.cached_property
    def _observations(self) -> ObservationCodec:
        """Not made at once, since parts that it would refuse may yet be left out."""
        return ObservationCodec(self.observation_space)

    def observe(self, space: gymnasium.Space) -> None:
        """Flatten only the parts of observations that `space` has, and in its order."""
        self._observations = ObservationCodec(space)
        self.observation_space = space

    def keep_precision(self) -> None:
        """Flatten observations to float64 rather than to a network's float32, so that they decode to what they were."""
        if self._observations.dtype == np.float32:
            self._observations.dtype = np.float64

    def follow_goals(self, info_keys: Sequence[str]) -> None:
        """Get ready to `judge`, and read those entries of every step's info."""
        self._judge = goals.judge_of(self._goal_function, self.observation_space, info_keys)
        self._kept_keys = info_keys

    def judge(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> Verdict:
        """What the first environment makes of rows of goals."""
        return self._judge(achieved, desired, info)

    def _goal_function(self, name: str) -> goals.GoalFunction | None:
        return None

    def reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Start new episodes in the first len(seeds) environments, or in all where that is the only way.

        Returns the observations and their action masks.
        """
        observations, masks = self._reset(seeds)
        _require_finite("observation", observations)
        return observations, masks

    def step(self, actions: np.ndarray, active: np.ndarray | None = None, cut: bool = False) -> Step:
        """Step all and restart those that end; or, to play single episodes, step only the `active` ones.

        If those are `cut` after this step, their info is read as at an ending.
        """
        step = self._step(actions, active, cut)
        are_bytes = step.successors.dtype == np.uint8
        if not np.isfinite(step.rewards.sum() + (0 if are_bytes else step.successors.sum() + step.observations.sum())):
            _require_finite("observation", step.successors)
            _require_finite("reward", step.rewards)
            _require_finite("observation", step.observations)
        return step

    def for_training(self, step: Step) -> Step:
        """The latest step with the rewards and terminations to learn from, where those are not the ones that score."""
        return step

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]: ...

    @abc.abstractmethod
    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step: ...

    def _blank_rows(self) -> np.ndarray:
        return np.zeros((self.num_envs, self._observations.size), self._observations.dtype)

    def _open_masks(self) -> np.ndarray:
        return np.ones((self.num_envs, self._masks.size), bool)

    def _blank_info(self) -> np.ndarray:
        return np.full((self.num_envs, len(self.info_keys)), np.nan)

    def _blank_kept(self) -> np.ndarray:
        return np.zeros((self.num_envs, len(self._kept_keys)))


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
        super().__init__(len(envs), spaces, info_keys, time_limits.longest(map(time_limits.declared_limit, envs)))
        self._asks = [results.has_mask_method(env) for env in envs]
        self._reader = results.MaskReader(self.action_space, results.hides_mask(envs[0]))
        self._envs = envs
        self._owned = owned

    @classmethod
    def made(cls, make: Callable[[], gymnasium.Env], count: int, info_keys: Sequence[str]) -> "ListStepper":
        return cls([make() for _ in range(count)], info_keys, owned=True)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _goal_function(self, name: str) -> goals.GoalFunction | None:
        return goals.function_of(self._envs[0], name)

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        rows = self._blank_rows()
        masks = self._open_masks()
        for i, seed in enumerate(seeds):
            self._restart(i, rows, masks, seed=seed)
        return rows, masks

    def _restart(self, i: int, rows: np.ndarray, masks: np.ndarray, **keywords: int) -> None:
        env = self._envs[i]
        observation, info = results.read_reset(env, **keywords)
        rows[i] = self._observations.encode(observation)[0]
        masks[i] = True
        self._reader.read(masks[i], info, observation, results.asked_mask(env) if self._asks[i] else None)

    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step:
        count = self.num_envs
        successors = self._blank_rows()
        rewards = np.zeros(count)
        info = self._blank_info()
        kept = self._blank_kept()
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        decoded = self._actions.decode(actions, (count,))
        successor_masks = self._open_masks()
        restarts = []
        for i in range(count) if active is None else np.flatnonzero(active).tolist():
            env = self._envs[i]
            result = results.read_step(env, row_of(decoded, i))
            ended = result.terminated or result.truncated
            self._observations.write(result.observation, successors[i : i + 1])
            asked = results.asked_mask(env, result.terminated, result.truncated) if self._asks[i] else None
            self._reader.read(successor_masks[i], result.info, result.observation, asked, ended or cut)
            rewards[i] = result.reward
            if self._kept_keys:
                kept[i] = results.logged(result.info, self._kept_keys)
            if ended or cut:
                info[i] = results.logged(result.info, self.info_keys)
            if ended:
                terminated[i] = result.terminated
                truncated[i] = result.truncated
                restarts.append(i)
        observations = successors.copy()
        masks = successor_masks.copy()
        for i in restarts if active is None else ():
            self._restart(i, observations, masks)
        valid = np.ones(count, bool) if active is None else active.copy()
        return Step(successors, rewards, terminated, truncated, valid, observations, info, successor_masks, masks, kept)


class WorkerStepper(Stepper):
    """A ListStepper in each worker process."""

    def __init__(
        self, make: Callable[[], gymnasium.Env], num_envs: int, info_keys: Sequence[str], workers: int
    ) -> None:
        self._shares = dict(enumerate(shares(num_envs, workers)))
        counts = [share.stop - share.start for share in self._shares.values()]
        self._workers = Workers([functools.partial(ListStepper.made, make, n, info_keys) for n in counts])
        everyone = dict.fromkeys(self._shares, ())
        spaces = _common_spaces(self._workers.call("spaces", everyone))
        super().__init__(num_envs, spaces, info_keys, time_limits.longest(self._workers.call("time_limit", everyone)))

    def observe(self, space: gymnasium.Space) -> None:
        """Each worker has made its own space, perhaps from a set, so this is needed even if nothing is left out."""
        super().observe(space)
        self._workers.call("observe", dict.fromkeys(self._shares, (space,)))

    def keep_precision(self) -> None:
        self._workers.call("keep_precision", dict.fromkeys(self._shares, ()))

    def follow_goals(self, info_keys: Sequence[str]) -> None:
        self._workers.call("follow_goals", dict.fromkeys(self._shares, (info_keys,)))

    def judge(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> Verdict:
        return self._workers.call("judge", {0: (achieved, desired, info)})[0]

    def close(self) -> None:
        self._workers.close()

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        requests = {worker: (seeds[share],) for worker, share in self._shares.items()}
        observations, masks = zip(*self._workers.call("_reset", requests), strict=True)
        return np.concatenate(observations), np.concatenate(masks)

    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step:
        requests = {w: (actions[s], None if active is None else active[s], cut) for w, s in self._shares.items()}
        return Step(*map(np.concatenate, zip(*self._workers.call("_step", requests), strict=True)))

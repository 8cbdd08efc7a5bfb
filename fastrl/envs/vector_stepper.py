"""Steps a VectorEnv as the user built it, in any autoreset mode."""

import contextlib
import copy
import math
import reprlib
from collections.abc import Sequence, Sized
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._base.values import as_array, number, truth
from fastrl.envs import goals, results, time_limits
from fastrl.envs.gymnasium_vector import Tidied, WorkerVectorEnv
from fastrl.envs.layout import row_of
from fastrl.envs.masks import MASK_KEY, mask_in, warn_of_unused
from fastrl.envs.results import MASK_METHOD, MaskReader, info_of
from fastrl.envs.spaces import Action, Info, Observation
from fastrl.envs.steppers import Step, Stepper
from fastrl.envs.wrappers import layers_of

_ASKED = f"{MASK_METHOD}()"
_FINAL_KEYS = ("final_obs", "final_info")
# Vectors whose environments are in other processes, and can be reached only all at once.
_Remote = AsyncVectorEnv | WorkerVectorEnv


class _Informing(Tidied):
    """Puts into its info what a SyncVectorEnv would lose."""

    def __init__(self, env: gymnasium.Env, info_keys: Sequence[str], asks: bool) -> None:
        super().__init__(env)
        self.info_keys = info_keys
        self._asks = asks and results.has_mask_method(env)

    def reset(self, **keywords: Any) -> tuple[Observation, Info]:
        observation, info = super().reset(**keywords)
        return observation, self._completed(info, False, False)

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, self._completed(info, terminated, truncated)

    def _completed(self, given: Info, terminated: bool, truncated: bool) -> Info:
        info = dict(given)
        # A column takes the type of its first entry, so that 0.5 after 0 would become 0.
        for key in info.keys() & self.info_keys:
            array = as_array(math.nan if info[key] is None else info[key])
            if array is not None and array.size == 1:
                info[key] = float(array.item())
        if MASK_KEY in info and info[MASK_KEY] is None:
            del info[MASK_KEY]
        if self._asks:
            # In a list, which the vector passes on as it is.
            info[_ASKED] = [copy.deepcopy(results.asked_mask(self.env, terminated, truncated))]
        return info


def _limit_of(envs: VectorEnv) -> int | None:
    inner = envs.unwrapped
    limits: list[int | None] = [None]
    if isinstance(inner, SyncVectorEnv):
        limits = [time_limits.declared_limit(env) for env in inner.envs]
    elif isinstance(inner, _Remote):
        names = [name for name in time_limits.ATTRIBUTES if all(inner.call("has_wrapper_attr", name))]
        limits = [time_limits.shortest([limit]) for limit in inner.call(names[-1])] if names else [None]
    return time_limits.longest(limits) or time_limits.declared_limit(envs)


class VectorStepper(Stepper):
    """The VectorEnv is closed at the end if `owned`."""

    def __init__(self, envs: VectorEnv, info_keys: Sequence[str], owned: bool) -> None:
        spaces = envs.single_observation_space, envs.single_action_space
        super().__init__(envs.num_envs, spaces, info_keys, _limit_of(envs))
        self._envs = envs
        self._owned = owned
        self._stand_in: gymnasium.Env | None = None
        inner = envs.unwrapped
        # Before Gymnasium 1.4, vector environments of one class share their metadata.
        mode = getattr(inner, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resetting = np.zeros(self.num_envs, bool)
        self._allowed = self._open_masks()
        self._keys = (MASK_KEY, _ASKED, *_FINAL_KEYS, *info_keys)
        self._ask = self._mask_method()
        singles = inner.envs if isinstance(inner, SyncVectorEnv) else []
        self._informing = [_Informing(env, info_keys, asks=self._ask is None) for env in singles]
        self._hidden = results.hides_mask(envs) or any(map(results.hides_mask, singles))
        self._reader = MaskReader(self.action_space, self._hidden)

    def _mask_method(self) -> Any:
        """The function that gives all the masks at once, if there is one."""
        for layer in layers_of(self._envs):
            if hasattr(layer, MASK_METHOD):
                return lambda: results.answer_of(getattr(layer, MASK_METHOD))
        inner = self._envs.unwrapped
        if isinstance(inner, _Remote):
            have = inner.call("has_wrapper_attr", MASK_METHOD)
            if all(have):
                return lambda: inner.call(MASK_METHOD)
            if any(have):
                warn_of_unused(f"only some of the vector's environments have {_ASKED}")
        return None

    def follow_goals(self, info_keys: Sequence[str]) -> None:
        super().follow_goals(info_keys)
        self._keys = (*self._keys, *info_keys)
        for env in self._informing:
            env.info_keys = (*env.info_keys, *info_keys)

    def _goal_function(self, name: str) -> goals.GoalFunction | None:
        for layer in layers_of(self._envs):
            if hasattr(layer, name):
                return getattr(layer, name)
        inner = self._envs.unwrapped
        if isinstance(inner, _Remote):
            # A call would go to every process, and an exception there ends it.
            self._stand_in = self._stand_in or inner.env_fns[0]()
            return goals.function_of(self._stand_in, name)
        return goals.function_of(inner.envs[0], name) if isinstance(inner, SyncVectorEnv) else None

    def close(self) -> None:
        if self._stand_in:
            self._stand_in.close()
        if self._owned:
            self._envs.close()

    def _called(self, method: str, *arguments: object, **keywords: object) -> Sequence[Any]:
        with contextlib.ExitStack() as undo:
            if self._informing:
                inner: Any = self._envs.unwrapped
                undo.callback(setattr, inner, "envs", inner.envs)
                inner.envs = self._informing
            return results.called(method, getattr(self._envs, method), *arguments, **keywords)

    def _rows(self, observations: Observation) -> np.ndarray:
        return self._observations.encode(observations, (self.num_envs,))

    def _column(self, name: str, values: Any, dtype: type) -> np.ndarray:
        array = as_array(values)
        if array is None and not (isinstance(values, Sized) and len(values) == self.num_envs):
            raise ValueError(f"{name} must have a value for each of {self.num_envs} envs, got {reprlib.repr(values)}")
        if array is not None and array.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise ValueError(f"{name} has shape {array.shape}, expected ({self.num_envs},)")
        if array is None or (dtype is bool and array.dtype != bool):
            read = truth if dtype is bool else number
            return np.array([read(name, value) for value in values], dtype)
        return array.astype(dtype).ravel()

    def _masks_of(self, observations: Observation, infos: Any, wanted: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """The masks of the `wanted` environments, of which some may have `ended`."""
        masks = self._open_masks()
        observed = mask_in(observations)
        asked = None if self._ask is None else self._ask()
        if isinstance(asked, dict):  # A vector's own method may give a batch for each part of a Dict.
            parts = {key: part for key, part in asked.items() if part is not None}
            asked = [row_of(parts, env) for env in range(self.num_envs)]
        may_inform = not isinstance(infos, dict) or MASK_KEY in infos or _ASKED in infos
        if observed is None and asked is None and not (may_inform or self._hidden):
            return masks
        for env in np.flatnonzero(wanted).tolist():
            info = info_of(infos, env, (MASK_KEY, _ASKED))
            observation = None if observed is None else {MASK_KEY: row_of(observed, env)}
            answer = info.get(_ASKED, [None])[0] if asked is None else asked[env]
            self._reader.read(masks[env], info, observation, answer, ended[env])
        return masks

    def _restart(self, wanted: np.ndarray, **keywords: object) -> tuple[np.ndarray, np.ndarray]:
        observations, infos = self._called("reset", **keywords)
        return self._rows(observations), self._masks_of(observations, infos, wanted, ~wanted)

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        self._resetting[:] = False
        rows, self._allowed = self._restart(np.ones(self.num_envs, bool), seed=seeds[0])  # Not all take a list.
        return rows, self._allowed.copy()

    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step:
        if active is not None and not self._allowed.all():
            # The others must step too, and may refuse what they have forbidden.
            actions = actions.copy()
            actions[~active, : self._actions.discrete] = self._masks.first_allowed(self._allowed)[~active]
        raw, rewards, terminated, truncated, infos = self._called(
            "step", self._actions.decode(actions, (self.num_envs,))
        )
        valid = ~self._resetting if active is None else active.copy()
        terminated = self._column("terminated", terminated, bool)
        truncated = self._column("truncated", truncated, bool)
        rewards = np.where(valid, self._column("reward", rewards, float), 0.0)
        ended = terminated | truncated
        has_restarted = self._mode == AutoresetMode.SAME_STEP
        observations = self._rows(raw)
        masks = self._masks_of(raw, infos, np.ones(self.num_envs, bool), ended & (not has_restarted))
        successors = observations.copy()
        successor_masks = masks.copy()
        logged = self._blank_info()
        for env in np.flatnonzero(ended | cut).tolist():
            info = info_of(infos, env, self._keys)
            if has_restarted and ended[env]:
                info = {**info, **self._read_ending(info, successors[env], successor_masks[env])}
            if valid[env]:
                logged[env] = results.logged(info, self.info_keys)
        kept = self._kept_info(infos, valid, ended & has_restarted)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
            masks[ended] = True
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            first_rows, first_masks = self._restart(ended, options={"reset_mask": ended.copy()})
            observations[ended] = first_rows[ended]
            masks[ended] = first_masks[ended]
        self._allowed = masks.copy()
        ends = terminated & valid, truncated & valid
        return Step(successors, rewards, *ends, valid, observations, logged, successor_masks, masks, kept)

    def _kept_info(self, infos: Info, valid: np.ndarray, restarted: np.ndarray) -> np.ndarray:
        kept = self._blank_kept()
        for env in np.flatnonzero(valid).tolist() if self._kept_keys else ():
            info = info_of(infos, env, self._keys)
            kept[env] = results.logged((info.get("final_info") or {}) if restarted[env] else info, self._kept_keys)
        return kept

    def _read_ending(self, info: Info, successor: np.ndarray, mask: np.ndarray) -> Info:
        """Fills in the rows of an episode that a same-step reset has followed, and returns its last info."""
        if "final_obs" not in info:
            raise ValueError("env uses same-step autoreset, but an episode ended without info['final_obs']")
        last = info.get("final_info") or {}
        successor[:] = self._observations.encode(info["final_obs"])[0]
        mask[:] = True
        self._reader.read(mask, last, info["final_obs"], last.get(_ASKED, [None])[0], ended=True)
        return last

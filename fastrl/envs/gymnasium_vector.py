"""Ordinary Gymnasium environments as a VectorEnv, in this process or spread over workers."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from fastrl.envs.masks import MASK_KEY
from fastrl.envs.results import read_reset, read_step
from fastrl.envs.spaces import Action, Info, Observation, Options
from fastrl.envs.vector_arguments import Seeds, split_reset_mask, spread_seeds
from fastrl.envs.workers import Workers, shares


class Tidied(gymnasium.Wrapper):
    """Gives plain floats and flags, and copies what a same-step reset may overwrite."""

    def reset(self, **keywords: Any) -> tuple[Observation, Info]:
        return read_reset(self.env, **keywords)

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        result = read_step(self.env, action)
        if result.terminated or result.truncated:
            info = {key: copy.deepcopy(value) if key == MASK_KEY else value for key, value in result.info.items()}
            return result._replace(observation=copy.deepcopy(result.observation), info=info)
        return result


def _tidied(env: gymnasium.Env) -> Tidied:
    return env if isinstance(env, Tidied) else Tidied(env)


def local_vector(make: Callable[[], gymnasium.Env], count: int, mode: AutoresetMode) -> SyncVectorEnv:
    envs = SyncVectorEnv([lambda: _tidied(make())] * count, autoreset_mode=mode)
    if len({id(env.unwrapped) for env in envs.envs}) < count:
        raise ValueError("env is a factory that returns the same object each time; it must make a new one")
    return envs


class _Share:
    """A worker's environments. Observations and actions cross the pipe as lists, one entry for each."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int, mode: AutoresetMode) -> None:
        self.envs = local_vector(make, count, mode)
        self.set_attr = self.envs.set_attr
        self.close = self.envs.close

    def call(self, name: str, arguments: tuple[object, ...], keywords: Options) -> tuple[object, ...]:
        return self.envs.call(name, *arguments, **keywords)

    def describe(self) -> tuple[object, ...]:
        envs = self.envs
        return envs.single_observation_space, envs.single_action_space, envs.metadata, envs.render_mode

    def reset(self, seeds: list[int | None], options: Options | None) -> tuple[list[Observation], Info]:
        observations, info = self.envs.reset(seed=seeds, options=options)
        return list(iterate(self.envs.observation_space, observations)), info

    def step(self, actions: list[Action]) -> tuple[object, ...]:
        observations, *rest = self.envs.step(stacked(self.envs.single_action_space, actions))
        return list(iterate(self.envs.observation_space, observations)), *rest


def stacked(space: gymnasium.Space, items: Sequence[Observation | Action]) -> Observation | Action:
    empty: Any = create_empty_array(space, len(items))
    return concatenate(space, items, empty)


def _merge_info(merged: Info, part: Info, share: slice, num_envs: int) -> None:
    for key, value in part.items():
        if isinstance(value, dict):
            _merge_info(merged.setdefault(key, {}), value, share, num_envs)
            continue
        if key not in merged:
            merged[key] = np.full((num_envs, *value.shape[1:]), None if value.dtype == object else 0, value.dtype)
        merged[key] = merged[key].astype(np.result_type(merged[key], value), copy=False)  # Such as 0 here, 0.5 there.
        merged[key][share] = value


class WorkerVectorEnv(VectorEnv):
    """Several environments in each of a few processes."""

    def __init__(self, make: Callable[[], gymnasium.Env], num_envs: int, mode: AutoresetMode, workers: int) -> None:
        self.env_fns = [make] * num_envs  # As Gymnasium's vectors have them.
        self._shares = shares(num_envs, workers)
        self._workers = Workers([functools.partial(_Share, make, s.stop - s.start, mode) for s in self._shares])
        self._latest: list[Observation] = [None] * num_envs
        self.num_envs = num_envs
        self.autoreset_mode = mode
        (description,) = self._workers.call("describe", {0: ()})
        self.single_observation_space, self.single_action_space, self.metadata, self.render_mode = description
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Seeds = None, options: Options | None = None) -> tuple[Observation, Info]:
        seeds = spread_seeds(seed, self.num_envs)
        mask, others = split_reset_mask(options, self.num_envs)
        requests = {
            worker: (seeds[share], (others or None) if mask.all() else {**others, "reset_mask": mask[share]})
            for worker, share in enumerate(self._shares)
            if mask[share].any()
        }
        return self._join(list(requests), self._workers.call("reset", requests))

    def step(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        each = list(iterate(self.action_space, actions))
        if len(each) != self.num_envs:
            raise ValueError(f"actions has {len(each)} entries, expected {self.num_envs}")
        requests = {worker: (each[share],) for worker, share in enumerate(self._shares)}
        replies = self._workers.call("step", requests)
        observations, info = self._join(list(requests), replies)
        rewards, terminated, truncated = (np.concatenate([reply[i] for reply in replies]) for i in (1, 2, 3))
        return observations, rewards, terminated, truncated, info

    def call(self, name: str, *arguments: object, **keywords: object) -> tuple[Any, ...]:
        """Each environment's attribute, or the result of its method."""
        replies = self._workers.call("call", dict.fromkeys(range(len(self._shares)), (name, arguments, keywords)))
        return tuple(value for reply in replies for value in reply)

    get_attr = call

    def set_attr(self, name: str, values: object) -> None:
        """Give each environment its entry of a list or tuple, or else the one value."""
        each = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise ValueError(f"values has {len(each)} entries, expected {self.num_envs}")
        self._workers.call("set_attr", {worker: (name, each[share]) for worker, share in enumerate(self._shares)})

    def render(self) -> tuple[np.ndarray, ...]:
        return self.call("render")

    def close_extras(self, **_: object) -> None:
        self._workers.close()

    def _join(self, workers: list[int], replies: list[tuple]) -> tuple[Observation, Info]:
        info: Info = {}
        for worker, reply in zip(workers, replies, strict=True):
            self._latest[self._shares[worker]] = reply[0]
            _merge_info(info, reply[-1], self._shares[worker], self.num_envs)
        return stacked(self.single_observation_space, self._latest), info

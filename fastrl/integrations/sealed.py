"""One environment of a Gymnasium vector, whose infos and attributes reach the other side as they are.

Worker processes import this module, so it must not import Stable-Baselines3 and, with that, PyTorch.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import gymnasium

from fastrl.envs.gymnasium_vector import Tidied
from fastrl.envs.spaces import Action, Info, Observation, Options

KEY = "sealed"


@dataclasses.dataclass
class Sealed:
    """Gymnasium casts each key of its infos to the type that the first environment gave, but leaves objects alone."""

    info: Info


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def wrapper_names(env: gymnasium.Env) -> set[str]:
    """Of the wrappers' classes and their parents. Unlike a class, a name reaches a worker without an import."""
    names: set[str] = set()
    while isinstance(env, gymnasium.Wrapper):
        names.update(map(full_name, type(env).mro()))
        env = env.env
    return names


class SealingWrapper(Tidied):
    """A vector sends each request to all its environments. Each of these knows its place, and takes its own part."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.place_in_vector = 0

    def reset(
        self, *, seed: int | None = None, options: Options | None = None, **_: object
    ) -> tuple[Observation, Info]:
        own = options[KEY][self.place_in_vector] if options else None
        observation, info = super().reset(seed=seed, options=own or None)
        return observation, {KEY: Sealed(info)}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, {KEY: Sealed(copy.deepcopy(info))} if info else {}

    def serve(self, places: Collection[int], request: str, *arguments: object) -> object:
        return getattr(self, request)(*arguments) if self.place_in_vector in places else None

    def has(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get(self, name: str) -> object:
        return self.env.get_wrapper_attr(name)

    def put(self, name: str, value: object) -> None:
        self.env.set_wrapper_attr(name, value)

    def invoke(self, name: str, arguments: tuple[object, ...], keywords: Options) -> Any:
        return self.env.get_wrapper_attr(name)(*arguments, **keywords)

    def is_wrapped(self, wrapper_name: str) -> bool:
        return wrapper_name in wrapper_names(self.env)

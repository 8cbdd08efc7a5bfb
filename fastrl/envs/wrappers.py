"""Finding a wrapper in a stack of them."""

import reprlib
from typing import TypeVar

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, vector

__all__ = ["find_normalizer", "find_wrapper"]

_Wrapper = TypeVar("_Wrapper")


def layers_of(env: gymnasium.Env | VectorEnv) -> list[object]:
    """From the outermost wrapper to the environment itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper | VectorWrapper) else [env]


def find_wrapper(env: gymnasium.Env | VectorEnv, kind: type[_Wrapper]) -> _Wrapper | None:
    """The outermost layer of `env` that is a `kind`, else None. It does not enter a vector's single envs."""
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(f"env must be a Gymnasium Env or VectorEnv, got {reprlib.repr(env)}")
    if not isinstance(kind, type):
        raise TypeError(f"kind must be a wrapper class, got {reprlib.repr(kind)}")
    return next((layer for layer in layers_of(env) if isinstance(layer, kind)), None)


def find_normalizer(env: gymnasium.Env | VectorEnv) -> NormalizeObservation | vector.NormalizeObservation | None:
    """Gymnasium's NormalizeObservation wrapper around `env`, plain or vectorised, else None."""
    return find_wrapper(env, NormalizeObservation) or find_wrapper(env, vector.NormalizeObservation)

"""After how many steps a Gymnasium environment cuts its episodes, wherever it says so."""

import numbers
from collections.abc import Iterable

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from fastrl._base.values import unboxed
from fastrl.envs.wrappers import layers_of

# TimeLimit has only the second, and environments that count for themselves use either.
ATTRIBUTES = ("max_episode_steps", "_max_episode_steps")


def shortest(limits: Iterable[object]) -> int | None:
    """Of limits that all apply. Whatever is not a count of steps, such as None or -1, is no limit."""
    counts = [limit for limit in map(unboxed, limits) if isinstance(limit, numbers.Real) and 1 <= float(limit) < 2**63]
    return min((int(float(count)) for count in counts), default=None)


def longest(limits: Iterable[int | None]) -> int | None:
    """Of several environments."""
    each = list(limits)
    return None if None in each else max(filter(None, each), default=None)


def declared_limit(env: gymnasium.Env | VectorEnv) -> int | None:
    """By the TimeLimit wrappers, else the spec, else an attribute. It does not enter a vector's single envs."""
    layers = layers_of(env)
    # A spec shows only the outermost TimeLimit, and none around an environment that has no id.
    wrapped = shortest(getattr(layer, ATTRIBUTES[1]) for layer in layers if isinstance(layer, TimeLimit))
    if wrapped:
        return wrapped
    spec = env.spec
    # A vector's spec keeps the registered limit, and has a given one among its arguments.
    specified = None if spec is None else spec.kwargs.get("max_episode_steps") or spec.max_episode_steps
    return shortest([specified]) or shortest(getattr(layer, name, None) for layer in layers for name in ATTRIBUTES)

"""What every `load_state_dict` checks before it changes anything."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastrl._base import checks

State = dict[str, Any]


def require_keys(name: str, mapping: object, keys: Collection[str]) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{name} must be a dict, got {reprlib.repr(mapping)}")
    for key in mapping:
        if key not in keys:
            raise ValueError(f"{name} has an unknown entry {key!r:.60}; {checks.suggestion(key, keys)}")
    for key in keys:
        if key not in mapping:
            raise ValueError(f"{name} lacks the entry {key!r}; expected {', '.join(keys)}")


def generator_state(rng: np.random.Generator) -> State:
    return dict(rng.bit_generator.state)


def restored_generator(state: Any) -> np.random.Generator:
    bits = np.random.PCG64(0)
    try:
        bits.state = state
    except (TypeError, ValueError, LookupError, OverflowError):
        raise ValueError(f"state's rng must be a PCG64 state, got {reprlib.repr(state)}") from None
    # With an even increment the stream can be constant, and rejection sampling would never end.
    if bits.state["state"]["inc"] % 2 == 0:
        raise ValueError("state's rng must have an odd increment, got an even one")
    return np.random.Generator(bits)

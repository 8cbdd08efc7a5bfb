"""Fast, trustworthy reinforcement learning on a CPU."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing fastrl loads neither Numba nor TensorFlow.
_HOMES = {
    "ActionBins": "arrays",
    "NoiseTable": "arrays",
    "PrioritizedReplayBuffer": "arrays",
    "ReplayBuffer": "arrays",
    "RunningStats": "arrays",
    "gae": "arrays",
    "split_paths": "arrays",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastrl' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fastrl.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

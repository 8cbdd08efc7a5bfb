"""Fast, trustworthy reinforcement learning on a CPU."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that importing fastrl loads neither Numba nor TensorFlow.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from fastrl import *` must not replace a user's own `envs` or `rewards`.
__all__ = [name for name in _names if name not in ("arrays", "envs", "integrations", "parts", "rewards", "statistics")]

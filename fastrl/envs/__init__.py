"""The compiled-environment contract, the built-in environments, and the bridge to and from Gymnasium."""

from fastrl._base.lazy import lazy_names

# Lazy, so that a worker process loads Numba only if its environment needs it.
__getattr__, __dir__ = lazy_names(__name__, {"make_vec": "source"})

"""Checks stored state against the live state that it is to replace."""

from typing import Any

import numpy as np


def checked_like(live: Any, stored: object, name: str = "state") -> Any:
    """A copy of `stored`, provided that it has the keys, types and shapes of `live` and is finite."""
    if isinstance(live, dict):
        if not isinstance(stored, dict) or stored.keys() != live.keys():
            found = sorted(stored) if isinstance(stored, dict) else type(stored).__name__
            raise ValueError(f"{name} must hold {sorted(live)}, got {found}")
        return {key: checked_like(live[key], stored[key], f"{name}[{key!r}]") for key in live}
    if isinstance(live, np.ndarray):
        if not isinstance(stored, np.ndarray) or (stored.dtype, stored.shape) != (live.dtype, live.shape):
            found = f"{stored.dtype} {stored.shape}" if isinstance(stored, np.ndarray) else type(stored).__name__
            raise ValueError(f"{name} must be {live.dtype} of shape {live.shape}, got {found}")
        if not np.isfinite(stored).all():
            raise ValueError(f"{name} must be finite")
        return np.array(stored, order="C")
    if type(stored) is not type(live) or (type(stored) is int and not 0 <= stored < 2**128):
        raise ValueError(f"{name} must be like {live!r}, got {stored!r:.60}")
    return stored

"""The arguments of VectorEnv.reset, as Gymnasium defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl._base.seeds import check_seed
from fastrl.envs.spaces import Options

# One seed that counts up, or one for each environment.
Seeds = int | Sequence[int | None] | np.ndarray | None


def spread_seeds(seed: Any, num_envs: int) -> list[int | None]:
    if seed is None:
        return [None] * num_envs
    if not isinstance(seed, list | tuple) and np.ndim(seed) == 0:
        return [check_seed(seed) + env for env in range(num_envs)]
    if len(seed) != num_envs:
        raise ValueError(f"seed has {len(seed)} entries, expected one for each of {num_envs} environments")
    return [None if each is None else check_seed(each) for each in seed]


def split_reset_mask(options: Options | None, num_envs: int) -> tuple[np.ndarray, Options]:
    """Which environments to reset, and the remaining options."""
    others = dict(options or {})
    mask = np.array(others.pop("reset_mask", np.ones(num_envs, bool)))
    if mask.dtype != bool or mask.shape != (num_envs,):
        raise ValueError(f"reset_mask must hold {num_envs} booleans, got {mask.dtype} of shape {mask.shape}")
    if not mask.any():
        raise ValueError("reset_mask must have at least one True")
    return mask, others

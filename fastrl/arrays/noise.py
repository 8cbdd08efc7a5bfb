"""Exploration noise for continuous actions, drawn separately for each environment."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, generator_state, require_keys, restored_generator


class _Noise:
    """x <- x + pull (mean - x) + spread N(0, 1), starting from the mean."""

    def __init__(
        self, num_envs: int, shape: int | tuple[int, ...], mean: ArrayLike, sigma: ArrayLike, seed: int
    ) -> None:
        shape = _inputs.shape_of("shape", shape)
        batch_shape = (checks.integer("num_envs", num_envs, 1), *shape)
        self._mean = _per_dimension("mean", _inputs.floats("mean", mean), shape)
        self._spread = _per_dimension("sigma", _inputs.non_negative("sigma", sigma), shape)
        self._pull = 1.0
        self._rng = _inputs.seeded(seed)
        self._offsets = _inputs.zeros(f"noise of shape {batch_shape}", batch_shape, np.float64)

    def __call__(self) -> np.ndarray:
        """The next noise: float32 (num_envs, *shape)."""
        steps = self._spread * self._rng.standard_normal(self._offsets.shape)
        self._offsets = (1 - self._pull) * self._offsets + steps
        return (self._mean + self._offsets).astype(np.float32)

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Start afresh in the environments flagged in `ended`, or in all."""
        self._offsets[_inputs.mask("ended", ended, self._offsets.shape[:1])] = 0

    def state_dict(self) -> State:
        return {"offsets": self._offsets.copy(), "rng": generator_state(self._rng)}

    def load_state_dict(self, state: State) -> None:
        require_keys("state", state, ("offsets", "rng"))
        offsets = _inputs.floats("state's offsets", state["offsets"], self._offsets.shape, np.float64)
        self._rng = restored_generator(state["rng"])
        self._offsets = offsets.copy()


class GaussianNoise(_Noise):
    """Independent normal noise. `mean` and `sigma` are numbers, or arrays of `shape`."""

    def __init__(
        self,
        num_envs: int,
        shape: int | tuple[int, ...],
        *,
        sigma: ArrayLike = 0.1,
        mean: ArrayLike = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(num_envs, shape, mean, sigma, seed)


class OrnsteinUhlenbeckNoise(_Noise):
    """Noise correlated in time: x <- x + theta (mean - x) dt + sigma sqrt(dt) N(0, 1), from x = mean."""

    def __init__(
        self,
        num_envs: int,
        shape: int | tuple[int, ...],
        *,
        sigma: ArrayLike = 0.2,
        mean: ArrayLike = 0.0,
        theta: float = 0.15,
        dt: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__(num_envs, shape, mean, sigma, seed)
        dt = checks.real("dt", dt, positive=True)
        self._pull = checks.real("theta * dt", checks.real("theta", theta, 0) * dt, 0, 1)
        self._spread *= math.sqrt(dt)


def _per_dimension(name: str, array: np.ndarray, shape: _inputs.Shape) -> np.ndarray:
    if array.shape not in ((), shape):
        raise ValueError(f"{name} must be a number or have shape {shape}, got shape {array.shape}")
    return array.astype(np.float64)

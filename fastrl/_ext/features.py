"""The state features of REPS."""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.jit import inlined, kernel

TIME_FEATURES = 4


class Basis(NamedTuple):
    """f = [o, o^2, u, u^2, u^3, 1, sin(waves @ [o, 1])], with o clipped to its bounds and u = step * time_scale."""

    low: np.ndarray
    high: np.ndarray
    time_scale: float
    waves: np.ndarray


@inlined
def _features(basis: Basis, observation: np.ndarray, step: int, out: np.ndarray) -> None:
    size = len(observation)
    time = step * basis.time_scale
    for i in range(size):
        out[i] = min(max(np.float64(observation[i]), basis.low[i]), basis.high[i])
        out[size + i] = out[i] ** 2
    out[2 * size] = time
    out[2 * size + 1] = time**2
    out[2 * size + 2] = time**3
    out[2 * size + 3] = 1.0
    for k in range(len(basis.waves)):
        phase = basis.waves[k, size]
        for i in range(size):
            phase += basis.waves[k, i] * out[i]
        out[2 * size + TIME_FEATURES + k] = math.sin(phase)


@kernel
def feature_differences(
    basis: Basis,
    observations: np.ndarray,
    successors: np.ndarray,
    steps: np.ndarray,
    discounts: np.ndarray,
    current: np.ndarray,
    differences: np.ndarray,
) -> None:
    """discount * f(successor) - f(observation) for each row of whole episodes, laid end to end."""
    for row in range(len(observations)):
        if steps[row] == 0:
            _features(basis, observations[row], 0, current)
        _features(basis, successors[row], steps[row] + 1, differences[row])
        for j in range(len(current)):
            following = differences[row, j]
            differences[row, j] = discounts[row] * following - current[j]
            current[j] = following

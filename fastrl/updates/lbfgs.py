"""L-BFGS on float32 weights."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # Its submodules load on first use.


def lbfgs(function: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, iterations: int) -> np.ndarray:
    """Minimise a function that returns its value and gradient. Never ends above the start."""
    lowest = math.inf
    best = start

    def in_float64(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal lowest, best
        weights = point.astype(np.float32)
        value, gradient = function(weights)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            # A wall that the line search can back away from, which it cannot from infinity.
            return 0.0 if math.isinf(lowest) else lowest + 1e3 * (1 + abs(lowest)), np.zeros(len(point))
        if value < lowest:
            lowest = value
            best = weights
        return value, gradient.astype(np.float64)

    options = {"maxiter": iterations}
    scipy.optimize.minimize(in_float64, start.astype(np.float64), jac=True, method="L-BFGS-B", options=options)
    return best

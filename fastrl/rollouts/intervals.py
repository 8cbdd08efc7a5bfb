"""95% confidence intervals for what an evaluation measures. They are formulas, so they need no seed."""

import math
from statistics import NormalDist

import numpy as np
import scipy  # Its submodules load on first use.
from numpy.typing import ArrayLike

Interval = tuple[float, float]
_UPPER = 0.975


def mean_interval(samples: ArrayLike) -> Interval | None:
    """Student's, which unlike a bootstrap is wide enough for a handful of samples. None for fewer than two."""
    values = np.asarray(samples, np.float64)
    if len(values) < 2:
        return None
    mean = float(values.mean())
    if values.min() == values.max():
        return mean, mean
    margin = float(scipy.special.stdtrit(len(values) - 1, _UPPER) * values.std(ddof=1)) / math.sqrt(len(values))
    return mean - margin, mean + margin


def rate_interval(flags: np.ndarray) -> Interval:
    """Wilson's, which has a width even where all flags are alike."""
    count = len(flags)
    hits = int(np.count_nonzero(flags))
    z = NormalDist().inv_cdf(_UPPER)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return centre - margin if hits else 0.0, centre + margin if hits < count else 1.0

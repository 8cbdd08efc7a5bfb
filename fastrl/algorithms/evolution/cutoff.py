"""A limit on the length of training episodes that grows as they reach it."""

import math
from typing import Any, NamedTuple

import numpy as np

MAX_CUTOFF = 2**40


class Cutoff(NamedTuple):
    first: int
    share: float
    factor: float

    def after(self, limit: int, lengths: np.ndarray) -> int:
        grows = np.count_nonzero(lengths >= limit) / len(lengths) >= self.share
        return min(math.floor(self.factor * limit), MAX_CUTOFF) if grows else limit


def read_cutoff(text: Any) -> Cutoff:
    problem = f"episode_cutoff must be adaptive:STEPS,SHARE,FACTOR, such as adaptive:100,0.5,2; got {text!r}"
    if not isinstance(text, str):
        raise TypeError(problem)
    try:
        kind, numbers = text.split(":")
        first, share, factor = numbers.split(",")
        cutoff = Cutoff(int(first), float(share), float(factor))
    except ValueError:
        raise ValueError(problem) from None
    if kind.strip() != "adaptive" or not (0 < cutoff.first <= MAX_CUTOFF and 0 < cutoff.share <= 1):
        raise ValueError(problem)
    if not cutoff.first + 1 <= cutoff.factor * cutoff.first <= MAX_CUTOFF**2:
        raise ValueError(f"episode_cutoff's factor must be finite and add at least a step, got {text!r}")
    return cutoff


def check_cutoff(_: str, text: Any) -> str:
    read_cutoff(text)
    return text

"""A limit on the length of training episodes that grows as they reach it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import UNLIMITED
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.run import Run

MAX_CUTOFF = 2**40


class Cutoff(NamedTuple):
    first: int
    share: float
    factor: float


def read_cutoff(text: object) -> Cutoff:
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


def check_cutoff(_: str, text: str) -> str:
    read_cutoff(text)
    return text


@dataclasses.dataclass(frozen=True, kw_only=True)
class CutoffSettings:
    episode_cutoff: str | None = setting(
        None,
        f.optional(check_cutoff),
        "A growing limit on training episodes: adaptive:L,P,K cuts them at L steps, and multiplies L by K when a"
        " share P of them reach it.",
    )


class EpisodeCutoff:
    def __init__(self, rule: Cutoff) -> None:
        self._rule = rule
        self.steps = rule.first

    @classmethod
    def if_enabled(cls, run: Run) -> "EpisodeCutoff | None":
        text = run.settings_of(CutoffSettings).episode_cutoff
        return None if text is None else run.learned.add(cls(read_cutoff(text)))

    def adapt(self, lengths: np.ndarray) -> Metrics:
        """To a generation's episodes. The metric is the limit that they had."""
        metrics: Metrics = {"episode_cutoff": self.steps}
        if np.count_nonzero(lengths >= self.steps) / len(lengths) >= self._rule.share:
            self.steps = min(math.floor(self._rule.factor * self.steps), MAX_CUTOFF)
        return metrics

    def state_dict(self) -> Tree:
        return {"cutoff": self.steps}

    def load_state_dict(self, state: Tree) -> None:
        self.steps = checks.integer("the episode cutoff", state["cutoff"], 1, UNLIMITED)

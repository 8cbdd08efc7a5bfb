"""Runs an agent's reward sources, and merges their scores with the environment's rewards."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._base.schedules import Schedule, check_schedule, value_at
from fastrl._base.treefile import Tree, check_storable
from fastrl._base.values import number, unboxed
from fastrl.arrays import RewardHandler, RewardStream
from fastrl.envs.spaces import numeric
from fastrl.rewards.source import Context, RewardSource, name_of
from fastrl.rewards.steps import Steps, joined
from fastrl.storage.history import Metrics

_RESERVED = ("env", "merged", "reward", "info")


def _stream(name: str, source: RewardSource) -> RewardStream:
    of = f"of the reward source {name}"
    low = -math.inf if source.clip_low is None else checks.real(f"clip_low {of}", source.clip_low)
    high = math.inf if source.clip_high is None else checks.real(f"clip_high {of}", source.clip_high, low)
    checks.boolean(f"trains_first {of}", source.trains_first)
    return RewardStream(clip_low=low, clip_high=high, normalize=checks.boolean(f"normalize {of}", source.normalize))


def _scale(name: str, source: RewardSource) -> Schedule:
    check = check_schedule if isinstance(source.scale, str) else checks.real
    return check(f"the scale of the reward source {name}", source.scale)


def _checked_scores(name: str, scores: object, count: int) -> np.ndarray:
    array = numeric(f"the scores of the reward source {name}", scores)
    if array.shape != (count,):
        raise ValueError(f"the reward source {name} must score each step: got shape {array.shape}, expected ({count},)")
    if not np.isfinite(array).all():
        raise NonFiniteError(f"the reward source {name} gave the score {array[~np.isfinite(array)][0]}")
    return array.astype(np.float64)


def _checked_metrics(name: str, metrics: object) -> Metrics:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(unboxed(x), numbers.Real) for x in metrics.values()):
        raise TypeError(
            f"train of the reward source {name} must return None or a dict of numbers, got {reprlib.repr(metrics)}"
        )
    for key in metrics.keys() & {"scale", "moving_mean", "moving_variance"}:
        raise ValueError(f"train of the reward source {name} returned {key!r}, but fastrl logs {name}/{key} itself")
    return {f"{name}/{key}": number(key, value) for key, value in metrics.items()}


class RewardMixer:
    """An iteration is a `merge` for each of its batches, then one `train`."""

    def __init__(self, sources: Sequence[RewardSource], context: Context, use_env_rewards: bool) -> None:
        self.sources: dict[str, RewardSource] = {}
        for source in sources:
            name = name_of(source)
            if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED:
                raise ValueError(f"a reward source's name must be an identifier other than {_RESERVED}, got {name!r}")
            if name in self.sources:
                raise ValueError(f"two reward sources are named {name!r}; give one of them another name")
            self.sources[name] = source
        streams = {name: _stream(name, source) for name, source in self.sources.items()}
        self.read_scales()
        self._handler = RewardHandler(streams, use_env_rewards=use_env_rewards)
        for name, source in self.sources.items():
            source.start(context)
            if not isinstance(state := source.state_dict(), dict):
                raise TypeError(f"state_dict of the reward source {name} must return a dict, got {reprlib.repr(state)}")
            check_storable(f"the state of {name}", state)
        self._begin()

    def read_scales(self) -> None:
        self._scales = {name: _scale(name, source) for name, source in self.sources.items()}

    def _begin(self) -> None:
        self._batches: list[Steps] = []
        self._scores: dict[str, list[np.ndarray]] = {name: [] for name in ("env", *self.sources, "merged")}
        self._metrics: Metrics = {}

    def merge(self, steps: Steps, progress: float, first: bool = True) -> np.ndarray:
        """The reward of each step, at that share of the run. Further batches of an iteration are not `first`."""
        if first:
            self._begin()
            self._train(steps, True)
        scores: dict[str, np.ndarray | None] = {}
        for name, source in self.sources.items():
            given = source.score(steps)
            scores[name] = None if given is None else _checked_scores(name, given, len(steps))
        scales = {name: value_at(scale, progress) for name, scale in self._scales.items()}
        merged = self._handler.merge(steps.rewards, scores, lengths=steps.lengths, scales=scales)
        self._batches.append(steps)
        for name, values in {"env": steps.rewards, **scores, "merged": merged}.items():
            self._scores[name] += [] if values is None else [values]
        return merged

    def _train(self, steps: Steps, first: bool) -> None:
        for name, source in self.sources.items():
            if source.trains_first == first:
                self._metrics |= _checked_metrics(name, source.train(steps))

    def train(self) -> Metrics:
        """Trains on the iteration's batches. The metrics hold each stream's mean as it was scored."""
        self._train(joined(self._batches), False)
        metrics = {
            f"reward/{name}": float(np.concatenate(parts).mean(dtype=np.float64)) if parts else math.nan
            for name, parts in self._scores.items()
        }
        merging = self._handler.metrics
        for name, source in self.sources.items():
            metrics[f"{name}/scale"] = merging[f"{name}_scale"]
            if source.normalize:
                metrics |= {f"{name}/moving_{moment}": merging[f"{name}_{moment}"] for moment in ("mean", "variance")}
        metrics |= self._metrics
        self._begin()
        return metrics

    def state_dict(self) -> Tree:
        sources = {name: source.state_dict() for name, source in self.sources.items()}
        return {"handler": self._handler.state_dict(), "sources": sources}

    def load_state_dict(self, state: Tree) -> None:
        if set(state["sources"]) != set(self.sources):
            raise ValueError(f"the state is of the reward sources {list(state['sources'])}, not {list(self.sources)}")
        self._handler.load_state_dict(state["handler"])
        for name, source in self.sources.items():
            source.load_state_dict(state["sources"][name])

"""What the updates of one off-policy iteration get from the replay, and what they record."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np

from fastrl._base.schedules import Numbers, Schedule
from fastrl.policies.actor import Actor
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.updates.loss_terms import Terms
from fastrl.updates.transitions import Minibatches


class Cycle:
    """One iteration's steps, and the metrics of the updates that follow them. In a burst, each number is an array."""

    def __init__(self, run: Run[OffPolicySettings], start: int | np.ndarray) -> None:
        self.start = start
        self.end = start
        self.learning_rate = run.scheduled_at(run.settings.learning_rate, start)
        # The run's own metrics, where they change within the cycle.
        self.counters: Mapping[str, Numbers] = {}
        self._term_names = run.terms.metric_names if run.terms else []
        self._recorded: dict[str, list[Numbers]] = {}

    def record(self, outputs: Mapping[str, Numbers]) -> None:
        """Each has a value for every update, or one for all."""
        for name, values in outputs.items():
            if isinstance(self.start, np.ndarray):
                mean = np.ascontiguousarray(values).reshape(len(self.start), -1).mean(axis=1).astype(float)
            else:
                mean = float(np.mean(values))
            self._recorded.setdefault(name, []).append(mean)

    def means(self, *names: str) -> dict[str, Numbers]:
        """Those of any loss terms follow. NaN for those that nothing has recorded."""
        recorded = {name: self._recorded.get(name, [math.nan]) for name in (*names, *self._term_names)}
        return {**self.counters, **{name: sum(values) / len(values) for name, values in recorded.items()}}


def _by_window(starts: np.ndarray) -> np.ndarray:
    """The order that puts interleaved windows one after another."""
    return np.arange(starts.size).reshape(starts.shape).T.ravel()


@dataclasses.dataclass(eq=False)
class Sample:
    """What a run of updates needs, or in a burst several runs."""

    run: Run
    minibatches: Minibatches
    positions: np.ndarray  # update i stands for the environment steps from positions[i] to positions[i + 1]
    cycle: Cycle
    updates_before: list[int]  # each run of updates
    indices: np.ndarray | None = None  # where priorities are kept
    masks: np.ndarray | None = None  # the actions that each observation allowed

    @property
    def learning_rate(self) -> Numbers:
        return self.cycle.learning_rate

    def scheduled(self, schedule: Schedule) -> Numbers:
        is_burst = isinstance(self.cycle.start, np.ndarray)
        return self.run.scheduled_at(schedule, self.cycle.start if is_burst else self.positions[0])

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """Of the first run of updates."""
        return self.run.rng("updates", self.updates_before[0])

    def outputs(self, index: int, actor: Actor, weights: np.ndarray) -> np.ndarray:
        """Of the actor with those weights, for the observations of that minibatch."""
        columns = self.minibatches.columns
        rows = columns["observations"][index]
        if not actor.spec.recurrent:
            return actor.spec.predict(weights, actor.scaling, rows, 1)
        starts = columns["starts"][index]
        by_window = _by_window(starts)
        memories = columns["memories"][index, by_window, 0]
        return actor.spec.trace(weights, actor.scaling, rows[by_window], 1, memories, ~starts.T.ravel()).outputs

    def allowed(self, index: int) -> np.ndarray | None:
        """Any masks of that minibatch, in the order of its `outputs`."""
        if self.masks is None:
            return None
        starts = self.minibatches.columns.get("starts")
        return self.masks[index] if starts is None else self.masks[index, _by_window(starts[index])]

    def with_terms(self, terms: Terms) -> "Sample":
        """With the user's loss terms, and the columns that they need, in its minibatches."""
        minibatches = self.minibatches
        runs = len(self.updates_before)
        each = minibatches.length // runs
        weights = self.run.term_weights(np.atleast_1d(self.cycle.start))
        columns = {"term_weights": weights.repeat(each, axis=0)}
        if "term_noise" in terms.columns:
            shape = each, *minibatches.columns["observations"].shape[1:]
            rngs = (self.run.rng("term noise", before) for before in self.updates_before)
            columns["term_noise"] = np.concatenate([rng.standard_normal(shape, np.float32) for rng in rngs])
        return dataclasses.replace(
            self, minibatches=dataclasses.replace(minibatches.with_columns(**columns), terms=terms)
        )

    def action_noise(self, count: int) -> np.ndarray:
        """That many standard normal arrays, each shaped like the minibatches' actions."""
        rngs = [self.rng, *(self.run.rng("updates", before) for before in self.updates_before[1:])]
        length, *shape = self.minibatches.columns["actions"].shape
        draws = [rng.standard_normal((count, length // len(rngs), *shape), np.float32) for rng in rngs]
        return np.concatenate(draws, axis=1)

"""The one loop of the algorithms with a replay: explore and store, then learn from what is drawn.

With more environments than `train_every`, an iteration does one round of updates for each multiple that it passed. The
replay holds raw observations, and each round scales them by the current statistics. Priorities are absolute TD errors,
and change after each round. An n-step return stops at an episode's end, and bootstraps through a time limit. Metrics
that come from updates are NaN in iterations that have none.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Protocol

from fastrl._base.schedules import Numbers
from fastrl._ext.rollout import Batch
from fastrl.graphs.seam import Outputs
from fastrl.training.bursts import Bursts
from fastrl.training.logged_steps import Prefill
from fastrl.training.offline import OfflineSettings
from fastrl.training.replay import Replay
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.training.samples import Cycle, Sample


class Pacer(Protocol):
    """Decides when the updates come, in place of every train_every steps."""

    def observe(self, step: Batch) -> bool:
        """One step of each environment. Returns whether updates are due after it."""

    def take_updates(self) -> int:
        """How many are due now."""


def _learn_with_terms(learn: Callable[[Sample], Outputs], sample: Sample) -> Outputs:
    terms = sample.run.terms
    assert terms
    outputs = learn(sample.with_terms(terms))
    if not outputs.keys() >= set(terms.metric_names):
        raise ValueError("this algorithm's step leaves loss_terms out of its loss; batch.with_terms adds them")
    return outputs


class OffPolicyLoop:
    """`learn(sample)` takes the updates, and returns their outputs.

    `watch` sees each step as in a Behaviour. `after_learning(sample)` follows each call of `learn`, and returns further
    metrics. These and a `pacer` need Python between iterations, so they rule out bursts, as `in_bursts=False` and
    hindsight do.

    Any demonstrations fill the replay first. With OfflineSettings, they may be all that it ever holds.
    """

    def __init__(
        self,
        run: Run[OffPolicySettings],
        replay: Replay,
        learn: Callable[[Sample], Outputs],
        *,
        watch: Callable[..., None] | None = None,
        after_learning: Callable[[Sample], Mapping[str, Numbers]] | None = None,
        pacer: Pacer | None = None,
        in_bursts: bool = True,
    ) -> None:
        self._run = run
        self._replay = replay
        self._learn = functools.partial(_learn_with_terms, learn) if run.terms else learn
        self._watch = watch
        self._after_learning = after_learning
        self._pacer = pacer
        needs_python = watch or after_learning or pacer or run.settings.hindsight
        self._bursts = Bursts(run, replay, replay.explorer, wanted=in_bursts and not needs_python)
        self._is_offline = run.settings_of(OfflineSettings).offline
        run.learned.add(Prefill(run, replay, is_required=self._is_offline))
        if self._is_offline:
            run.keep_in_step(self._count_updates_as_steps)

    def _count_updates_as_steps(self) -> None:
        self._run.steps_per_iteration = self._run.settings.gradient_steps

    def iterate(self) -> Cycle:
        """One iteration or, where a burst is possible, many at once."""
        if self._is_offline:
            return self._iterate_offline()
        if cycle := self._bursts.play(self._learn):
            return cycle
        pacer = self._pacer
        cycle = self._replay.fill(self._watch, pacer.observe if pacer else None)
        return self._update(cycle, pacer.take_updates() if pacer else self._replay.updates_earned(cycle))

    def _iterate_offline(self) -> Cycle:
        run = self._run
        cycle = self._update(Cycle(run, run.steps), run.settings.gradient_steps)
        cycle.end = run.steps = run.updates
        return cycle

    def _update(self, cycle: Cycle, updates: int) -> Cycle:
        for sample in self._replay.samples(cycle, updates):
            outputs = self._learn(sample)
            self._replay.prioritize(sample, outputs)
            cycle.record(outputs)
            if self._after_learning:
                cycle.record(self._after_learning(sample))
        return cycle

"""TD7's policy checkpoints: keep the policy whose worst training episode was best (arXiv 2306.02451, section 5.2)."""

import dataclasses
import math
import sys
import warnings
from collections.abc import Callable

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run

# Stands for infinity, which a file does not hold.
_HUGE = sys.float_info.max
# An assessment in which no episode has ended after this many steps of each environment gets a warning.
PATIENCE = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyCheckpointSettings:
    policy_checkpoints: bool = setting(
        True,
        f.flag,
        "Update only between episodes, and keep as agent.policy the actor whose worst assessed episode was best.",
    )
    assessment_episodes: int = setting(
        20,
        f.count,
        "The largest number of episodes that assess one actor. Before assessment_after, one episode does.",
        needs=f.when("policy_checkpoints"),
        change=f.ANY_TIME,
    )
    assessment_after: int = setting(
        750_000,
        checks.integer,
        "The number of updates after which an actor is assessed on assessment_episodes episodes.",
        needs=f.when("policy_checkpoints"),
        change=f.ANY_TIME,
    )
    assessment_reset: float = setting(
        0.9,
        f.fraction,
        "The factor by which the return to beat is multiplied, once, at assessment_after.",
        needs=f.when("policy_checkpoints"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass
class _Progress:
    best: float = -_HUGE  # the worst return of the policy that was kept
    is_thorough: bool = False  # whether assessment_after has been reached
    owed_steps: int = 0  # that have had no updates yet
    # Of the present assessment:
    age: int = 0  # the steps of each environment
    episodes: int = 0
    worst: float = _HUGE


class PolicyCheckpoints:
    """A Pacer that holds the updates back while the acting policy is assessed. If that passes, it calls `keep`."""

    def __init__(self, run: Run[OffPolicySettings], keep: Callable[[], None]) -> None:
        self._run = run
        self._keep = keep
        self._progress = _Progress()
        self._is_over = False

    @property
    def best_return(self) -> float:
        """NaN until a policy has been kept."""
        return math.nan if self._progress.best == -_HUGE else self._progress.best

    def _episodes_needed(self) -> int:
        settings = self._run.settings_of(PolicyCheckpointSettings)
        progress = self._progress
        if not progress.is_thorough and self._run.updates >= settings.assessment_after:
            progress.is_thorough = True
            # The paper's product would raise a negative bar, when the point is to lower it.
            progress.best = max(progress.best - (1 - settings.assessment_reset) * abs(progress.best), -_HUGE)
        return settings.assessment_episodes if progress.is_thorough else 1

    def observe(self, step: Batch) -> bool:
        run = self._run
        progress = self._progress
        if run.steps <= run.settings.learning_starts:
            return False
        progress.owed_steps += min(int(step.valid.sum()), run.steps - run.settings.learning_starts)
        progress.age += 1
        # An episode that is older than the assessment was begun by another policy.
        counts = (step.terminated | step.truncated) & (step.episode_steps < progress.age)
        if not counts.any():
            if progress.age == PATIENCE and not progress.episodes:
                warnings.warn(
                    f"updates wait for the end of an episode, and none has come in {PATIENCE:,} steps;"
                    " give the environment a time limit, or set policy_checkpoints=False",
                    stacklevel=2,
                )
            return False

        needed = self._episodes_needed()
        progress.episodes += int(counts.sum())
        progress.worst = min(progress.worst, float(step.episode_returns[counts].min()))
        has_failed = progress.worst < progress.best
        self._is_over = has_failed or progress.episodes >= needed
        if self._is_over and not has_failed:
            progress.best = progress.worst
            self._keep()
        return self._is_over

    def take_updates(self) -> int:
        if not self._is_over:
            return 0
        settings = self._run.settings
        progress = self._progress
        updates = progress.owed_steps * settings.gradient_steps // settings.train_every
        paid_steps = math.ceil(updates * settings.train_every / settings.gradient_steps)
        self._progress = _Progress(progress.best, progress.is_thorough, progress.owed_steps - paid_steps)
        self._is_over = False
        return updates

    def state_dict(self) -> Tree:
        return dataclasses.asdict(self._progress)

    def load_state_dict(self, state: Tree) -> None:
        checks.fits_in_memory("the assessment's owed_steps", 8 * state["owed_steps"])
        self._progress = _Progress(**state)
        self._is_over = False

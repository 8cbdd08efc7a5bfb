"""Truncated quantile critics (Kuznetsov et al. 2020, arXiv 2005.04269)."""

import dataclasses
import functools

from fastrl._base import checks
from fastrl.algorithms.sac import SAC, SACLearner, SACSettings, SACStep
from fastrl.graphs.library import Tensor, tf
from fastrl.options import expert, pretraining
from fastrl.policies.critic import MAX_CRITICS
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.agent import Agent
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.updates.inputs import Inputs
from fastrl.updates.losses import Loss
from fastrl.updates.quantiles import quantile_huber_loss
from fastrl.updates.transitions import Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TQCSettings(SACSettings):
    num_critics: int = setting(
        2,
        functools.partial(f.count, maximum=MAX_CRITICS),
        "The number of critics, whose quantiles are pooled in the targets.",
    )
    quantiles: int = setting(25, f.count, "The number of quantiles of the return that each critic estimates.")
    dropped_quantiles: int = setting(
        2,
        checks.integer,
        "The number of highest quantiles that the targets leave out, for each critic.",
        change=f.ON_LOAD,
    )

    def check_together(self) -> None:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles must be less than quantiles={self.quantiles}, got {self.dropped_quantiles}"
            )
        pairs = (self.num_critics * self.quantiles) ** 2 * self.batch_size
        checks.fits_in_memory(f"quantiles={self.quantiles:,} with batch_size={self.batch_size:,}", 16 * pairs)


def truncated(pooled: Tensor, dropped: int) -> Tensor:
    """Each row without its `dropped` highest values."""
    return tf.sort(pooled, axis=1)[:, :-dropped] if dropped else pooled


@dataclasses.dataclass(frozen=True)
class TQCStep(SACStep):
    """SAC's step, with critics that each estimate several quantiles."""

    dropped: int  # of all the critics' quantiles together

    def pooled(self, critics: Tensor, inputs: Inputs, actions: Tensor) -> Tensor:
        return tf.concat(self.model.outputs(critics, inputs, actions), axis=1)

    def value(self, critics: Tensor, inputs: Inputs, actions: Tensor) -> Tensor:
        """The mean of all quantiles. The actor's are not truncated."""
        return tf.reduce_mean(self.pooled(critics, inputs, actions), axis=1)

    def targets(self, critics: Tensor, inputs: Inputs, actions: Tensor, bonus: Tensor, batch: Transitions) -> Tensor:
        """One for each of the successor's quantiles that is kept."""
        kept = truncated(self.pooled(critics, inputs, actions), self.dropped)
        return batch.targets(kept + bonus[:, None])

    def value_loss(self, critics: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor) -> Loss:
        """The quantile loss, averaged over critics, quantiles, targets and rows."""
        estimates = self.model.outputs(critics, inputs, batch.actions)
        pooled = tf.concat(estimates, axis=1)
        losses = tf.add_n([quantile_huber_loss(quantiles, targets) for quantiles in estimates]) / pooled.shape[1]
        loss = batch.weighted_mean(losses)
        q = tf.reduce_mean(pooled, axis=1)
        errors = tf.abs(q - tf.reduce_mean(targets, axis=1))
        return Loss.of(loss, value_loss=loss, q_mean=batch.mean(q), errors=errors)


class TQCLearner(SACLearner):
    def __init__(self, run: Run[TQCSettings]) -> None:
        settings = run.settings
        step = functools.partial(TQCStep, dropped=settings.num_critics * settings.dropped_quantiles)
        super().__init__(run, step, settings.num_critics, settings.quantiles)


class TQC(Agent[TQCSettings]):
    """SAC with critics that estimate quantiles of the return, and drop the highest against overestimation.

    The paper's `dropped_quantiles` is 0 on HalfCheetah and 5 on Hopper. The actor and `q_values` use the mean of all
    quantiles.
    """

    name = "tqc"
    settings_class = TQCSettings
    uses_clusters = False
    restored_arguments = expert.RESTORED_EXPERT
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values
    clone_behavior = pretraining.clone_behavior
    # All but the learner is SAC's.
    learner_class = TQCLearner
    takes_discrete_actions = False
    build = SAC.build
    iterate = SAC.iterate

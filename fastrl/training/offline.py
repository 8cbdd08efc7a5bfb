"""Learning from a replay of demonstrations alone, without playing a step."""

import dataclasses

import numpy as np

from fastrl._base.schedules import Schedule
from fastrl.graphs.library import Tensor, tf
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.samples import Sample
from fastrl.updates.transitions import Minibatches, Transitions

# What only matters while an agent plays.
_ONLINE = ("num_envs", "log_info", "learning_starts", "train_every", "action_noise", "action_noise_std", "param_noise")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineSettings:
    offline: bool = setting(
        False, f.flag, "Learn from the demonstrations alone, without playing. Steps then count updates."
    )
    cloning_coef: Schedule = setting(
        0.4,
        f.positive_schedule,
        "In offline learning, the weight of the actor's distance from the demonstrated actions, relative to the size"
        " of Q.",
        needs=f.when("offline"),
        change=f.ANY_TIME,
    )

    def switched_off(self) -> dict[str, str]:
        names = (*_ONLINE, "policy_checkpoints", "assessment_episodes", "assessment_after", "assessment_reset")
        return dict.fromkeys(names, "offline") if self.offline else {}


def with_cloning_coef(sample: Sample, minibatches: Minibatches) -> Minibatches:
    """Offline, it is a further column of the sample's minibatches."""
    settings = sample.run.settings_of(OfflineSettings)
    if not settings.offline:
        return minibatches
    return minibatches.with_columns(cloning_coef=np.full(minibatches.length, sample.scheduled(settings.cloning_coef)))


def cloning_error(actions: Tensor, batch: Transitions) -> Tensor:
    """Each row's squared distance from the demonstrated action, as a mean over its entries."""
    return tf.reduce_mean(tf.square(actions - batch.actions), axis=1)

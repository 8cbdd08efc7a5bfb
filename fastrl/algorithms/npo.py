"""Policy optimisation with any of the losses and learners of VPG, TRPO and PPO."""

import dataclasses
from typing import TYPE_CHECKING

from fastrl._base.schedules import Schedule
from fastrl.algorithms.ppo import PPO, PPOLearner, PPOLoss, PPOSettings
from fastrl.algorithms.tnpg import TNPG
from fastrl.algorithms.trpo import (
    TRPO,
    LineSearchSettings,
    PenalizedLearner,
    PenaltySettings,
    SurrogateLoss,
    TRPOLearner,
    TrustRegionSettings,
)
from fastrl.algorithms.vpg import VPG, VanillaLoss, VPGLearner
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import EntropySettings
from fastrl.training.agent import Agent
from fastrl.training.baselines import ValueRateSettings
from fastrl.training.fields import same_as, setting
from fastrl.training.parts import Group
from fastrl.training.policy_gradient import (
    KLSettings,
    LearnerClass,
    LossClass,
    PlainPolicySettings,
    PolicyGradientSettings,
    PolicyOptimization,
    TargetKLSettings,
    learn_from,
)
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings
from fastrl.training.trainees import Trainee

LOSSES: dict[str, LossClass] = {"vanilla": VanillaLoss, "surrogate": SurrogateLoss, "surrogate_clip": PPOLoss}
LEARNERS: dict[str, LearnerClass] = {
    "adam": PPOLearner,
    "batch_adam": VPGLearner,
    "trust_region": TRPOLearner,
    "penalized": PenalizedLearner,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoiceSettings(PenaltySettings, TargetKLSettings, KLSettings):
    """Which loss is minimised, and by what."""

    loss: str = setting(
        "surrogate_clip",
        f.one_of(LOSSES),
        "The policy's loss: vanilla (as in VPG), surrogate (as in TRPO) or surrogate_clip (as in PPO).",
        change=f.ON_LOAD,
    )
    optimizer: str = setting(
        "adam",
        f.one_of(LEARNERS),
        "How the policy is improved: adam (in minibatches), batch_adam (one update on the whole batch), trust_region,"
        " or penalized (L-BFGS with a KL penalty).",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizationSettings(
    RewardSettings,
    LineSearchSettings,
    TrustRegionSettings,
    ValueRateSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    """What the losses and learners read. A subclass says which `loss` and `optimizer` it has."""

    clip_range: Schedule = same_as(PPOSettings, "clip_range")
    value_coef: float = same_as(PPOSettings, "value_coef")

    if TYPE_CHECKING:

        @property
        def loss(self) -> str: ...
        @property
        def optimizer(self) -> str: ...

    def check_together(self) -> None:
        if self.value_learning_rate is not None and self.optimizer == "adam" and self.baseline != "linear":
            raise ValueError(
                "value_learning_rate does not apply to optimizer='adam', which has one rate for both networks"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NPOSettings(
    PlainPolicySettings, GrowthSettings, ImageSettings, MemorySettings, ChoiceSettings, OptimizationSettings
):
    pass


def chosen_optimization(run: Run[OptimizationSettings], trainee: Trainee, learned: Group) -> PolicyOptimization:
    """With the loss and the learner that the settings name."""
    settings = run.settings
    jointly = settings.optimizer == "adam"
    return PolicyOptimization(run, trainee, learned, LOSSES[settings.loss], LEARNERS[settings.optimizer], jointly)


class NPO(Agent[NPOSettings]):
    """Policy optimisation with a choice of loss, optimiser, entropy method and baseline, and GAE.

    Each iteration collects steps, predicts the baseline, computes the advantages A, improves the policy and refits the
    baseline. With r as the ratio of the new to the old probability p, `loss="vanilla"` maximises A log p, "surrogate"
    maximises r A, and "surrogate_clip" maximises the lesser of r A and clip(r) A.

    `optimizer="adam"` fits a value network together with the policy. With any other optimiser, that network gets its
    own Adam for `epochs` passes. `baseline="linear"` does not take images.

    `entropy_method="max"` adds the entropy to the reward before any scaling, and needs `normalize_advantages=False`.
    "no_entropy" needs `entropy_coef=0`. In the objective, a `sampled_entropy` is weighted by r, since its gradient
    would otherwise be 0 on average.

    It logs these metrics, as do PPO, TRPO, TNPG and VPG where they apply:

    - `mean_kl` and `largest_kl` are KL(old || new), over the batch's steps.

    - `policy_loss`, `entropy`, `approx_kl` and `gradient_norm` are from before the update, or means over Adam's
    minibatches.

    - `value_loss` is the baseline's fit, and `explained_variance` how much of the returns it predicted beforehand.

    - `step_skipped` says whether the weights stayed as they were, and `backtracks` counts the refused step lengths.

    - `kl_penalty` is the current penalty of the penalised optimiser.
    """

    name = "npo"
    settings_class = NPOSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[NPOSettings]) -> None:
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        self.rewards = Rewards(run)
        self.optimization = chosen_optimization(run, run, run.learned)
        run.add(self.optimization.advantages, "reward_scaler")

    def iterate(self, run: Run[NPOSettings]) -> Metrics:
        return learn_from(run, self.collector.collect(), self.rewards, self.optimization)


# They are NPO with its choices made, and `isinstance` says so.
for special_case in (VPG, TRPO, TNPG, PPO):
    NPO.register(special_case)

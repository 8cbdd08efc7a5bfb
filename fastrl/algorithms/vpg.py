"""The vanilla policy gradient: REINFORCE with a baseline (Williams 1992)."""

import dataclasses

from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.storage.history import Metrics
from fastrl.training.advantages import EntropySettings
from fastrl.training.agent import Agent
from fastrl.training.baselines import Baseline, FittingSettings, ValueRateSettings
from fastrl.training.fields import same_as
from fastrl.training.policy_gradient import (
    KLSettings,
    PlainPolicySettings,
    PolicyAdam,
    PolicyGradientSettings,
    PolicyOptimization,
    learn_from,
)
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings
from fastrl.training.trainees import Trainee
from fastrl.updates.descent import descend_once
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import Coefficients, EntropyBonus, Likelihood, PolicyLoss
from fastrl.updates.tables import Minibatch, Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class VPGSettings(
    RewardSettings,
    PlainPolicySettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    KLSettings,
    ValueRateSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 3e-3)
    value_learning_rate: Schedule | None = same_as(ValueRateSettings, "value_learning_rate", 1e-3)

    # As NPO's settings would say it.
    loss = "vanilla"
    optimizer = "batch_adam"


@dataclasses.dataclass(frozen=True)
class VanillaLoss:
    """-mean(A log p), whose gradient is the policy gradient."""

    model: PolicyAndValue
    bonus: EntropyBonus
    scalars = Coefficients

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: Coefficients) -> Loss:
        likelihood = Likelihood.of(self.model, weights, batch)
        return likelihood.loss(likelihood.log_prob * batch.advantages, self.bonus, batch, scalars)


class VPGLearner:
    """One step of Adam on the whole batch."""

    def __init__(self, run: Run, trainee: Trainee, baseline: Baseline, loss: PolicyLoss) -> None:
        self.run = run
        self.loss = loss
        self.adam = PolicyAdam(run, trainee, baseline)

    def learn(self, table: Table) -> Metrics:
        state, metrics = descend_once(self.run.runner, self.loss, table, self.adam.state, self.adam.scalars(self.loss))
        metrics |= self.adam.report(self.loss, table, state)
        self.adam.adopt(state, 1, metrics)
        return metrics

    def state_dict(self) -> Tree:
        return self.adam.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        self.adam.load_state_dict(state)


class VPG(Agent[VPGSettings]):
    """Vanilla policy gradient: one Adam step on mean(A log p) for each batch."""

    name = "vpg"
    settings_class = VPGSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[VPGSettings]) -> None:
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        self.rewards = Rewards(run)
        self.optimization = PolicyOptimization.of_run(run, VanillaLoss, VPGLearner)

    def iterate(self, run: Run[VPGSettings]) -> Metrics:
        return learn_from(run, self.collector.collect(), self.rewards, self.optimization)

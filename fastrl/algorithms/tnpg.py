"""Truncated natural policy gradient (Duan et al. 2016, arXiv 1604.06778): TRPO without its line search."""

import dataclasses
import functools

from fastrl._base.schedules import Schedule
from fastrl.algorithms.trpo import LineSearchSettings, SurrogateLoss, TRPOLearner, TRPOSettings, TrustRegionSettings
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.storage.history import Metrics
from fastrl.training.advantages import EntropySettings
from fastrl.training.agent import Agent
from fastrl.training.baselines import ValueRateSettings
from fastrl.training.fields import same_as
from fastrl.training.policy_gradient import PlainPolicySettings, PolicyGradientSettings, PolicyOptimization, learn_from
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class TNPGSettings(
    RewardSettings,
    PlainPolicySettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    TrustRegionSettings,
    ValueRateSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    learning_rate: Schedule = same_as(TRPOSettings, "learning_rate")
    # Damping keeps the one step that is tried below the bound.
    cg_damping: float = same_as(TrustRegionSettings, "cg_damping", 0.1)

    # As NPO's settings would say it.
    loss = "surrogate"
    optimizer = "trust_region"
    line_search_steps = 1


class TNPG(Agent[TNPGSettings]):
    """Truncated natural policy gradient: TRPO that tries the full step only."""

    name = "tnpg"
    settings_class = TNPGSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[TNPGSettings]) -> None:
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        self.rewards = Rewards(run)
        one_try = LineSearchSettings(line_search_steps=run.settings.line_search_steps)
        learner = functools.partial(TRPOLearner, line_search=one_try)
        self.optimization = PolicyOptimization.of_run(run, SurrogateLoss, learner)

    def iterate(self, run: Run[TNPGSettings]) -> Metrics:
        return learn_from(run, self.collector.collect(), self.rewards, self.optimization)

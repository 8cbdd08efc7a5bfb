"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import dataclasses
import functools
from typing import NamedTuple

from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor, tf
from fastrl.options.adversary import Adversary, AdversarySettings
from fastrl.options.relearning import RelearningSettings, Student, query_with_student
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import Advantages, EntropySettings, entropy_bonus
from fastrl.training.agent import Agent
from fastrl.training.baselines import Baseline, new_baseline
from fastrl.training.fields import same_as, setting
from fastrl.training.policy_gradient import (
    KLSettings,
    PlainPolicySettings,
    PolicyAdam,
    PolicyGradientSettings,
    TargetKLSettings,
    model_of,
    with_any_terms,
)
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings
from fastrl.training.trainees import Trainee
from fastrl.updates.descent import AdamStep
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import EntropyBonus, PolicyLoss
from fastrl.updates.tables import Minibatch, Table


def _fits_values_too(settings: "PPOSettings") -> bool:
    return settings.optimizer == "adam" and settings.baseline != "linear"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOLossSettings:
    clip_range: Schedule = setting(
        0.2,
        f.positive_schedule,
        "How far the ratio of new to old action probability may move from 1 before it is clipped.",
        needs=f.when("loss", "surrogate_clip"),
        change=f.ANY_TIME,
    )
    value_coef: float = setting(
        0.5,
        f.non_negative,
        "The weight of the value loss, where Adam minimises it together with the policy's loss.",
        needs=f.Need("optimizer='adam' and a value network", _fits_values_too),
        change=f.ANY_TIME,
    )

    # As NPO's settings would say it.
    loss = "surrogate_clip"
    optimizer = "adam"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(
    PPOLossSettings,
    AdversarySettings,
    RelearningSettings,
    RewardSettings,
    PlainPolicySettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    TargetKLSettings,
    KLSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    log_kl: bool = same_as(KLSettings, "log_kl", False)


class PPOScalars(NamedTuple):
    clip_range: float
    entropy_coef: float
    value_coef: float = 0.0


@dataclasses.dataclass(frozen=True)
class PPOLoss:
    """The clipped surrogate (eq. 7), with the value loss and the entropy bonus (eq. 9)."""

    model: PolicyAndValue
    bonus: EntropyBonus
    scalars = PPOScalars

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: PPOScalars) -> Loss:
        actions, values = self.model(weights, batch)
        log_prob = actions.log_prob(batch.actions)
        log_ratio = log_prob - batch.log_probs
        ratio = tf.exp(log_ratio)
        surrogate = ratio * batch.advantages
        entropy = actions.entropy()
        clipped = tf.clip_by_value(ratio, 1 - scalars.clip_range, 1 + scalars.clip_range) * batch.advantages
        policy_loss = batch.mean(-tf.minimum(surrogate, clipped))
        total = policy_loss - scalars.entropy_coef * batch.mean(self.bonus(entropy, log_prob, ratio))
        value_loss = None
        if values is not None:  # A linear baseline is fitted apart.
            value_loss = batch.mean(tf.square(values - batch.returns))
            total += scalars.value_coef * value_loss
        return Loss.of(
            total,
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=batch.mean(entropy),
            approx_kl=batch.mean(ratio - 1 - log_ratio),
            clip_fraction=batch.mean(tf.cast(tf.abs(ratio - 1) > scalars.clip_range, ratio.dtype)),
        )


class PPOLearner:
    """Several epochs of Adam over shuffled minibatches (algorithm 1)."""

    def __init__(self, run: Run, trainee: Trainee, baseline: Baseline, loss: PolicyLoss) -> None:
        self.run = run
        self.loss = loss
        self.adam = PolicyAdam(run, trainee, baseline)

    def learn(self, table: Table) -> Metrics:
        scalars_after = functools.partial(self.adam.scalars, self.loss)
        state, updates, metrics = self.adam.descend(AdamStep(self.loss), table, self.adam.state, scalars_after)
        metrics |= self.adam.report(self.loss, table, state)
        self.adam.adopt(state, updates, metrics)
        return metrics

    def state_dict(self) -> Tree:
        return self.adam.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        self.adam.load_state_dict(state)


class PPO(Agent[PPOSettings]):
    """Proximal policy optimisation: the clipped surrogate, minimised by Adam over minibatches."""

    name = "ppo"
    settings_class = PPOSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)
    query_with_student = query_with_student

    def build(self, run: Run[PPOSettings]) -> None:
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        self.rewards = Rewards(run)
        self.baseline = run.learned.add(new_baseline(run, run, jointly=True))
        self.advantages = run.add(Advantages(run, run, self.baseline), "reward_scaler")
        loss = with_any_terms(run, PPOLoss(model_of(run, self.baseline), entropy_bonus(run.settings)))
        self.learner = run.learned.add(PPOLearner(run, run, self.baseline, loss))
        self.adversary = Adversary.if_enabled(run, loss.model, self.learner.adam)
        self.student = Student.if_enabled(run, self.collector.engine, self.baseline, loss, self.learner.adam)

    def iterate(self, run: Run[PPOSettings]) -> Metrics:
        rollout = self.collector.collect()
        if not rollout.batch.valid.any():  # The environments did nothing but reset.
            return {}
        batch = self.rewards.score(rollout.batch)
        estimate = self.advantages.estimate(batch)
        if self.adversary:
            estimate = self.adversary.perturb(estimate)
        if self.student and self.student.in_phase():
            metrics = self.student.learn_with_teacher(batch, estimate)
        else:
            metrics = self.learner.learn(estimate.table)
        metrics |= self.baseline.fit(batch, estimate.table)
        metrics |= estimate.metrics
        metrics |= self.rewards.train()
        run.count(rollout)
        if self.student:
            metrics |= self.student.take_over_when_due()
        return metrics

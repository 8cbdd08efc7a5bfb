"""What the learners of PPO, VPG and TRPO have in common."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import numpy as np

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.graphs.runner import State
from fastrl.graphs.seam import Step
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import Advantages, AdvantageSettings, EntropySettings, entropy_bonus
from fastrl.training.baselines import Baseline, BaselineSettings, FittingSettings, ValueHead, ValueNetwork, new_baseline
from fastrl.training.fields import setting
from fastrl.training.own_code import LossTermSettings, NetworkSettings, ValueNetworkSettings
from fastrl.training.parts import Group
from fastrl.training.run import Rollout, Run
from fastrl.training.settings import GradientSettings, KeySettings, RunSettings, SamplingSettings, ValueKeySettings
from fastrl.training.trainees import Trainee
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import DescentScalars, adam_scalars, means_of, moments_of, new_moments
from fastrl.updates.divergence import measure_kl
from fastrl.updates.models import Acting, PolicyAndValue, PolicyModel
from fastrl.updates.policy_gradient import EntropyBonus, LossWithTerms, PolicyLoss
from fastrl.updates.tables import Pieces, Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(
    AdvantageSettings,
    FittingSettings,
    ValueNetworkSettings,
    BaselineSettings,
    NetworkSettings,
    SamplingSettings,
    GradientSettings,
    RunSettings,
):
    """The groups that every algorithm of the NPO family has."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainPolicySettings(LossTermSettings, ValueKeySettings, KeySettings):
    """Those that it has if its policy sees observations alone, without a code or a latent."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KLSettings:
    log_kl: bool = setting(
        True,
        f.flag,
        "Log mean_kl and largest_kl after Adam's updates, which costs one more pass over the batch.",
        needs=f.when("optimizer", "adam", "batch_adam"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetKLSettings:
    target_kl: float | None = setting(
        None,
        f.optional(f.positive),
        "End an iteration's epochs at the first minibatch whose approx_kl is above this value. That minibatch gets no"
        " update.",
        needs=f.when("optimizer", "adam"),
        change=f.ANY_TIME,
    )


class Learner(Protocol):
    """A part of what a run learns."""

    def learn(self, table: Table) -> Metrics:
        """Improves its trainee, and counts the updates."""

    def state_dict(self) -> Tree: ...
    def load_state_dict(self, state: Tree) -> None: ...


LossClass = Callable[[PolicyAndValue, EntropyBonus], PolicyLoss]
LearnerClass = Callable[[Run, Trainee, Baseline, PolicyLoss], Learner]


def model_of(trainee: Trainee, baseline: Baseline, policy: Acting | None = None) -> PolicyAndValue:
    """The trainee's policy or the given one, with the baseline if the policy's learner is to fit that."""
    network = baseline.spec if isinstance(baseline, ValueNetwork) and baseline.jointly else None
    return PolicyAndValue(policy or PolicyModel.of(trainee.actor), network, isinstance(baseline, ValueHead))


def with_any_terms(run: Run, loss: PolicyLoss) -> PolicyLoss:
    return LossWithTerms(loss, run.terms) if run.terms else loss


def loss_scalars(run: Run, loss: PolicyLoss) -> tuple:
    """An entropy bonus that is in the reward does not count again in the loss."""
    if run.settings.entropy_method == "regularized":
        return run.scalars(loss.scalars)
    return run.scalars(loss.scalars, entropy_coef=0.0)


class PolicyOptimization:
    """One policy's baseline, advantages and learner. What they learn goes into the group `learned`.

    The `learner` fits the baseline too where it can do so `jointly`.
    """

    def __init__(
        self,
        run: Run,
        trainee: Trainee,
        learned: Group,
        loss: LossClass,
        learner: LearnerClass,
        jointly: bool = False,
    ) -> None:
        self.baseline = learned.add(new_baseline(run, trainee, jointly=jointly))
        self.advantages = Advantages(run, trainee, self.baseline)
        own = loss(model_of(trainee, self.baseline), entropy_bonus(run.settings_of(EntropySettings)))
        self.loss = with_any_terms(run, own)
        self.learner = learned.add(learner(run, trainee, self.baseline, self.loss))

    @classmethod
    def of_run(cls, run: Run, loss: LossClass, learner: LearnerClass) -> "PolicyOptimization":
        """For the run's own policy, with a baseline that is fitted apart."""
        optimization = cls(run, run, run.learned, loss, learner)
        run.add(optimization.advantages, "reward_scaler")
        return optimization

    def improve(self, batch: Batch, only: np.ndarray | None = None) -> Metrics:
        """The baseline learns from every valid step, and the policy from `only` those flagged."""
        estimate = self.advantages.estimate(batch, only)
        metrics = self.learner.learn(estimate.table if only is None else estimate.table.only(only))
        return metrics | self.baseline.fit(batch, estimate.table) | estimate.metrics


class Scorer(Protocol):
    def score(self, batch: Batch) -> Batch: ...
    def train(self) -> Metrics: ...


def learn_from(run: Run, rollout: Rollout, rewards: Scorer, optimization: PolicyOptimization) -> Metrics:
    """The rest of an iteration that has no further options."""
    if not rollout.batch.valid.any():  # The environments did nothing but reset.
        return {}
    metrics = optimization.improve(rewards.score(rollout.batch))
    metrics |= rewards.train()
    run.count(rollout)
    return metrics


class PolicyAdam:
    """Adam's state for a trainee's weights, followed by those of any value network that is fitted jointly."""

    def __init__(self, run: Run, trainee: Trainee, baseline: Baseline | None = None) -> None:
        self._run = run
        self._trainee = trainee
        self._value_network = baseline if isinstance(baseline, ValueNetwork) and baseline.jointly else None
        self._moments = new_moments(len(self._weights()))

    def _weights(self) -> np.ndarray:
        if self._value_network is None:
            return self._trainee.weights
        return np.concatenate([self._trainee.weights, self._value_network.weights])

    @property
    def state(self) -> AdamState:
        return AdamState(self._weights(), *self._moments)

    def scalars(self, loss: PolicyLoss, taken: int = 0) -> DescentScalars:
        """For a scan after `taken` steps of this iteration."""
        return self.own_scalars(taken)._replace(loss=loss_scalars(self._run, loss))

    def own_scalars(self, taken: int = 0) -> DescentScalars:
        """As `scalars`, for a loss that has none."""
        settings = self._run.settings_of(FittingSettings)
        adam = adam_scalars(self._run.scheduled(settings.learning_rate), settings.max_grad_norm)
        return DescentScalars(adam, self._trainee.updates + taken, None)

    def minibatches(self, table: Table) -> Pieces:
        settings = self._run.settings_of(FittingSettings)
        rng = self._trainee.rng("minibatches", self._trainee.updates)
        return table.shuffled(rng, settings.batch_size, settings.epochs)

    def descend(
        self, step: Step, table: Table, state: State, scalars_after: Callable[[int], object]
    ) -> tuple[State, int, Metrics]:
        """The step on each minibatch, as far as any target_kl allows: the last state, the steps and their metrics.

        `scalars_after` gives the step's scalars for a scan that follows that many steps.
        """
        run = self._run
        minibatches = self.minibatches(table)
        target_kl = run.settings_of(TargetKLSettings).target_kl
        if target_kl is None:
            state, outputs = table.scan(run.runner, step, state, minibatches, scalars_after(0))
            return state, minibatches.count, means_of(outputs)

        epochs = run.settings_of(FittingSettings).epochs
        per_epoch = minibatches.count // epochs
        height = len(minibatches.order) // epochs
        scans = []
        for taken in range(0, minibatches.count, per_epoch):
            scalars = scalars_after(taken)
            before = state
            state, outputs = table.scan(run.runner, step, before, minibatches.part(taken, per_epoch, height), scalars)
            is_over = outputs["approx_kl"] > target_kl
            is_over[0] &= taken > 0  # An iteration takes at least one step.
            count = int(is_over.argmax()) if is_over.any() else per_epoch
            scans.append({name: values[:count] for name, values in outputs.items()})
            if count < per_epoch:  # A scan cannot stop by itself, so the epoch is played again up to there.
                part = minibatches.part(taken, count, height)
                state = table.scan(run.runner, step, before, part, scalars)[0] if count else before
                break
        metrics = means_of({name: np.concatenate([scan[name] for scan in scans]) for name in outputs})
        return state, taken + count, metrics | {"epochs_done": (taken + count) / per_epoch}

    def report(self, loss: PolicyLoss, table: Table, state: AdamState) -> Metrics:
        """How far `state` is from the present one, if the settings ask, and at which rate it got there."""
        run = self._run
        metrics = {}
        if run.settings_of(KLSettings).log_kl:
            metrics = measure_kl(run.runner, loss.model, table, self._weights(), state.weights)
        return metrics | {"learning_rate": run.scheduled(run.settings_of(FittingSettings).learning_rate)}

    def adopt(self, state: AdamState, updates: int, metrics: Metrics) -> None:
        """Takes over the result of that many further updates, provided that all is finite."""
        self._run.require_finite(state, np.array([*metrics.values()]))
        size = len(self._trainee.weights)
        self._trainee.weights = state.weights[:size]
        if self._value_network:
            self._value_network.weights = state.weights[size:]
        self._trainee.updates += updates
        self._moments = moments_of(state)

    def state_dict(self) -> Tree:
        return {"adam": self._moments}

    def load_state_dict(self, state: Tree) -> None:
        self._moments = state["adam"]

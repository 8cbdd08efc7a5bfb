"""Trust-region policy optimisation (Schulman et al. 2015, arXiv 1502.05477)."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import EntropySettings
from fastrl.training.agent import Agent
from fastrl.training.baselines import Baseline, ValueRateSettings
from fastrl.training.fields import setting
from fastrl.training.policy_gradient import (
    PlainPolicySettings,
    PolicyGradientSettings,
    PolicyOptimization,
    learn_from,
    loss_scalars,
)
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings
from fastrl.training.trainees import Trainee
from fastrl.updates.descent import AddGradient, Gradient, whole_gradient
from fastrl.updates.divergence import Divergence, kl_outputs
from fastrl.updates.lbfgs import lbfgs
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import Coefficients, EntropyBonus, Likelihood, PolicyLoss
from fastrl.updates.tables import Minibatch, Table, total
from fastrl.updates.trust_region import TrustRegion

MIN_PENALTY = 1e-2
MAX_PENALTY = 1e6
PENALTY_TRIES = 10
_BOUND = f.when("optimizer", "trust_region", "penalized")
_NATURAL_GRADIENT = f.when("optimizer", "trust_region")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustRegionSettings:
    max_kl: Schedule = setting(
        0.01,
        f.positive_schedule,
        "The bound on the mean KL divergence between the policies before and after an update.",
        needs=_BOUND,
        change=f.ANY_TIME,
    )
    cg_iterations: int = setting(
        10,
        f.iterations,
        "The number of conjugate-gradient iterations that find the natural gradient.",
        needs=_NATURAL_GRADIENT,
        change=f.ANY_TIME,
    )
    cg_damping: float = setting(
        0.01,
        f.non_negative,
        "The amount that is added to the diagonal of the Fisher matrix.",
        needs=_NATURAL_GRADIENT,
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineSearchSettings:
    line_search_steps: int = setting(
        15,
        f.iterations,
        "The number of lengths that the line search tries before it skips the update.",
        needs=_NATURAL_GRADIENT,
        change=f.ANY_TIME,
    )
    backtrack_ratio: float = setting(
        0.8,
        functools.partial(checks.real, maximum=1, positive=True),
        "The factor by which the line search shortens an update that it has refused.",
        needs=_NATURAL_GRADIENT,
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PenaltySettings:
    lbfgs_iterations: int = setting(
        20,
        f.iterations,
        "The number of L-BFGS iterations for each KL penalty that is tried.",
        needs=f.when("optimizer", "penalized"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPOSettings(
    RewardSettings,
    PlainPolicySettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    PenaltySettings,
    LineSearchSettings,
    TrustRegionSettings,
    ValueRateSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    optimizer: str = setting(
        "trust_region",
        f.one_of(("trust_region", "penalized")),
        "How the KL bound is kept: trust_region (a line search) or penalized (L-BFGS with a KL penalty).",
    )
    learning_rate: Schedule = setting(
        1e-3,
        f.positive_schedule,
        "The learning rate of the value network.",
        needs=f.when("baseline", "network"),
        change=f.ANY_TIME,
    )

    loss = "surrogate"  # As NPO's settings would say it.


@dataclasses.dataclass(frozen=True)
class SurrogateLoss:
    """-mean(A p / p_old) (eq. 14)."""

    model: PolicyAndValue
    bonus: EntropyBonus
    scalars = Coefficients

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: Coefficients) -> Loss:
        likelihood = Likelihood.of(self.model, weights, batch)
        return likelihood.loss(likelihood.ratio * batch.advantages, self.bonus, batch, scalars)


def trust_region_of(run: Run, loss: PolicyLoss, line_search: LineSearchSettings | None = None) -> TrustRegion:
    """As the settings have it now."""
    settings = run.settings_of(TrustRegionSettings)
    line_search = line_search or run.settings_of(LineSearchSettings)
    return TrustRegion(
        run.runner,
        loss,
        max_kl=run.scheduled(settings.max_kl),
        cg_iterations=settings.cg_iterations,
        cg_damping=settings.cg_damping,
        line_search_steps=line_search.line_search_steps,
        backtrack_ratio=line_search.backtrack_ratio,
    )


@dataclasses.dataclass(eq=False)
class TRPOLearner:
    """One natural-gradient step, shortened until it gains and keeps the bound (section 6)."""

    run: Run
    trainee: Trainee
    baseline: Baseline  # is fitted apart
    loss: PolicyLoss
    line_search: LineSearchSettings | None = None  # in place of the run's

    def learn(self, table: Table) -> Metrics:
        old = self.trainee.weights
        scalars = loss_scalars(self.run, self.loss)
        gradient = whole_gradient(self.run.runner, self.loss, table, old, scalars)
        new, outcome = trust_region_of(self.run, self.loss, self.line_search).step(table, old, gradient.vector, scalars)
        metrics = gradient.metrics | {"gradient_norm": gradient.norm} | outcome
        self.run.require_finite(new, metrics)
        self.trainee.weights = new
        self.trainee.updates += 1
        return metrics

    def state_dict(self) -> Tree:
        return {}

    def load_state_dict(self, state: Tree) -> None:
        pass


class PenaltyScalars(NamedTuple):
    old: Tensor  # the weights from which the KL is measured
    penalty: float
    loss: object  # the loss's own


@dataclasses.dataclass(frozen=True)
class PenalizedLoss:
    """loss + penalty * KL(old || new), the unconstrained form of section 3."""

    loss: PolicyLoss

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: PenaltyScalars) -> Loss:
        loss = self.loss(weights, batch, scalars.loss)
        kl, outputs = kl_outputs(self.loss.model, scalars.old, weights, batch)
        return Loss.of(loss.total + scalars.penalty * kl, unpenalized=loss.total, **loss.metrics, **outputs)


@dataclasses.dataclass(eq=False)
class PenalizedLearner:
    """Minimises the penalised loss by L-BFGS, doubling or halving the penalty until the KL crosses its bound.

    The result is the last that kept the bound, or else the weights as they were.
    """

    run: Run
    trainee: Trainee
    baseline: Baseline  # is fitted apart
    loss: PolicyLoss
    penalty: float = 1.0  # to start from

    def measure(self, table: Table, weights: np.ndarray, penalty: float) -> tuple[Gradient, Divergence]:
        """Of the penalised loss."""
        scalars = weights, PenaltyScalars(self.trainee.weights, penalty, loss_scalars(self.run, self.loss))
        step = AddGradient(PenalizedLoss(self.loss))
        vector, outputs = table.scan(self.run.runner, step, np.zeros_like(weights), table.whole, scalars)
        divergence = Divergence.of(outputs)
        metrics = {name: float(total(pieces)) for name, pieces in outputs.items() if name not in divergence.metrics}
        del metrics["total"]
        return Gradient(vector, metrics.pop("unpenalized") + penalty * float(divergence.kl), metrics), divergence

    def minimize(self, table: Table, penalty: float) -> np.ndarray:
        def value_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            gradient, _ = self.measure(table, weights, penalty)
            return gradient.loss, gradient.vector

        return lbfgs(value_and_gradient, self.trainee.weights, self.run.settings_of(PenaltySettings).lbfgs_iterations)

    def learn(self, table: Table) -> Metrics:
        max_kl = self.run.scheduled(self.run.settings_of(TrustRegionSettings).max_kl)
        best = old = self.trainee.weights
        penalty = self.penalty
        gradient, divergence = self.measure(table, old, penalty)
        kept_penalty = first_kept = None
        for _ in range(PENALTY_TRIES):
            moved = self.minimize(table, penalty)
            if np.array_equal(moved, old):
                break
            _, reached = self.measure(table, moved, penalty)
            kept = bool(reached.kl <= max_kl)
            if kept:
                best = moved
                divergence = reached
                kept_penalty = penalty
            first_kept = kept if first_kept is None else first_kept
            next_penalty = min(max(penalty * (0.5 if kept else 2.0), MIN_PENALTY), MAX_PENALTY)
            if kept != first_kept or next_penalty == penalty:
                break
            penalty = next_penalty
        metrics = gradient.metrics | {"gradient_norm": gradient.norm} | divergence.metrics
        self.run.require_finite(best, metrics)
        self.trainee.weights = best
        self.trainee.updates += 1
        self.penalty = kept_penalty or penalty
        return metrics | {"step_skipped": float(best is old), "kl_penalty": self.penalty}

    def state_dict(self) -> Tree:
        return {"kl_penalty": self.penalty}

    def load_state_dict(self, state: Tree) -> None:
        self.penalty = state["kl_penalty"]


class TRPO(Agent[TRPOSettings]):
    """Trust-region policy optimisation: natural-gradient steps, shortened until they gain and keep max_kl.

    `optimizer="trust_region"` solves (F + cg_damping I) x = g by conjugate gradients, with exact products of the Fisher
    matrix F. It scales x so that the damped quadratic model gives `max_kl`. It then shrinks that step by
    `backtrack_ratio` until the objective improves and the mean KL is at most `max_kl`. With a zero gradient, no
    positive curvature or no such step, the weights stay exactly as they were.

    `optimizer="penalized"` minimises loss + penalty * KL with SciPy's L-BFGS, which is many times slower. It doubles or
    halves the penalty up to ten times in an iteration, and keeps the last result within the bound.
    """

    name = "trpo"
    settings_class = TRPOSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[TRPOSettings]) -> None:
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        self.rewards = Rewards(run)
        learner = TRPOLearner if run.settings.optimizer == "trust_region" else PenalizedLearner
        self.optimization = PolicyOptimization.of_run(run, SurrogateLoss, learner)

    def iterate(self, run: Run[TRPOSettings]) -> Metrics:
        return learn_from(run, self.collector.collect(), self.rewards, self.optimization)

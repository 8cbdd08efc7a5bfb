"""Hessian-aided policy gradient (Shen et al., ICML 2019): variance reduction without importance weights.

Each episode of a correction is played at its own random point between the last two weights. The estimate of the
gradient's change is then unbiased, and its Hessian-vector products are exact. Advantages are gamma^t (return -
baseline). They have one baseline and one scale for all corrections, and are never standardised. Episodes are padded to
a fixed shape, so their lengths never cause a new trace, and the updates skip the padding.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl._base.schedules import Schedule
from fastrl._ext.rollout import Batch
from fastrl.algorithms.trpo import LineSearchSettings, SurrogateLoss, TrustRegionSettings, trust_region_of
from fastrl.algorithms.vpg import VanillaLoss
from fastrl.arrays import RewardScaler, gae
from fastrl.graphs.library import Tensor, tf
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.rollouts.populations import unperturbed
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import explained_variance
from fastrl.training.agent import Agent
from fastrl.training.baselines import BaselineSettings, FittingSettings, ValueRateSettings, new_baseline
from fastrl.training.fields import same_as, setting
from fastrl.training.own_code import NetworkSettings, ValueNetworkSettings
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import EpisodeSettings, horizon_of, sampling_policy, table_of
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    KeySettings,
    RunSettings,
    SamplingSettings,
    ValueKeySettings,
)
from fastrl.updates.descent import whole_gradient
from fastrl.updates.divergence import measure_kl
from fastrl.updates.models import PolicyAndValue, PolicyModel
from fastrl.updates.policy_gradient import Coefficients, EntropyBonus
from fastrl.updates.tables import Minibatch, Table

_NO_BONUS = Coefficients(entropy_coef=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HAPGSettings(
    RewardSettings,
    ValueKeySettings,
    KeySettings,
    ValueNetworkSettings,
    NetworkSettings,
    GrowthSettings,
    LineSearchSettings,
    TrustRegionSettings,
    ValueRateSettings,
    FittingSettings,
    BaselineSettings,
    EpisodeSettings,
    SamplingSettings,
    GradientSettings,
    RunSettings,
):
    optimizer: str = setting(
        "normalized",
        f.one_of(("normalized", "trust_region")),
        "How a gradient becomes an update: normalized (always of one length) or trust_region (as in TRPO).",
    )
    learning_rate: Schedule = setting(
        0.03,
        f.positive_schedule,
        "The length of each update of the normalized optimiser.",
        needs=f.when("optimizer", "normalized"),
        change=f.ANY_TIME,
    )
    rollout_episodes: int = setting(
        20, f.count, "The number of whole episodes from which each fresh gradient is estimated."
    )
    inner_updates: int = setting(
        5,
        f.repeats_or_0,
        "The number of updates on a Hessian-corrected gradient that follow each fresh gradient.",
        change=f.ANY_TIME,
    )
    inner_episodes: int = setting(
        4,
        f.count,
        "The number of episodes from which each correction of the gradient is estimated.",
        needs=f.when("inner_updates"),
        change=f.ANY_TIME,
    )
    baseline: str = same_as(BaselineSettings, "baseline", "linear")
    value_learning_rate: Schedule | None = same_as(ValueRateSettings, "value_learning_rate", 1e-3)


class EpisodeSums(NamedTuple):
    """With F = sum(A log p) and l = sum(log p) over an episode."""

    score: Tensor  # grad l . step
    gradient: Tensor  # grad F
    curvature: Tensor  # Hessian(F) step


class Segment(NamedTuple):
    """An episode was played at before + blend * step."""

    before: Tensor
    step: Tensor
    blend: float


@dataclasses.dataclass(frozen=True)
class AddEpisodePiece:
    policy: PolicyModel

    def __call__(self, sums: EpisodeSums, batch: Minibatch, segment: Segment) -> tuple[EpisodeSums, dict[str, Tensor]]:
        weights = segment.before + segment.blend * segment.step
        coefficients = batch.advantages * batch.shares
        with tf.GradientTape() as outer:
            outer.watch([weights, coefficients])
            with tf.GradientTape() as inner:
                inner.watch(weights)
                log_probs = self.policy(weights, batch)[0].log_prob(batch.actions)
            gradient = inner.gradient(log_probs, weights, output_gradients=coefficients)
        # The gradient is linear in the coefficients, so the same pass yields each row's grad log p . step.
        curvature, scores = outer.gradient(gradient, [weights, coefficients], output_gradients=segment.step)
        score = tf.reduce_sum(scores * batch.shares)
        return EpisodeSums(sums.score + score, sums.gradient + gradient, sums.curvature + curvature), {}


@dataclasses.dataclass(frozen=True)
class AddEpisode:
    """Adds (grad l . step) grad F + Hessian(F) step to a total, whose mean over `episodes` is the output."""

    episodes: int

    def __call__(self, so_far: Tensor, sums: EpisodeSums) -> tuple[Tensor, dict[str, Tensor]]:
        so_far = so_far + sums.score * sums.gradient + sums.curvature
        return so_far, {"mean": so_far / self.episodes}


def _norm(vector: np.ndarray) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


class HAPGLearner:
    def __init__(self, run: Run[HAPGSettings]) -> None:
        self.run = run
        self.policy = PolicyModel.of(run.actor)
        self.vanilla = VanillaLoss(PolicyAndValue(self.policy), EntropyBonus())
        self.surrogate = SurrogateLoss(PolicyAndValue(self.policy), EntropyBonus())

    def gradient(self, table: Table, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean over episodes of the gradient of sum(A log p), and the policy's entropy."""
        descent = whole_gradient(self.run.runner, self.vanilla, table, weights, _NO_BONUS)
        mean_length = np.float32(table.valid.sum(axis=0).mean())
        return -descent.vector * mean_length, descent.metrics["entropy"]

    def gradient_change(self, table: Table, before: np.ndarray, step: np.ndarray, blends: np.ndarray) -> np.ndarray:
        """The Hessian-aided estimate of how that gradient changes from `before` to `before + step`."""
        runner = self.run.runner
        so_far = zeros = np.zeros_like(step)
        for episode, blend in enumerate(blends):
            start = EpisodeSums(0.0, zeros, zeros)
            segment = Segment(before, step, blend)
            sums, _ = table.scan(runner, AddEpisodePiece(self.policy), start, table.episode(episode), segment)
            so_far, outputs = runner.call(AddEpisode(len(blends)), so_far, sums)
        return outputs["mean"]

    def climb(self, table: Table, weights: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, Metrics]:
        """One step along the gradient: of a fixed length, or within the trust region."""
        run = self.run
        run.require_finite(gradient)
        if run.settings.optimizer == "trust_region":
            moved, metrics = trust_region_of(run, self.surrogate).step(table, weights, -gradient, _NO_BONUS)
        else:
            norm = _norm(gradient)
            direction = gradient.astype(np.float64) / (norm or 1.0)
            moved = (weights + run.scheduled(run.settings.learning_rate) * direction).astype(np.float32)
            metrics = measure_kl(run.runner, self.policy, table, weights, moved) | {"step_skipped": float(norm == 0)}
        return frozen(moved, np.float32), metrics | {"step_length": _norm(moved - weights)}


class HAPG(Agent[HAPGSettings]):
    """Hessian-aided policy gradient: a gradient from many episodes, carried along several steps by few.

    With `optimizer="trust_region"`, the Fisher matrix and the line search use the latest episodes. Where those few
    disagree with the gradient, the step is skipped. The KL metrics and `step_length` cover all the steps of an
    iteration.
    """

    name = "hapg"
    settings_class = HAPGSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[HAPGSettings]) -> None:
        settings = run.settings
        self._engine = run.open_engine(max_episode_steps=settings.max_episode_steps)
        run.start(sampling_policy(run))
        self.reward_scaler = RewardScaler(settings.rollout_episodes, clip=None)
        run.keep_in_step(self._follow_settings)
        self.rewards = Rewards(run)
        self.baseline = run.learned.add(new_baseline(run, run, jointly=False, lanes=settings.rollout_episodes))
        run.add(self.reward_scaler, "reward_scaler")
        self.learner = HAPGLearner(run)

    def _follow_settings(self) -> None:
        settings = self.settings
        most_episodes = max(settings.rollout_episodes, settings.inner_updates * settings.inner_episodes)
        self.horizon = horizon_of(self.run, self.run.source, most_episodes)
        self.reward_scaler.gamma = settings.gamma

    def iterate(self, run: Run[HAPGSettings]) -> Metrics:
        settings = run.settings
        actor = run.actor
        rng = run.rng("episodes", run.updates)

        # A fresh gradient from many episodes.
        population = unperturbed(actor, seeds.streams(rng, settings.rollout_episodes, 2))
        rollouts = [Rollout(*self._engine.record(actor, population, self.horizon))]
        batch = self.rewards.score(rollouts[0].batch)
        if settings.normalize_rewards:  # Only here, so that one scale holds throughout the iteration.
            self.reward_scaler(batch.rewards, batch.terminated, batch.truncated, valid=batch.valid)
        table, explained = self._advantages(batch)
        gradient, entropy = self.learner.gradient(table, actor.weights)
        metrics = {"entropy": entropy, "gradient_norm": _norm(gradient), "explained_variance": explained}
        metrics |= self.baseline.fit(batch, table)
        before = actor.weights
        weights, outcome = self.learner.climb(table, before, gradient)
        outcomes = [outcome]

        # Corrections from a few, each played at its own point between the last two weights.
        for _ in range(settings.inner_updates):
            step = frozen(weights - before, np.float32)
            blends = rng.random(settings.inner_episodes, np.float32)
            population = unperturbed(actor, seeds.streams(rng, settings.inner_episodes, 2))
            population = population._replace(center=before, noise=step, sigmas=blends)
            rollouts.append(Rollout(*self._engine.record(actor, population, self.horizon)))
            table, _ = self._advantages(self.rewards.score(rollouts[-1].batch, first=False))
            gradient = gradient + self.learner.gradient_change(table, before, step, blends)
            before = weights
            weights, outcome = self.learner.climb(table, before, gradient)
            outcomes.append(outcome)

        metrics |= {name: float(np.mean([each[name] for each in outcomes])) for name in outcome}
        metrics["largest_kl"] = max(each["largest_kl"] for each in outcomes)
        run.require_finite(weights)
        run.weights = weights
        run.updates += len(outcomes)
        metrics |= self.rewards.train()
        run.count(*rollouts)
        return metrics

    def _advantages(self, batch: Batch) -> tuple[Table, float]:
        """The table with gamma^t (return - baseline), neither averaged nor standardised, as both would bias it."""
        run = self.run
        gamma = run.settings.gamma
        rewards = self.reward_scaler.scale(batch.rewards) if run.settings.normalize_rewards else batch.rewards
        values = self.baseline.values(run.actor, batch)
        run.require_finite(values.now, values.next)
        errors, returns = gae(
            rewards,
            values.now,
            values.next,
            batch.terminated,
            batch.truncated,
            gamma=gamma,
            gae_lambda=1,
            valid=batch.valid,
        )
        table = table_of(run, run.actor, batch, advantages=gamma**batch.episode_steps * errors, returns=returns)
        return table, explained_variance(errors, returns, batch.valid)

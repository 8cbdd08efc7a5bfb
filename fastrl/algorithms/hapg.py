"""Hessian-aided policy gradient (Shen et al., ICML 2019): variance reduction without importance weights."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.architecture import IMAGES, MEMORY
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import inherited, setting, without
from fastrl.algorithms.on_policy.agent import OnPolicyAgent
from fastrl.algorithms.on_policy.baselines import explained_variance, new_baseline
from fastrl.algorithms.on_policy.settings import (
    BaselineSettings,
    EpisodeSettings,
    TrustRegionSettings,
)
from fastrl.arrays import RewardScaler, gae
from fastrl.policies.policy import Policy, actor_of
from fastrl.rollouts.populations import unperturbed
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from fastrl.graphs.tables import Table

_NO_BONUS = {"entropy_coef": 0.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*MEMORY, *IMAGES)
class HAPGSettings(TrustRegionSettings, BaselineSettings, EpisodeSettings):
    optimizer: str = setting(
        "normalized", s.one_of(("normalized", "trust_region")), "normalized (steps of one length) or trust_region."
    )
    learning_rate: Schedule = setting(0.03, s.positive_schedule, "The length of a normalized step.")
    rollout_episodes: int = setting(20, s.count, "Whole episodes for each fresh gradient.")
    inner_updates: int = setting(5, checks.integer, "Steps on corrected gradients after each fresh one.")
    inner_episodes: int = setting(4, s.count, "Episodes for each correction.")
    baseline: str = inherited(BaselineSettings, "baseline", "linear")
    value_learning_rate: Schedule | None = inherited(BaselineSettings, "value_learning_rate", 1e-3)


class HAPG(OnPolicyAgent[HAPGSettings]):
    """Hessian-aided policy gradient: a gradient from many episodes, carried along several steps by few."""

    name = "hapg"
    _settings_class = HAPGSettings

    def _new_policy(self) -> Policy:
        return self._settings._new_policy(*self._engine.spaces)

    def _set_up(self) -> None:
        super()._set_up()
        chosen = self._settings
        self._horizon = chosen._horizon(
            self._source, max(chosen.rollout_episodes, chosen.inner_updates * chosen.inner_episodes)
        )
        self._baseline = new_baseline(chosen, actor_of(self._policy).spec, self._threads, chosen.rollout_episodes)
        self._state |= self._baseline.initial_state()
        self._reward_scaler = self._parts["reward_scaler"] = RewardScaler(
            chosen.rollout_episodes, gamma=chosen.gamma, clip=None
        )

    def _iterate(self) -> Metrics:
        chosen, actor, state = self._settings, actor_of(self._policy), dict(self._state)
        rng = seeds.generator(chosen.seed, "episodes", self._updates)
        population = unperturbed(actor, seeds.streams(rng, chosen.rollout_episodes, 2))
        first = self._engine.record(actor, population, self._horizon)
        batch = self._rewarded(first[0])
        if chosen.normalize_rewards:  # Only here, so that one scale holds throughout the iteration.
            self._reward_scaler(batch.rewards, batch.terminated, batch.truncated, valid=batch.valid)
        table, explained = self._advantages(state, batch)
        gradient, entropy = self._gradient(table, actor.weights)
        metrics = {"entropy": entropy, "gradient_norm": _norm(gradient), "explained_variance": explained}
        rate = self._scheduled(chosen.value_learning_rate or chosen.learning_rate)
        fit = self._baseline.fit(state, batch, table, rate)

        before, collected = actor.weights, [first]
        weights, figures = self._step(table, before, gradient)
        steps = [figures]
        for _ in range(chosen.inner_updates):
            # Each episode is played at its own point between the last two weights.
            step, blends = frozen(weights - before, np.float32), rng.random(chosen.inner_episodes, np.float32)
            population = unperturbed(actor, seeds.streams(rng, chosen.inner_episodes, 2))
            population = population._replace(center=before, noise=step, sigmas=blends)
            collected.append(self._engine.record(actor, population, self._horizon))
            table, _ = self._advantages(state, self._rewarded(collected[-1][0], first=False))
            gradient = gradient + self._gradient_change(table, before, step, blends)
            before, (weights, figures) = weights, self._step(table, weights, gradient)
            steps.append(figures)

        metrics = {**metrics, **fit, **{name: float(np.mean([each[name] for each in steps])) for name in figures}}
        metrics["largest_kl"] = max(each["largest_kl"] for each in steps)
        return metrics | self._commit(weights, state, self._updates + len(steps), collected)

    def _advantages(self, state: Tree, batch: Batch) -> tuple["Table", float]:
        """The table with gamma^t (return - baseline), neither averaged nor standardised, as both would bias it."""
        chosen = self._settings
        rewards = self._reward_scaler.scale(batch.rewards) if chosen.normalize_rewards else batch.rewards
        values = self._baseline.values(state, batch, actor_of(self._policy))
        self._require_finite(values.now, values.next)
        flags, valid = (batch.terminated, batch.truncated), batch.valid
        errors, returns = gae(rewards, values.now, values.next, *flags, gamma=chosen.gamma, gae_lambda=1, valid=valid)
        table = self._table(batch, advantages=chosen.gamma**batch.episode_steps * errors, returns=returns)
        return table, explained_variance(errors, returns, valid)

    def _gradient(self, table: "Table", weights: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean over episodes of the gradient of sum(A log p), and the policy's entropy."""
        from fastrl.graphs.descent import batch_slope
        from fastrl.graphs.npo import Surrogate

        objective = Surrogate(self._model(), "vanilla")
        slope, figures = table.run(batch_slope, objective, table.in_order(), _NO_BONUS, weights)
        return -slope * np.float32(table.valid.sum(axis=0).mean()), float(
            figures[1 + objective.figures.index("entropy")]
        )

    def _gradient_change(self, table: "Table", before: np.ndarray, step: np.ndarray, blends: np.ndarray) -> np.ndarray:
        from fastrl.graphs.hapg import gradient_change
        from fastrl.graphs.npo import PolicyObjective

        order, ends = table.by_episode()
        return table.run(gradient_change, PolicyObjective(self._model()), order, {}, before, step, blends, ends)[0]

    def _step(self, table: "Table", weights: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, Metrics]:
        from fastrl.algorithms.on_policy import updates
        from fastrl.graphs.npo import Surrogate

        self._require_finite(gradient)
        chosen, objective, norm = self._settings, Surrogate(self._model(), "surrogate"), _norm(gradient)
        if chosen.optimizer == "trust_region":
            max_kl = self._scheduled(chosen.max_kl)
            moved, metrics = updates.natural_step(objective, table, weights, _NO_BONUS, chosen, max_kl, -gradient)
        else:
            moved = weights + self._scheduled(chosen.learning_rate) * (gradient.astype(np.float64) / (norm or 1.0))
            moved = frozen(moved, np.float32)
            metrics = {**updates.measure_kl(objective, table, weights, moved), "step_skipped": float(norm == 0)}
        return frozen(moved, np.float32), {**metrics, "step_length": _norm(moved - weights)}


def _norm(vector: np.ndarray) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))

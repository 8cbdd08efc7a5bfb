"""Relative entropy policy search (Peters et al., AAAI 2010)."""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, seeds
from fastrl._ext import features
from fastrl._ext.rollout import Batch
from fastrl.algorithms.architecture import IMAGES
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import Settings, inherited, setting, without
from fastrl.algorithms.on_policy.agent import OnPolicyAgent
from fastrl.algorithms.on_policy.dual import MIN_TEMPERATURE, Dual, divergence_from_uniform, temperature_for, weights_at
from fastrl.algorithms.on_policy.settings import EpisodeSettings, SamplingSettings, iterations
from fastrl.policies.policy import Policy, actor_of
from fastrl.rollouts.episodes import end_to_end, record_at_least
from fastrl.storage.history import Metrics

FIRST_TEMPERATURE = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
@without("learning_rate", *IMAGES)
class REPSSettings(EpisodeSettings, SamplingSettings):
    hidden: tuple[int, ...] = inherited(Settings, "hidden", (32, 32))
    min_steps: int = setting(4000, s.count, "An iteration plays whole episodes until it has this many steps.")
    max_kl: Schedule = setting(0.1, s.positive_schedule, "KL divergence of the steps' weights from uniform ones.")
    gamma: float = setting(0.98, s.fraction, "Discount. At 1 the features include time, and end with the episode.")
    fourier_features: int = setting(64, checks.integer, "Random sines of the observation among the features.")
    fourier_scale: float = setting(1.0, s.positive, "Their typical frequency, on standardised observations.")
    dual_iterations: int = setting(50, iterations, "L-BFGS-B iterations on the dual.")
    dual_l2: float = setting(0.0, s.non_negative, "Penalty on the temperature's square and on its inverse square.")
    lbfgs_iterations: int = setting(15, iterations, "L-BFGS iterations of the policy's weighted fit.")
    policy_l2: float = setting(0.0, s.non_negative, "Penalty on the mean square of the policy's weights.")


class REPS(OnPolicyAgent[REPSSettings]):
    """Relative entropy policy search: weigh whole episodes' steps by their Bellman errors, and imitate them."""

    name = "reps"
    _settings_class = REPSSettings

    def _new_policy(self) -> Policy:
        return self._settings._new_policy(*self._engine.spaces)

    def _set_up(self) -> None:
        super()._set_up()
        chosen, inputs = self._settings, actor_of(self._policy).spec.inputs
        self._horizon = chosen._horizon(self._source, 1)
        count = 2 * inputs + features.TIME_FEATURES + chosen.fourier_features
        checks.fits_in_memory(
            f"REPS with {count:,} features", 8 * count * (4 * count + chosen.min_steps + self._horizon)
        )
        rng = seeds.generator(chosen.seed, "features")
        self._frequencies = rng.normal(0, chosen.fourier_scale / math.sqrt(inputs), (chosen.fourier_features, inputs))
        self._phases = rng.uniform(0, math.tau, chosen.fourier_features)
        self._state["dual"] = np.append(FIRST_TEMPERATURE, rng.random(count))

    def _iterate(self) -> Metrics:
        chosen, actor = self._settings, actor_of(self._policy)
        rng = seeds.generator(chosen.seed, "episodes", self._updates)
        batch, info = record_at_least(self._engine, actor, chosen.min_steps, self._horizon, rng)

        dual = self._dual(self._rewarded(batch))
        start = self._state["dual"]
        with np.errstate(over="ignore", invalid="ignore"):
            self._require_finite(np.square(dual.differences).sum(), np.square(dual.rewards).sum())
            solution = dual.solve(np.append(max(start[0], MIN_TEMPERATURE), start[1:]), chosen.dual_iterations)
            errors = dual.errors(solution[1:])
        self._require_finite(errors)
        # Solved on its own, the temperature meets the bound even where L-BFGS-B stopped short.
        temperature = float(solution[0]) if chosen.dual_l2 else temperature_for(errors, dual.max_kl)
        importance = np.zeros(batch.valid.shape)
        importance[batch.valid] = weights = weights_at(errors, temperature)

        fitted, metrics = self._fit(batch, importance)
        sources = self._commit(fitted, {"dual": solution}, self._updates + 1, [(batch, info)])
        about = {"dual": float(dual(solution)[0]), "temperature": temperature}
        return {**metrics, **about, "weights_kl": divergence_from_uniform(weights), **sources}

    def _dual(self, batch: Batch) -> Dual:
        chosen, timed = self._settings, self._settings.gamma == 1
        steps = end_to_end(batch)
        observations, successors = (rows.astype(np.float32) for rows in (steps.observations, steps.next_observations))
        discounts = chosen.gamma * ~(steps.terminated | (steps.truncated & timed))
        differences = np.empty((len(discounts), len(self._state["dual"]) - 1))
        basis, current = self._basis(observations, timed), np.zeros(differences.shape[1])
        features.feature_differences(
            basis, observations, successors, steps.episode_steps, discounts, current, differences
        )
        # A termination leads to a state without rewards, where the episode would have spent its remaining steps.
        remaining = self._horizon - 1 - steps.episode_steps[steps.terminated]
        absorbed = remaining if timed else chosen.gamma * (1 - chosen.gamma**remaining) / (1 - chosen.gamma)
        return Dual(steps.rewards, differences, float(absorbed.sum()), self._scheduled(chosen.max_kl), chosen.dual_l2)

    def _basis(self, observations: np.ndarray, timed: bool) -> features.Basis:
        box: Any = spaces.flatten_space(self._policy.observation_space)
        low, high = (bound.astype(np.float64) for bound in (box.low, box.high))
        stats, rows = self._observation_stats, observations.astype(np.float64)
        mean, std = (stats.mean, stats.std) if stats.count else (rows.mean(axis=0), rows.std(axis=0))
        frequencies = self._frequencies / np.maximum(std, self._settings.min_observation_std)
        waves = np.column_stack([frequencies, self._phases - frequencies @ mean])
        return features.Basis(low, high, timed / self._horizon, waves)

    def _fit(self, batch: Batch, importance: np.ndarray) -> tuple[np.ndarray, Metrics]:
        table = self._table(batch, importance=importance)
        from fastrl.algorithms.on_policy import updates
        from fastrl.graphs.descent import batch_slope
        from fastrl.graphs.reps import WeightedLikelihood

        chosen, objective, order = self._settings, WeightedLikelihood(self._model()), table.in_order()

        def measure(flat: np.ndarray) -> list[np.ndarray]:
            return table.run(batch_slope, objective, order, {"policy_l2": chosen.policy_l2}, flat)

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            gradient, figures = measure(flat)
            return float(figures[0]), gradient

        fitted = updates.lbfgs(loss, self._policy.weights, chosen.lbfgs_iterations)
        self._require_finite(figures := measure(fitted)[1][1:])
        metrics = dict(zip(objective.figures, figures.tolist(), strict=True))
        return fitted, metrics | updates.measure_kl(objective, table, self._policy.weights, fitted)

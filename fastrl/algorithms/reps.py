"""Relative entropy policy search (Peters et al., AAAI 2010)."""

import dataclasses
import functools
import math
from typing import cast

import numpy as np
import scipy  # Its submodules load on first use.
from gymnasium import spaces

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext import features
from fastrl._ext.rollout import Batch
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import unflatten
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.rollouts.episodes import end_to_end, record_at_least
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.fields import same_as, setting
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import EpisodeSettings, horizon_of, sampling_policy, table_of
from fastrl.training.settings import GradientSettings, GrowthSettings, MemorySettings, RunSettings, SamplingSettings
from fastrl.updates.descent import whole_gradient
from fastrl.updates.divergence import measure_kl
from fastrl.updates.lbfgs import lbfgs
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyModel
from fastrl.updates.tables import Minibatch

FIRST_TEMPERATURE = 15.0
MIN_TEMPERATURE = 1e-12
# Directions in which the features hardly vary must not be blown up to the size of the others.
_WHITENING_FLOOR = 1e-8


@dataclasses.dataclass(frozen=True, kw_only=True)
class REPSSettings(
    RewardSettings, GrowthSettings, MemorySettings, EpisodeSettings, SamplingSettings, GradientSettings, RunSettings
):
    hidden: tuple[int, ...] = same_as(RunSettings, "hidden", (32, 32))
    min_steps: int = setting(
        4000,
        functools.partial(f.count, maximum=10**8),
        "An iteration plays whole episodes until it has this many steps.",
        change=f.ON_LOAD,
    )
    max_kl: Schedule = setting(
        0.1, f.positive_schedule, "KL divergence of the steps' weights from uniform ones.", change=f.ANY_TIME
    )
    gamma: float = setting(
        0.98, f.fraction, "Discount. At 1 the features include time, and end with the episode.", change=f.ON_LOAD
    )
    fourier_features: int = setting(64, checks.integer, "Random sines of the observation among the features.")
    fourier_scale: float = setting(
        1.0, f.positive, "Their typical frequency, on standardised observations.", needs=f.when("fourier_features")
    )
    dual_iterations: int = setting(50, f.iterations, "L-BFGS-B iterations on the dual.", change=f.ANY_TIME)
    dual_l2: float = setting(
        0.0, f.non_negative, "Penalty on the temperature's square and on its inverse square.", change=f.ANY_TIME
    )
    lbfgs_iterations: int = setting(
        15, f.iterations, "L-BFGS iterations of the policy's weighted fit.", change=f.ANY_TIME
    )
    policy_l2: float = setting(
        0.0, f.non_negative, "Penalty on the mean square of the policy's weights.", change=f.ANY_TIME
    )


def weights_at(errors: np.ndarray, temperature: float) -> np.ndarray:
    """Proportional to exp(errors / temperature), with a mean of 1."""
    weights = np.exp((errors - errors.max()) / temperature)
    return weights / weights.mean()


def divergence_from_uniform(weights: np.ndarray) -> float:
    return float(np.mean(weights * np.log(np.maximum(weights, 1e-300))))


def temperature_for(errors: np.ndarray, max_kl: float) -> float:
    """The one whose weights are `max_kl` from uniform, or the lowest that matters if none is."""
    spread = max(float(np.ptp(errors)), MIN_TEMPERATURE)

    def excess(log_temperature: float) -> float:
        return divergence_from_uniform(weights_at(errors, math.exp(log_temperature))) - max_kl

    # The divergence falls as the temperature rises, and never exceeds spread / temperature.
    lowest = math.log(max(1e-12 * spread, MIN_TEMPERATURE))
    highest = max(math.log(spread) - math.log(max_kl) + 1, lowest)
    if excess(lowest) <= 0 or excess(highest) >= 0:
        return math.exp(lowest if excess(lowest) <= 0 else highest)
    return math.exp(scipy.optimize.brentq(excess, lowest, highest, xtol=1e-12))


@dataclasses.dataclass(frozen=True, eq=False)
class Dual:
    """g(t, v) = t max_kl + t log mean exp(e / t) - mean(differences) . v + l2 (t^2 + t^-2).

    The errors are e = rewards + differences @ v. The means also cover `absorbed` steps after terminations, whose
    rewards and features are 0. The linear term asks the weighted steps to have the same net flow of features as
    the batch has. Without it, g falls without bound along the features of time.
    """

    rewards: np.ndarray
    differences: np.ndarray
    absorbed: float
    max_kl: float
    l2: float

    def errors(self, coefficients: np.ndarray) -> np.ndarray:
        return self.rewards + self.differences @ coefficients

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient at [t, *v]."""
        temperature = point[0]
        count = len(self.rewards) + self.absorbed
        errors = self.errors(point[1:])
        top = max(errors.max(), 0.0) if self.absorbed else errors.max()
        masses = np.exp((errors - top) / temperature)
        absorbed_mass = self.absorbed and self.absorbed * math.exp(-top / temperature)
        total = masses.sum() + absorbed_mass
        level = self.max_kl + math.log(total / count)
        value = temperature * level + top - (errors - self.rewards).sum() / count
        by_temperature = level - (masses @ (errors - top) - absorbed_mass * top) / (total * temperature)
        value += self.l2 * (temperature**2 + temperature**-2)
        by_temperature += 2 * self.l2 * (temperature - temperature**-3)
        return value, np.append(by_temperature, (masses / total - 1 / count) @ self.differences)

    def solve(self, start: np.ndarray, iterations: int) -> np.ndarray:
        """The minimum, by L-BFGS-B on whitened features, from `start` or, if that is lower, from v = 0."""
        start = min(start, np.append(start[0], np.zeros(len(start) - 1)), key=lambda point: self(point)[0])
        gram = self.differences.T @ self.differences / len(self.rewards)
        scales = np.sqrt(np.diag(gram))
        scales[scales == 0] = np.inf
        variances, axes = np.linalg.eigh(gram / scales / scales[:, None])
        whitening = axes / scales[:, None] / np.sqrt(np.maximum(variances, 0) + _WHITENING_FLOOR)

        def unwhitened(point: np.ndarray) -> np.ndarray:
            return np.append(point[0], start[1:] + whitening @ point[1:])

        def whitened(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self(unwhitened(point))
            return value, np.append(gradient[0], gradient[1:] @ whitening)

        first = np.append(start[0], np.zeros(len(gram)))
        bounds = [(MIN_TEMPERATURE, None)] + [(None, None)] * len(gram)
        options = {"maxiter": iterations}
        solution = scipy.optimize.minimize(whitened, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return unwhitened(solution.x)


class Weighing:
    """Weighs a batch's steps by their Bellman errors. Its state is the dual's last solution."""

    def __init__(self, run: Run[REPSSettings], horizon: int) -> None:
        settings = run.settings
        inputs = run.actor.spec.inputs
        count = 2 * inputs + features.TIME_FEATURES + settings.fourier_features
        checks.fits_in_memory(f"REPS with {count:,} features", 8 * count * (4 * count + settings.min_steps + horizon))
        rng = run.rng("features")
        self._run = run
        self._horizon = horizon
        spread = settings.fourier_scale / math.sqrt(inputs)
        self._frequencies = rng.normal(0, spread, (settings.fourier_features, inputs))
        self._phases = rng.uniform(0, math.tau, settings.fourier_features)
        self._solution = np.append(FIRST_TEMPERATURE, rng.random(count))

    def basis(self, observations: np.ndarray, timed: bool) -> features.Basis:
        box = cast(spaces.Box, spaces.flatten_space(self._run.policy.observation_space))
        stats = self._run.observation_stats
        rows = observations.astype(np.float64)
        mean, std = (stats.mean, stats.std) if stats.count else (rows.mean(axis=0), rows.std(axis=0))
        frequencies = self._frequencies / np.maximum(std, self._run.settings.min_observation_std)
        waves = np.column_stack([frequencies, self._phases - frequencies @ mean])
        return features.Basis(box.low.astype(np.float64), box.high.astype(np.float64), timed / self._horizon, waves)

    def dual(self, batch: Batch) -> Dual:
        settings = self._run.settings
        gamma = settings.gamma
        timed = gamma == 1
        steps = end_to_end(batch)
        observations = steps.observations.astype(np.float32)
        successors = steps.next_observations.astype(np.float32)
        discounts = gamma * ~(steps.terminated | (steps.truncated & timed))
        differences = np.empty((len(discounts), len(self._solution) - 1))
        scratch = np.zeros(differences.shape[1])
        features.feature_differences(
            self.basis(observations, timed),
            observations,
            successors,
            steps.episode_steps,
            discounts,
            scratch,
            differences,
        )
        # A termination leads to a state without rewards, where the episode would have spent its remaining steps.
        remaining = self._horizon - 1 - steps.episode_steps[steps.terminated]
        absorbed = remaining if timed else gamma * (1 - gamma**remaining) / (1 - gamma)
        max_kl = self._run.scheduled(settings.max_kl)
        return Dual(steps.rewards, differences, float(absorbed.sum()), max_kl, settings.dual_l2)

    def weigh(self, batch: Batch) -> tuple[np.ndarray, Metrics]:
        """Each step's importance, as (T, N)."""
        run = self._run
        dual = self.dual(batch)
        start = np.append(max(self._solution[0], MIN_TEMPERATURE), self._solution[1:])
        with np.errstate(over="ignore", invalid="ignore"):
            run.require_finite(np.square(dual.differences).sum(), np.square(dual.rewards).sum())
            solution = dual.solve(start, run.settings.dual_iterations)
            errors = dual.errors(solution[1:])
        run.require_finite(errors, solution)
        self._solution = solution
        # Solved on its own, the temperature meets the bound even where L-BFGS-B stopped short.
        temperature = float(solution[0]) if dual.l2 else temperature_for(errors, dual.max_kl)
        weights = weights_at(errors, temperature)
        importance = np.zeros(batch.valid.shape)
        importance[batch.valid] = weights
        metrics = {"dual": float(dual(solution)[0]), "temperature": temperature}
        return importance, metrics | {"weights_kl": divergence_from_uniform(weights)}

    def state_dict(self) -> Tree:
        return {"dual": self._solution}

    def load_state_dict(self, state: Tree) -> None:
        self._solution = state["dual"]


@dataclasses.dataclass(frozen=True)
class WeightedLikelihood:
    """-mean(importance * log p), plus policy_l2 times the average of each weight tensor's mean square."""

    policy: PolicyModel

    def __call__(self, weights: Tensor, batch: Minibatch, policy_l2: Tensor) -> Loss:
        actions, _ = self.policy(weights, batch)
        squares = [tf.reduce_mean(tf.square(part)) for part in unflatten(self.policy.spec, weights).values()]
        penalty = policy_l2 * tf.add_n(squares) / len(squares)
        loss = batch.mean(penalty - batch.importance * actions.log_prob(batch.actions))
        return Loss.of(loss, policy_loss=loss, entropy=batch.mean(actions.entropy()))


def imitate(run: Run[REPSSettings], batch: Batch, importance: np.ndarray) -> Metrics:
    """Fits the policy to the weighted steps, by L-BFGS."""
    table = table_of(run, run.actor, batch, importance=importance)
    loss = WeightedLikelihood(PolicyModel.of(run.actor))

    def value_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = whole_gradient(run.runner, loss, table, weights, run.settings.policy_l2)
        return gradient.loss, gradient.vector

    fitted = lbfgs(value_and_gradient, run.weights, run.settings.lbfgs_iterations)
    metrics = whole_gradient(run.runner, loss, table, fitted, run.settings.policy_l2).metrics
    run.require_finite(fitted, metrics)
    metrics |= measure_kl(run.runner, loss.policy, table, run.weights, fitted)
    run.weights = fitted
    run.updates += 1
    return metrics


class REPS(Agent[REPSSettings]):
    """Relative entropy policy search: weigh whole episodes' steps by their Bellman errors, and imitate them."""

    name = "reps"
    settings_class = REPSSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[REPSSettings]) -> None:
        self._engine = run.open_engine(max_episode_steps=run.settings.max_episode_steps)
        run.start(sampling_policy(run))
        self.horizon = horizon_of(run, run.source, 1)
        self.rewards = Rewards(run)
        self.weighing = run.learned.add(Weighing(run, self.horizon))

    def iterate(self, run: Run[REPSSettings]) -> Metrics:
        rng = run.rng("episodes", run.updates)
        rollout = Rollout(*record_at_least(self._engine, run.actor, run.settings.min_steps, self.horizon, rng))
        importance, dual_metrics = self.weighing.weigh(self.rewards.score(rollout.batch))
        metrics = imitate(run, rollout.batch, importance) | dual_metrics
        metrics |= self.rewards.train()
        run.count(rollout)
        return metrics

"""Relative entropy policy search (Peters et al., AAAI 2010).

Each step has the error e = r + v . (gamma f(s') - f(s)). The minimum of the convex dual gives v and a temperature t,
and steps get weights in proportion to exp(e / t). Equal errors give uniform weights. `max_kl` is the paper's epsilon.
For each t that it tries, the solver finds v by Newton's method, and it looks for the t at which the dual's slope is 0.

The features f are o, o^2, 1 and `fourier_features` random sines, where o is the observation clipped to its space.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, cast

import numpy as np
import scipy  # Its submodules load on first use.
import threadpoolctl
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
from fastrl.training.own_code import LossTermSettings, NetworkSettings
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import EpisodeSettings, horizon_of, sampling_policy, table_of
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    SamplingSettings,
)
from fastrl.updates.descent import whole_gradient
from fastrl.updates.divergence import measure_kl
from fastrl.updates.lbfgs import lbfgs
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyModel
from fastrl.updates.policy_gradient import with_terms
from fastrl.updates.tables import Minibatch

# Directions in which the features, each of size 1, have a lower variance than this are rounding noise.
_LEAST_VARIANCE = 1e-10
# The search for the temperature widens by this factor at a time, and at most so many times.
_WIDENING = 4.0
_MOST_WIDENINGS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class REPSSettings(
    RewardSettings,
    LossTermSettings,
    KeySettings,
    NetworkSettings,
    GrowthSettings,
    MemorySettings,
    EpisodeSettings,
    SamplingSettings,
    GradientSettings,
    RunSettings,
):
    hidden: tuple[int, ...] = same_as(RunSettings, "hidden", (32, 32))
    min_steps: int = setting(
        4000,
        functools.partial(f.count, maximum=10**8),
        "Each iteration plays whole episodes until it has this many steps.",
        change=f.ON_LOAD,
    )
    max_kl: Schedule = setting(
        0.1,
        f.positive_schedule,
        "The bound on the KL divergence between the weighted steps and the unweighted steps.",
        change=f.ANY_TIME,
    )
    gamma: float = setting(
        0.98,
        f.fraction,
        "The discount factor. At 1, the value features include time and are 0 after an episode's end.",
        change=f.ON_LOAD,
    )
    fourier_features: int = setting(
        64, checks.integer, "The number of random sines of the observation among the value features."
    )
    fourier_scale: float = setting(
        1.0,
        f.positive,
        "The typical frequency of the Fourier features, on standardised observations.",
        needs=f.when("fourier_features"),
    )
    dual_iterations: int = setting(
        50,
        f.iterations,
        "The largest number of Newton iterations on the dual for each temperature that is tried.",
        change=f.ANY_TIME,
    )
    dual_l2: float = setting(
        0.0,
        f.non_negative,
        "The weight of the dual's penalty on the temperature's square and on its inverse square.",
        change=f.ANY_TIME,
    )
    lbfgs_iterations: int = setting(
        15,
        f.iterations,
        "The number of L-BFGS iterations that fit the policy to the weighted actions.",
        change=f.ANY_TIME,
    )
    policy_l2: float = setting(
        0.0, f.non_negative, "The weight of the penalty on the mean square of the policy's weights.", change=f.ANY_TIME
    )


class Solution(NamedTuple):
    temperature: float
    coefficients: np.ndarray  # v
    weights: np.ndarray  # of the real steps, over those that they have in the batch
    kl: float  # of all weights from the batch's, those of absorbed steps included
    flow_error: float  # the largest, in deviations of the whitened features


class _FlowMatching:
    """The dual's minimum over v, for any temperature: the weights exp(e / t) that keep the flow of the features.

    It works on whitened features and on v / t, where the tolerance means the same at every temperature.
    """

    def __init__(self, rewards: np.ndarray, differences: np.ndarray, shares: np.ndarray, iterations: int) -> None:
        self._shares = shares
        self._iterations = iterations
        sizes = np.sqrt(shares @ np.square(differences))
        sizes[sizes == 0] = np.inf
        centred = (differences - shares @ differences) / sizes
        variances, axes = np.linalg.eigh(centred.T @ (shares[:, None] * centred))
        varies = variances > _LEAST_VARIANCE
        whitening = axes[:, varies] / np.sqrt(variances[varies])
        self._features = centred @ whitening
        self._to_coefficients = whitening / sizes[:, None]

        # What the features explain of the rewards moves v, but not the weights.
        deviations = rewards - shares @ rewards
        self._explained = (shares * deviations) @ self._features
        self._rewards = deviations - self._features @ self._explained
        self.spread = math.sqrt(shares @ np.square(self._rewards))
        if self.spread <= 1e-6 * math.sqrt(shares @ np.square(deviations)) + 1e-12 * np.abs(rewards).max():
            self._rewards[:] = self.spread = 0.0
        self._last = np.zeros_like(self._explained)

    def solve(self, temperature: float) -> Solution:
        features = self._features
        offsets = self._rewards / temperature + np.log(self._shares)

        def masses_at(point: np.ndarray) -> np.ndarray:
            return scipy.special.softmax(offsets + features @ point)

        def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            return scipy.special.logsumexp(offsets + features @ point), masses_at(point) @ features

        def hessian(point: np.ndarray) -> np.ndarray:
            masses = masses_at(point)
            flow = masses @ features
            weighted = np.sqrt(masses)[:, None] * features
            return weighted.T @ weighted - np.outer(flow, flow)

        point = self._last / temperature
        if len(point):
            options = {"maxiter": self._iterations, "gtol": 1e-6}
            point = scipy.optimize.minimize(
                value_and_gradient, point, jac=True, hess=hessian, method="trust-exact", options=options
            ).x
        self._last = point * temperature
        masses = masses_at(point)
        kl = float(scipy.special.rel_entr(masses, self._shares).sum())
        flow_error = float(np.abs(masses @ features).max(initial=0))
        coefficients = self._to_coefficients @ (self._last - self._explained)
        return Solution(temperature, coefficients, masses / self._shares, kl, flow_error)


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

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, differences and shares of the batch. A last row stands for all absorbed steps, if there are any."""
        extra = 0, int(self.absorbed > 0)
        counts = np.pad(np.ones(len(self.rewards)), extra, constant_values=self.absorbed)
        return np.pad(self.rewards, extra), np.pad(self.differences, [extra, (0, 0)]), counts / counts.sum()

    def __call__(self, temperature: float, coefficients: np.ndarray) -> float:
        rewards, differences, shares = self._rows
        flows = differences @ coefficients
        level = scipy.special.logsumexp((rewards + flows) / temperature, b=shares)
        penalty = self.l2 * (temperature**2 + temperature**-2)
        return float(temperature * (self.max_kl + level) - shares @ flows + penalty)

    def solve(self, iterations: int) -> Solution:
        """The minimum. With the best v for each t, the slope along t is max_kl - KL, plus that of the penalty.

        Where no weights that keep the flow are max_kl from the batch, the result has a low temperature and a lower KL.
        """
        matching = _FlowMatching(*self._rows, iterations)
        solution_at = functools.cache(lambda log_temperature: matching.solve(math.exp(log_temperature)))

        def slope(log_temperature: float) -> float:
            solution = solution_at(log_temperature)
            return self.max_kl - solution.kl + 2 * self.l2 * (solution.temperature - solution.temperature**-3)

        # For normal errors, this temperature would be right.
        near = far = math.log(matching.spread / math.sqrt(2 * self.max_kl) or 1.0)
        sign = math.copysign(1, slope(near))
        for _ in range(_MOST_WIDENINGS):
            near = far
            far = near - sign * math.log(_WIDENING)
            if sign * slope(far) <= 0:
                far = scipy.optimize.brentq(slope, near, far, xtol=1e-4)
                break
        solution = solution_at(far)
        return solution._replace(weights=solution.weights[: len(self.rewards)])


class Weighing:
    """Weighs a batch's steps by their Bellman errors. Its state is the dual's last solution, [t, *v]."""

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
        self._solution = np.zeros(1 + count)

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
        with np.errstate(over="ignore", invalid="ignore"):
            run.require_finite(np.square(dual.differences).sum(), np.square(dual.rewards).sum())
        solution = dual.solve(run.settings.dual_iterations)
        run.require_finite(solution)
        self._solution = np.append(solution.temperature, solution.coefficients)
        importance = np.zeros(batch.valid.shape)
        importance[batch.valid] = solution.weights / solution.weights.mean()
        return importance, {
            "dual": dual(solution.temperature, solution.coefficients),
            "temperature": solution.temperature,
            "weights_kl": solution.kl,
            "flow_error": solution.flow_error,
        }

    def state_dict(self) -> Tree:
        return {"dual": self._solution}

    def load_state_dict(self, state: Tree) -> None:
        self._solution = state["dual"]


@dataclasses.dataclass(frozen=True)
class WeightedLikelihood:
    """-mean(importance * log p), plus policy_l2 times the average of each weight tensor's mean square."""

    policy: PolicyModel
    terms: Terms | None = None

    def __call__(self, weights: Tensor, batch: Minibatch, policy_l2: Tensor) -> Loss:
        actions, _ = self.policy(weights, batch)
        squares = [tf.reduce_mean(tf.square(part)) for part in unflatten(self.policy.spec, weights).values()]
        penalty = policy_l2 * tf.add_n(squares) / len(squares)
        loss = batch.mean(penalty - batch.importance * actions.log_prob(batch.actions))
        fit = Loss.of(loss, policy_loss=loss, entropy=batch.mean(actions.entropy()))
        return with_terms(self.terms, fit, weights, batch) if self.terms else fit


def imitate(run: Run[REPSSettings], batch: Batch, importance: np.ndarray) -> Metrics:
    """Fits the policy to the weighted steps, by L-BFGS."""
    table = table_of(run, run.actor, batch, importance=importance)
    loss = WeightedLikelihood(PolicyModel.of(run.actor), run.terms)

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


def _one_blas_thread() -> threadpoolctl.threadpool_limits:
    """At the dual's sizes BLAS's threads gain nothing, and beside another run they mostly wait for each other."""
    scipy.linalg.get_blas_funcs("gemm")  # SciPy has a BLAS of its own, which must be loaded for the limit to find it.
    return threadpoolctl.threadpool_limits(1, user_api="blas")


class REPS(Agent[REPSSettings]):
    """Relative entropy policy search: weigh whole episodes' steps by their Bellman errors, and imitate them.

    Two metrics show how well the dual problem was solved. `flow_error` is how far the weighted steps miss the flow of
    the value features, and should be near 0. `weights_kl` is the weights' KL divergence from uniform, with the absorbed
    steps counted. It equals `max_kl`, unless `dual_l2` is set or no weights that keep the flow lie that far away.

    It differs from garage's REPS in three ways:

    - The dual has a linear term that holds the features' net flow at the batch's, and the steps after a termination
    count as an absorbing state. Without that term the dual has no minimum.

    - By default it discounts, and looks through time limits. `gamma=1` gives garage's features, which include three
    powers of time and are 0 after any last step.

    - The features include random sines. A lower `fourier_scale` makes them smoother, and `fourier_features=0` removes
    them.
    """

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
        batch = self.rewards.score(rollout.batch)
        with _one_blas_thread():
            importance, dual_metrics = self.weighing.weigh(batch)
            metrics = imitate(run, rollout.batch, importance) | dual_metrics
        metrics |= self.rewards.train()
        run.count(rollout)
        return metrics

"""Evolution strategies (Salimans et al. 2017, arXiv 1703.03864). Needs no gradients and no TensorFlow."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.errors import NonFiniteError
from fastrl._ext.rollout import Population
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.schedules import Schedule, check_schedule, value_at
from fastrl.algorithms.core.settings import Settings, inherited, setting
from fastrl.arrays import NoiseTable, centered_ranks
from fastrl.policies.policy import Policy, actor_of
from fastrl.storage.history import Metrics


def _check_sigma(name: str, value: Any) -> Schedule:
    schedule = check_schedule(name, value, positive=True)
    checks.real(f"the end of {name}", value_at(schedule, 1.0), positive=True)  # At 0 nothing is left to compare.
    return schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESSettings(Settings):
    total_steps: int = inherited(Settings, "total_steps", 10_000_000)
    num_envs: int = inherited(Settings, "num_envs", 16)
    activation: str = inherited(Settings, "activation", "relu")  # With tanh, Pendulum stays in a local optimum.
    learning_rate: Schedule = inherited(Settings, "learning_rate", 0.03)
    observation_clip: float = inherited(Settings, "observation_clip", 5.0)
    min_observation_std: float = inherited(Settings, "min_observation_std", 0.01)
    population: int = setting(
        128, functools.partial(checks.integer, minimum=2), "Members of a generation, in mirrored pairs."
    )
    sigma: Schedule = setting(0.1, _check_sigma, "Deviation of the weight perturbations.")
    optimizer: str = setting("adam", s.one_of(("adam", "sgd")), "adam, or sgd with momentum 0.9.")
    weight_decay: float = setting(0.005, s.non_negative, "Coefficient of the L2 penalty on the weights.")
    action_head: str = setting(
        "scaled", s.check_action_head, "For Box actions: scaled, continuous, uniform:K or custom:-1,...,1."
    )
    clip_actions: bool = setting(True, s.flag, "Clip continuous actions to their bounds.")
    max_episode_steps: int | None = setting(None, s.optional(s.count), "Cut training episodes at this length.")
    observation_stats_rate: float = setting(1.0, s.fraction, "Share of episodes that feed the statistics.")
    noise_table_size: int = setting(25_000_000, s.count, "Numbers in the shared noise table.")
    noise_table_seed: int = setting(0, checks.integer, "The table's own seed; runs that agree on it share it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population % 2:
            raise ValueError(f"population must be even, since members come in mirrored pairs; got {self.population}")


class ES(Agent[ESSettings]):
    """Evolution strategies: mirrored perturbations of the weights, ranked by their episodes' returns."""

    name = "es"
    settings_class = ESSettings

    def _new_policy(self) -> Policy:
        chosen = self._settings
        return Policy(
            *self._engine.spaces,
            hidden=chosen.hidden,
            activation=chosen.activation,
            action_head=chosen.action_head,
            clip_actions=chosen.clip_actions,
            seed=chosen.seed,
        )

    def _set_up(self) -> None:
        chosen, size = self._settings, len(self._policy.weights)
        if chosen.noise_table_size <= size:
            raise ValueError(f"noise_table_size must exceed the {size:,} weights, got {chosen.noise_table_size:,}")
        checks.fits_in_memory(f"population={chosen.population}", 128 * chosen.population)
        self._table = NoiseTable(chosen.noise_table_size, seed=chosen.noise_table_seed)
        self._state = {"mean": np.zeros(size), "square": np.zeros(size), "best_return": -math.inf}

    def _iterate(self) -> Metrics:
        chosen, actor = self._settings, actor_of(self._policy)
        rng = seeds.generator(chosen.seed, "generation", self._updates)
        pairs, size = chosen.population // 2, actor.spec.size
        sigma, rate = self._scheduled(chosen.sigma), self._scheduled(chosen.learning_rate)
        offsets = self._table.sample_offsets(rng, pairs, size)
        population = Population(
            center=actor.weights,
            noise=self._table.noise,
            offsets=offsets.repeat(2),
            sigmas=np.tile(np.array([sigma, -sigma], np.float32), pairs),
            # A pair meets the same episode, so its difference is due to the weights alone.
            streams=seeds.streams(rng, pairs, 2).repeat(2, axis=0),
            observed=(rng.random(2 * pairs) < chosen.observation_stats_rate) & chosen.normalize_observations,
        )
        outcomes, info = self._engine.play(actor, population, explore=False)
        if not np.isfinite(outcomes.returns).all():
            raise NonFiniteError("an episode's rewards add up to infinity; scale them down")

        ranks = centered_ranks(outcomes.returns).reshape(pairs, 2)
        gradient = self._table.weighted_sum(offsets, ranks[:, 0] - ranks[:, 1], size) / chosen.population
        self._descend(chosen.weight_decay * actor.weights.astype(np.float64) - gradient, rate)

        if population.observed.any():
            counts = outcomes.lengths * population.observed
            self._observation_stats.merge_moments(counts, outcomes.means, outcomes.squared_deviations)
            self._adopt_observation_stats()
        self._recent.add(outcomes.returns, outcomes.lengths, info)
        self._state["best_return"] = max(self._state["best_return"], float(outcomes.returns.max()))
        self._steps += int(outcomes.lengths.sum())
        self._updates += 1
        return {
            "best_return": self._state["best_return"],
            "return_std": float(outcomes.returns.std()),
            "gradient_norm": math.sqrt(np.square(gradient).sum()),
            "learning_rate": rate,
            "sigma": sigma,
        }

    @np.errstate(over="ignore", invalid="ignore")
    def _descend(self, slope: np.ndarray, rate: float) -> None:
        step = mean = 0.9 * self._state["mean"] + 0.1 * slope
        square = self._state["square"]
        if self._settings.optimizer == "adam":
            square, number = 0.999 * square + 0.001 * slope**2, self._updates + 1
            step = math.sqrt(1 - 0.999**number) / (1 - 0.9**number) * mean / (np.sqrt(square) + 1e-8)
        weights = (self._policy.weights - rate * step).astype(np.float32)
        self._require_finite(weights, square)
        self._policy = self._policy.with_weights(weights)
        self._state |= {"mean": mean, "square": square}

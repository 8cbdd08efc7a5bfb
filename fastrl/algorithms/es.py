"""Evolution strategies (Salimans et al. 2017, arXiv 1703.03864). Needs no gradients and no TensorFlow."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.errors import NonFiniteError
from fastrl._ext.rollout import UNLIMITED, Population
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.schedules import Schedule, check_schedule, value_at
from fastrl.algorithms.core.settings import Settings, inherited, setting
from fastrl.algorithms.evolution.cutoff import check_cutoff, read_cutoff
from fastrl.algorithms.evolution.search import SIGN_TRANSFORMS, Search, SearchSettings
from fastrl.policies.policy import Policy, actor_of
from fastrl.rollouts.episodes import play_pairs
from fastrl.rollouts.populations import require_float_actions, unperturbed
from fastrl.storage.history import Metrics


def _check_sigma(name: str, value: Any) -> Schedule:
    schedule = check_schedule(name, value, positive=True)
    checks.real(f"the end of {name}", value_at(schedule, 1.0), positive=True)  # At 0 nothing is left to compare.
    return schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESSettings(SearchSettings, Settings):
    total_steps: int = inherited(Settings, "total_steps", 10_000_000)
    num_envs: int = inherited(Settings, "num_envs", 16)
    activation: str = inherited(Settings, "activation", "relu")  # With tanh, Pendulum stays in a local optimum.
    learning_rate: Schedule = inherited(Settings, "learning_rate", 0.03)
    observation_clip: float = inherited(Settings, "observation_clip", 5.0)
    min_observation_std: float = inherited(Settings, "min_observation_std", 0.01)
    sigma: Schedule = setting(0.1, _check_sigma, "Deviation of the weight perturbations.")
    action_head: str = setting(
        "scaled", s.check_action_head, "For Box actions: scaled, continuous, uniform:K or custom:-1,...,1."
    )
    clip_actions: bool = setting(True, s.flag, "Clip continuous actions to their bounds.")
    max_episode_steps: int | None = setting(None, s.optional(s.count), "Cut training episodes at this length.")
    episode_cutoff: str | None = setting(
        None,
        s.optional(check_cutoff),
        "adaptive:L,P,K cuts training episodes at L steps, and multiplies L by K when a share P reach it.",
    )
    min_steps: int = setting(0, checks.integer, "Add pairs to a generation until it has this many steps.")
    action_noise_std: float = setting(0.0, s.non_negative, "Deviation of noise on Box actions in training.")
    survival_bonus: float = setting(0.0, checks.real, "Taken off each step's reward before members are compared.")
    noiseless_episodes: int = setting(0, checks.integer, "Episodes that each generation's center plays, for the log.")
    observation_stats_rate: float = setting(1.0, s.fraction, "Share of episodes that feed the statistics.")


class ES(Agent[ESSettings]):
    """Evolution strategies: mirrored perturbations of the weights, ranked by their episodes' returns."""

    name = "es"
    _settings_class = ESSettings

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
        chosen = self._settings
        require_float_actions(chosen.action_noise_std, self._policy.action_space)
        checks.fits_in_memory(f"noiseless_episodes={chosen.noiseless_episodes}", 128 * chosen.noiseless_episodes)
        self._search = Search(chosen, len(self._policy.weights))
        self._state = {**self._search.initial_moments(), "max_episode_return": -math.inf}
        self._cutoff = None if chosen.episode_cutoff is None else read_cutoff(chosen.episode_cutoff)
        if self._cutoff:
            self._state["cutoff"] = self._cutoff.first

    def _iterate(self) -> Metrics:
        chosen, actor, state = self._settings, actor_of(self._policy), dict(self._state)
        sigma, rate = self._scheduled(chosen.sigma), self._scheduled(chosen.learning_rate)
        draw = functools.partial(self._draw, seeds.generator(chosen.seed, "generation", self._updates), sigma)
        members, outcomes, info = play_pairs(self._engine, actor, draw, chosen.population // 2, chosen.min_steps)
        scores = outcomes.returns - chosen.survival_bonus * outcomes.lengths
        if not np.isfinite(scores).all():
            raise NonFiniteError("an episode's rewards add up to infinity; scale them down")
        metrics = self._play_center()

        scores = outcomes.signs if chosen.return_transform in SIGN_TRANSFORMS else scores
        gradient = self._search.gradient(members.offsets[::2], scores)
        weights, moments = self._search.climb(actor.weights, gradient, state, self._updates + 1, rate)
        self._require_finite(weights, moments["square"])
        state |= moments | {"max_episode_return": max(state["max_episode_return"], float(outcomes.returns.max()))}
        if self._cutoff:
            metrics["episode_cutoff"] = state["cutoff"]
            state["cutoff"] = self._cutoff.after(state["cutoff"], outcomes.lengths)
        self._policy, self._state = self._policy.with_weights(weights), state

        if members.observed.any():
            counts = outcomes.lengths[members.observed]
            self._observation_stats.merge_moments(counts, outcomes.means, outcomes.squared_deviations)
            self._adopt_observation_stats()
        self._recent.add(outcomes.returns, outcomes.lengths, info)
        self._steps += int(outcomes.lengths.sum())
        self._updates += 1
        return {
            "max_episode_return": state["max_episode_return"],
            "return_std": float(outcomes.returns.std()),
            "gradient_norm": math.sqrt(np.square(gradient).sum()),
            "learning_rate": rate,
            "sigma": sigma,
            **metrics,
        }

    def _draw(self, rng: np.random.Generator, sigma: float, pairs: int) -> Population:
        chosen, center, table = self._settings, actor_of(self._policy).weights, self._search.table
        return Population(
            center=center,
            noise=table,
            offsets=table.sample_offsets(rng, pairs, len(center)).repeat(2),
            sigmas=np.tile(np.array([sigma, -sigma], np.float32), pairs),
            # A pair meets the same episode, so its difference is due to the weights alone.
            streams=seeds.streams(rng, pairs, 2).repeat(2, axis=0),
            observed=(rng.random(2 * pairs) < chosen.observation_stats_rate) & chosen.normalize_observations,
            max_steps=checks.integer("the episode cutoff", self._state.get("cutoff", UNLIMITED), 1, UNLIMITED),
            action_noise=chosen.action_noise_std,
            survival_bonus=chosen.survival_bonus,
        )

    def _play_center(self) -> Metrics:
        chosen, actor = self._settings, actor_of(self._policy)
        if not chosen.noiseless_episodes:
            return {}
        streams = seeds.streams(seeds.generator(chosen.seed, "noiseless", self._updates), chosen.noiseless_episodes, 2)
        outcomes, _ = self._engine.play(actor, unperturbed(actor, streams), explore=False)
        return {"noiseless_return": float(outcomes.returns.mean()), "noiseless_length": float(outcomes.lengths.mean())}

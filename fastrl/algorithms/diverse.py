"""A set of policies, each rewarded for reaching observations that tell it apart from the others."""

import dataclasses
import functools
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import inherited, setting
from fastrl.algorithms.npo import NPOSettings
from fastrl.algorithms.on_policy.agent import OnPolicyAgent
from fastrl.algorithms.on_policy.learner import Learner
from fastrl.envs.source import EnvLike
from fastrl.networks.encoder import Convolutions, check_convolutions
from fastrl.networks.spec import check_hidden
from fastrl.policies.policy import Policy, actor_of
from fastrl.rewards.diversity import MAX_POLICIES, Diversity, check_prior
from fastrl.rewards.source import RewardSource
from fastrl.rewards.steps import Steps
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.policy_engines import PolicyEngines
from fastrl.rollouts.records import joined
from fastrl.storage.history import Metrics

_OF_CLASSIFIER = ("prior", "last_rewarded", "scale", "hidden", "convolutions", "learning_rate", "epochs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiverseSettings(NPOSettings):
    policies: int = setting(
        4, functools.partial(checks.integer, minimum=2, maximum=MAX_POLICIES), "Policies, each with its own num_envs."
    )
    diversity_scale: Schedule = setting(1.0, check_schedule, "Weight of log q(policy | observation) - log p(policy).")
    diversity_prior: str | tuple[float, ...] | None = setting(
        None, s.optional(check_prior), "p of each policy, such as 0.75,0.25; none means equal ones."
    )
    diversity_last_rewarded: bool = setting(False, s.flag, "q also sees the episode's last rewarded observation.")
    diversity_hidden: tuple[int, ...] | None = setting(
        None, s.optional(check_hidden), "q's hidden layers; none means 512,512 for large images, and else 64,64."
    )
    diversity_convolutions: str | Convolutions | None = setting(
        None, s.optional(check_convolutions), "q's convolutions; none means nature for images of 36x36 or more."
    )
    diversity_learning_rate: float = setting(1e-3, s.positive, "q's step size.")
    diversity_epochs: int = setting(1, s.count, "q's passes over each iteration's steps.")
    log_kl: bool = inherited(NPOSettings, "log_kl", False)


class Diverse(OnPolicyAgent[DiverseSettings]):
    """A set of policies that a classifier rewards for going to different places. By default each learns as in PPO.

    They are `policies`, and `policy` is the first.
    """

    name = "diverse"
    _settings_class = DiverseSettings

    def _new_policy(self) -> Policy:
        return self._first_policy(self._settings)

    def _first_policy(self, chosen: DiverseSettings) -> Policy:
        return chosen._new_policy(*self._engine.spaces, value_head=chosen.baseline == "shared")

    def _steps_per_iteration(self) -> int:
        return self._settings.policies * self._settings.rollout_steps * self._settings.num_envs

    def _own_reward_sources(self) -> list[RewardSource]:
        chosen = self._settings
        options = {name: getattr(chosen, f"diversity_{name}") for name in _OF_CLASSIFIER}
        return [Diversity(policies=chosen.policies, **options)]

    def _set_up(self) -> None:
        chosen, actor = self._settings, actor_of(self._policy)
        if self._source.fixed_num_envs:
            raise ValueError(
                "each policy needs environments of its own; pass an id, or a factory such as lambda: MyEnv()"
            )
        checks.fits_in_memory(
            "policies * rollout_steps * num_envs",
            self._steps_per_iteration() * (32 * chosen.epochs + 8 * actor.spec.inputs),
        )
        super()._set_up()
        self._engine = self._engines = PolicyEngines([self._engine])  # type: ignore[assignment]
        self._learners: list[Learner] = []
        for index in range(chosen.policies):
            own, weights = chosen, actor.weights
            if index:
                own = dataclasses.replace(
                    chosen, seed=int(seeds.generator(chosen.seed, "policies", index).integers(2**63))
                )
                weights = weights if chosen.initial_policy else self._first_policy(own).weights
                arguments = own.num_envs, own.seed, self._threads, own.log_info, None, self._calls_python_each_step()
                self._engines.each.append(open_engine(self._source, *arguments, self._cluster))
            self._learners.append(
                learner := Learner(own, actor.spec, self._threads, own.num_envs, self._require_finite)
            )
            self._state[str(index)] = {"weights": weights, "updates": 0, **learner.initial_state(weights)}
            self._parts[f"reward_scaler{index}"] = learner.reward_scaler

    def _forget_episodes(self) -> None:
        for learner, state in zip(self._learners, self._state.values(), strict=True):
            learner.forget_episodes(state)

    @property
    def policies(self) -> list[Policy]:
        """The set as it is now."""
        return [self._policy.with_weights(state["weights"]) for state in self._state.values()]

    def _task_policies(self) -> list[tuple[Policy, EnvLike, dict[str, Any]]]:
        return [(policy, self._env, self._source.kwargs) for policy in self.policies]

    def _steps_for_sources(self, batch: Batch) -> Steps:
        steps = super()._steps_for_sources(batch)
        return dataclasses.replace(steps, extras={"policies": steps.envs // self._settings.num_envs})

    def _iterate(self) -> Metrics:
        chosen, states = self._settings, [dict(state) for state in self._state.values()]
        actors = [actor_of(policy) for policy in self.policies]
        collected = self._engines.collect(actors, chosen.rollout_steps)
        batches = [batch for batch, _ in collected]
        if not any(batch.valid.any() for batch in batches):
            return {}
        rewards = np.split(self._rewarded(joined(batches)).rewards, chosen.policies, axis=1)
        figures = []
        for learner, state, actor, batch, own in zip(self._learners, states, actors, batches, rewards, strict=True):
            if batch.valid.any():
                update = learner.step(state, actor, batch._replace(rewards=own), state["updates"], self._share_done)
                state["weights"], state["updates"], metrics = update
                figures.append(metrics)
        metrics = {name: _pooled(name, [each[name] for each in figures]) for name in figures[0]}
        updates, state = sum(own["updates"] for own in states), dict(zip(self._state, states, strict=True))
        metrics |= self._commit(states[0]["weights"], state, updates, collected)
        return metrics | {f"episode_return/{index}": _mean_return(batch) for index, batch in enumerate(batches)}


def _pooled(name: str, values: list[float]) -> float:
    return max(values) if name == "largest_kl" else float(np.mean(values))


def _mean_return(batch: Batch) -> float:
    """Of the episodes that ended in it."""
    returns = batch.episode_returns[batch.terminated | batch.truncated]
    return float(returns.mean()) if len(returns) else np.nan

"""On-policy optimisation of a surrogate objective: the core that PPO and its relatives configure."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.graph_threads import GraphThreads
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.arrays import RewardScaler, center_advantages, gae
from fastrl.policies.network import NetworkSpec, check_hidden
from fastrl.policies.policy import Policy, actor_of
from fastrl.storage.history import Metrics

LOSSES = ("vanilla", "surrogate", "surrogate_clip")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NPOSettings(Settings):
    loss: str = setting("surrogate_clip", s.one_of(LOSSES), "vanilla, surrogate or surrogate_clip.")
    value_hidden: tuple[int, ...] | None = setting(
        None, s.optional(check_hidden), "Sizes of the value network's hidden layers; none means as hidden."
    )
    rollout_steps: int = setting(256, s.count, "Steps per environment and iteration.")
    batch_size: int = setting(128, s.count, "The most rows in a minibatch.")
    epochs: int = setting(10, s.count, "Passes over each iteration's steps.")
    gamma: float = setting(0.99, s.fraction, "Discount.")
    gae_lambda: float = setting(0.95, s.fraction, "Trades the advantages' bias (0) against their variance (1).")
    clip_range: Schedule = setting(0.2, s.positive_schedule, "How far the probability ratio may move from 1.")
    entropy_coef: Schedule = setting(0.0, check_schedule, "Weight of the entropy bonus.")
    value_coef: float = setting(0.5, s.non_negative, "Weight of the value loss.")
    max_grad_norm: float | None = setting(0.5, s.optional(s.positive), "Limit on the gradient's norm.")
    normalize_rewards: bool = setting(True, s.flag, "Scale rewards by the deviation of their running return.")
    normalize_advantages: bool = setting(True, s.flag, "Standardise each iteration's advantages.")
    initial_log_std: float = setting(0.0, checks.real, "Log of the first deviation of continuous actions.")
    action_head: str = setting(
        "scaled", s.check_action_head, "For Box actions: scaled, continuous, uniform:K or custom:-1,...,1."
    )
    clip_actions: bool = setting(True, s.flag, "Clip continuous actions to their bounds.")


def minibatch_order(rng: np.random.Generator, valid: np.ndarray, batch_size: int, epochs: int) -> np.ndarray:
    """Shuffled indices of the valid rows, a minibatch per row, padded with -1 to a shape that never changes.

    The rows are dealt evenly, so 65 in minibatches of 64 give 33 and 32 rather than 64 and 1.
    """
    rows, width = np.flatnonzero(valid).astype(np.int32), min(batch_size, valid.size)
    order = np.full((epochs * math.ceil(valid.size / width), width), -1, np.int32)
    count = math.ceil(len(rows) / width)
    dealt = np.full(count * width, -1, np.int32)
    for epoch in range(epochs):
        dealt[: len(rows)] = rows[rng.permutation(len(rows))]
        order[epoch * count : (epoch + 1) * count] = dealt.reshape(width, count).T
    return order


class NPO(Agent[NPOSettings]):
    """Policy optimisation with a choice of surrogate loss, a value network and GAE."""

    name = "npo"
    settings_class = NPOSettings

    def _settings_for_envs(self, num_envs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self.settings_class()
        steps = math.ceil(defaults.rollout_steps * defaults.num_envs / num_envs)
        return {"num_envs": num_envs, "rollout_steps": given.get("rollout_steps", max(steps, 16))}

    def _steps_per_iteration(self) -> int:
        return self._settings.rollout_steps * self._settings.num_envs

    def _new_policy(self) -> Policy:
        chosen = self._settings
        return Policy(
            *self._engine.spaces,
            hidden=chosen.hidden,
            activation=chosen.activation,
            action_head=chosen.action_head,
            log_std=chosen.initial_log_std,
            clip_actions=chosen.clip_actions,
            seed=chosen.seed,
        )

    def _set_up(self) -> None:
        chosen, policy = self._settings, actor_of(self._policy).spec
        checks.fits_in_memory("rollout_steps * num_envs * epochs", 32 * self._steps_per_iteration() * chosen.epochs)
        hidden = chosen.hidden if chosen.value_hidden is None else chosen.value_hidden
        self._value = NetworkSpec(policy.inputs, hidden, 1, chosen.activation)
        self._state = {
            "value_weights": self._value.initial_weights(seeds.generator(chosen.seed, "value weights"), 1.0),
            "adam": np.zeros((2, policy.size + self._value.size), np.float32),
        }
        self._reward_scaler = RewardScaler(chosen.num_envs, gamma=chosen.gamma)
        self._graph_threads = GraphThreads(chosen.threads)
        self._parts |= {"rewards": self._reward_scaler, "graph": self._graph_threads}

    def _forget_episodes(self) -> None:
        self._reward_scaler.reset()

    def _iterate(self) -> Metrics:
        chosen = self._settings
        batch, info = self._engine.collect(actor_of(self._policy), chosen.rollout_steps)
        if not batch.valid.any():
            return {}
        rewards, flags = batch.rewards, (batch.terminated, batch.truncated)
        if chosen.normalize_rewards:
            rewards = self._reward_scaler(rewards, *flags, batch.valid)
        values, next_values = self._values(batch)
        advantages, returns = gae(
            rewards, values, next_values, *flags, gamma=chosen.gamma, gae_lambda=chosen.gae_lambda, valid=batch.valid
        )
        unexplained, spread = advantages[batch.valid].var(), returns[batch.valid].var()
        if chosen.normalize_advantages:
            advantages = center_advantages(advantages, valid=batch.valid)
        metrics = self._update(batch, advantages, returns)
        # Only now, so that the update saw the observations scaled as the rollout did.
        if chosen.normalize_observations:
            self._observation_stats.update(batch.observations, valid=None if batch.valid.all() else batch.valid)
            self._adopt_observation_stats()
        self._recent.add_ended(batch, info)
        self._steps += int(batch.valid.sum())
        return {**metrics, "explained_variance": float(1 - unexplained / spread) if spread else math.nan}

    def _values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The values of each step's observation and of its true successor."""

        def predict(observations: np.ndarray) -> np.ndarray:
            rows, scaling = observations.reshape(-1, self._value.inputs), actor_of(self._policy).scaling
            return self._value.predict(self._state["value_weights"], scaling, rows, self._threads)[:, 0]

        values = predict(batch.observations).reshape(batch.rewards.shape)
        # Elsewhere the successor is the next row, or follows a termination and does not count.
        unseen = batch.truncated.copy()
        unseen[-1] = True
        next_values = np.roll(values, -1, axis=0)
        next_values[unseen] = predict(batch.next_observations[unseen])
        self._require_finite(values, next_values)
        return values, next_values

    def _update(self, batch: Batch, advantages: np.ndarray, returns: np.ndarray) -> Metrics:
        self._graph_threads.start()
        from fastrl.graphs import npo as graph

        chosen, actor, size = self._settings, actor_of(self._policy), batch.valid.size
        knobs = graph.Knobs(
            learning_rate=self._scheduled(chosen.learning_rate),
            clip_range=self._scheduled(chosen.clip_range),
            entropy_coef=self._scheduled(chosen.entropy_coef),
            value_coef=chosen.value_coef,
            max_grad_norm=chosen.max_grad_norm or math.inf,
            observation_clip=actor.scaling.clip,
            updates_before=self._updates,
        )
        rng = seeds.generator(chosen.seed, "minibatches", self._updates)
        order = minibatch_order(rng, batch.valid, chosen.batch_size, chosen.epochs)
        model = graph.Model(actor.spec, self._value, tuple(np.diff(actor.head.edges).tolist()), chosen.loss)
        with np.errstate(over="ignore"):
            columns = [part.reshape(size, -1) for part in (batch.samples, batch.log_probs, advantages, returns)]
            table = np.concatenate(columns, axis=1, dtype=np.float32)
            numbers = np.concatenate([knobs, actor.scaling.shift, actor.scaling.scale], dtype=np.float32)
        state = np.vstack([np.concatenate([actor.weights, self._state["value_weights"]]), self._state["adam"]])
        state, figures = graph.minibatch_update(model)(
            state, batch.observations.reshape(size, -1), table, order, numbers
        )
        self._require_finite(state, figures)
        self._policy = self._policy.with_weights(state[0, : actor.spec.size])
        self._state = {"value_weights": state[0, actor.spec.size :], "adam": state[1:]}
        self._updates += int((order[:, 0] >= 0).sum())
        return {**dict(zip(graph.METRICS, figures.tolist(), strict=True)), "learning_rate": knobs.learning_rate}

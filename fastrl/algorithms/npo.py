"""On-policy optimisation of a surrogate objective: the core that PPO, VPG, TRPO and TNPG configure."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.on_policy.agent import OnPolicyAgent
from fastrl.algorithms.on_policy.baselines import NetworkBaseline, explained_variance, new_baseline
from fastrl.algorithms.on_policy.settings import BaselineSettings, TrustRegionSettings, iterations
from fastrl.arrays import RewardScaler, center_advantages, gae
from fastrl.policies import distributions
from fastrl.policies.network import NetworkSpec
from fastrl.policies.policy import Policy, actor_of
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from fastrl.graphs.npo import PolicyModel
    from fastrl.graphs.tables import Table

LOSSES = ("vanilla", "surrogate", "surrogate_clip")
OPTIMIZERS = ("adam", "batch_adam", "trust_region", "penalized")
ENTROPY_METHODS = ("regularized", "max", "no_entropy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NPOSettings(TrustRegionSettings, BaselineSettings):
    loss: str = setting("surrogate_clip", s.one_of(LOSSES), "vanilla, surrogate or surrogate_clip.")
    optimizer: str = setting(
        "adam",
        s.one_of(OPTIMIZERS),
        "adam (minibatches), batch_adam (one step), trust_region, or penalized (L-BFGS with a KL penalty).",
    )
    lbfgs_iterations: int = setting(20, iterations, "L-BFGS iterations for each penalty that is tried.")
    rollout_steps: int = setting(256, s.count, "Steps per environment and iteration.")
    gae_lambda: float = setting(0.95, s.fraction, "Trades the advantages' bias (0) against their variance (1).")
    clip_range: Schedule = setting(0.2, s.positive_schedule, "How far the probability ratio may move from 1.")
    entropy_coef: Schedule = setting(0.0, check_schedule, "Weight of the entropy bonus.")
    entropy_method: str = setting(
        "regularized",
        s.one_of(ENTROPY_METHODS),
        "The bonus joins the loss (regularized), the reward (max), or no_entropy.",
    )
    sampled_entropy: bool = setting(False, s.flag, "Take -log p of the action drawn for the entropy.")
    softplus_entropy: bool = setting(False, s.flag, "Pass the entropy through softplus, which keeps it positive.")
    value_coef: float = setting(0.5, s.non_negative, "Weight of the value loss, where adam minimises both.")
    normalize_advantages: bool = setting(True, s.flag, "Standardise each iteration's advantages.")
    positive_advantages: bool = setting(False, s.flag, "Then shift them so that all are above 0.")
    log_kl: bool = setting(True, s.flag, "Measure mean_kl and largest_kl after Adam's steps, at the cost of a pass.")
    centres_with_max_entropy: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.entropy_method == "no_entropy" and self.entropy_coef != 0:
            raise ValueError(f"entropy_method='no_entropy' needs entropy_coef=0, got {self.entropy_coef!r}")
        if self.entropy_method == "max" and self.normalize_advantages and not self.centres_with_max_entropy:
            raise ValueError("entropy_method='max' needs normalize_advantages=False")
        if self.value_learning_rate is not None and self.fits_jointly:
            raise ValueError(
                "value_learning_rate does not apply to optimizer='adam', which has one rate for both networks"
            )

    @property
    def fits_jointly(self) -> bool:
        """Whether one optimiser moves the policy and the baseline."""
        return self.optimizer == "adam" and self.baseline != "linear"


SettingsT = TypeVar("SettingsT", bound=NPOSettings)


class NPO(OnPolicyAgent[SettingsT]):
    """Policy optimisation with a choice of loss, optimiser, entropy method and baseline, and GAE."""

    name = "npo"
    settings_class: ClassVar[Any] = NPOSettings

    def _settings_for_envs(self, num_envs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self.settings_class()
        steps = math.ceil(defaults.rollout_steps * defaults.num_envs / num_envs)
        return {"num_envs": num_envs, "rollout_steps": given.get("rollout_steps", max(steps, 16))}

    def _steps_per_iteration(self) -> int | None:
        return math.prod(self._batch_shape())

    def _batch_shape(self) -> tuple[int, int]:
        return self._settings.rollout_steps, self._settings.num_envs

    def _baseline_spec(self) -> NetworkSpec:
        return actor_of(self._policy).spec

    def _new_policy(self) -> Policy:
        return self._settings.new_policy(*self._engine.spaces, value_head=self._settings.baseline == "shared")

    def _set_up(self) -> None:
        super()._set_up()
        chosen, (steps, lanes) = self._settings, self._batch_shape()
        checks.fits_in_memory("rollout_steps * num_envs * epochs", 32 * steps * lanes * chosen.epochs)
        self._baseline = new_baseline(chosen, self._baseline_spec(), self._threads, lanes, not chosen.fits_jointly)
        self._state |= self._baseline.initial_state()
        if chosen.optimizer in ("adam", "batch_adam"):
            self._state["adam"] = np.zeros((2, len(self._flat(self._state))), np.float32)
        elif chosen.optimizer == "penalized":
            self._state["kl_penalty"] = 1.0
        self._reward_scaler = self._parts["rewards"] = RewardScaler(lanes, gamma=chosen.gamma)

    def _forget_episodes(self) -> None:
        self._reward_scaler.reset()
        if "value_memories" in self._state:
            self._state["value_memories"][:] = 0

    def _iterate(self) -> Metrics:
        chosen, actor, state = self._settings, actor_of(self._policy), dict(self._state)
        batch, info = self._engine.collect(actor, chosen.rollout_steps)
        if not batch.valid.any():
            return {}
        values = self._baseline.values(state, batch, actor)
        columns, explained = self._targets(batch, self._rewards(batch), values.now, values.next)
        table = self._table(batch, **columns, **values.columns)
        flat, updates, metrics = self._improve(state, table, self._model())
        if not chosen.fits_jointly:
            metrics |= self._baseline.fit(state, batch, table, self._value_rate())
        elif "value_weights" in state:
            state["value_weights"] = flat[actor.spec.size :]
        self._require_finite(np.array([*metrics.values()]))
        self._commit(flat[: actor.spec.size], state, updates, [(batch, info)])
        return {**metrics, "explained_variance": explained}

    def _rewards(self, batch: Batch) -> np.ndarray:
        """What the policy is trained to collect, before any scaling."""
        chosen = self._settings
        if chosen.entropy_method != "max":
            return batch.rewards
        if chosen.sampled_entropy:
            bonus = -batch.log_probs
        else:
            bonus = np.zeros(batch.valid.shape)
            bonus[batch.valid] = distributions.of_steps(actor_of(self._policy), batch, self._threads).entropy()
        bonus = np.logaddexp(0, bonus) if chosen.softplus_entropy else bonus
        return batch.rewards + self._scheduled(chosen.entropy_coef) * bonus

    def _targets(
        self, batch: Batch, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray
    ) -> tuple[dict[str, np.ndarray], float]:
        """The advantages and returns, and the share of the returns' variance that the baseline explains."""
        chosen, flags, valid = self._settings, (batch.terminated, batch.truncated), batch.valid
        self._require_finite(values, next_values)
        if chosen.normalize_rewards:
            rewards = self._reward_scaler(rewards, *flags, valid)
        advantages, returns = gae(
            rewards, values, next_values, *flags, gamma=chosen.gamma, gae_lambda=chosen.gae_lambda, valid=valid
        )
        explained = explained_variance(advantages, returns, valid)
        if chosen.normalize_advantages:
            advantages = center_advantages(advantages, valid=valid)
        if chosen.positive_advantages:
            advantages = advantages - advantages[valid].min() + 1e-8
        return {"advantages": advantages, "returns": returns}, explained

    def _value_rate(self) -> float:
        return self._scheduled(self._settings.value_learning_rate or self._settings.learning_rate)

    def _flat(self, state: Tree) -> np.ndarray:
        """What the optimiser moves."""
        if self._settings.fits_jointly and "value_weights" in state:
            return np.concatenate([self._policy.weights, state["value_weights"]])
        return self._policy.weights

    def _improve(
        self, state: Tree, table: "Table", model: "PolicyModel", **knobs: float
    ) -> tuple[np.ndarray, int, Metrics]:
        """The new flat vector, the count of updates with these, and the metrics."""
        from fastrl.algorithms.on_policy import updates
        from fastrl.graphs.npo import Surrogate

        chosen, old, value = self._settings, self._flat(state), None
        if chosen.fits_jointly and isinstance(self._baseline, NetworkBaseline):
            value = self._baseline.spec if chosen.baseline == "network" else "shared"
        objective = Surrogate(model, chosen.loss, chosen.sampled_entropy, chosen.softplus_entropy, value)
        knobs["clip_range"], knobs["value_coef"] = self._scheduled(chosen.clip_range), chosen.value_coef
        knobs["entropy_coef"] = self._scheduled(chosen.entropy_coef) if chosen.entropy_method == "regularized" else 0.0
        max_kl = self._scheduled(chosen.max_kl)

        if chosen.optimizer == "trust_region":
            flat, metrics = updates.natural_step(objective, table, old, knobs, chosen, max_kl)
            return flat, self._updates + 1, metrics
        if chosen.optimizer == "penalized":
            penalty = state["kl_penalty"]
            flat, metrics = updates.penalized_step(
                objective, table, old, knobs, penalty, max_kl, chosen.lbfgs_iterations
            )
            state["kl_penalty"] = metrics["kl_penalty"]
            return flat, self._updates + 1, metrics
        adam = updates.Adam(state["adam"], self._updates, self._scheduled(chosen.learning_rate), chosen.max_grad_norm)
        rng = seeds.generator(chosen.seed, "minibatches", self._updates)
        minibatches = table.shuffled(rng, chosen.batch_size, chosen.epochs) if chosen.optimizer == "adam" else None
        flat, metrics = adam.descend(objective, table, old, knobs, minibatches)
        state["adam"] = adam.moments
        if chosen.log_kl:
            metrics |= updates.measure_kl(objective, table, old, flat)
        return flat, adam.updates, {**metrics, "learning_rate": adam.rate}

"""On-policy optimisation of a surrogate objective: the core that PPO, VPG, TRPO and TNPG configure."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.on_policy.agent import OnPolicyAgent
from fastrl.algorithms.on_policy.learner import Learner, Update
from fastrl.algorithms.on_policy.settings import BaselineSettings, TrustRegionSettings, iterations
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.policy import Policy, actor_of
from fastrl.storage.history import Metrics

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
    _centres_with_max_entropy: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.entropy_method == "no_entropy" and self.entropy_coef != 0:
            raise ValueError(f"entropy_method='no_entropy' needs entropy_coef=0, got {self.entropy_coef!r}")
        if self.entropy_method == "max" and self.normalize_advantages and not self._centres_with_max_entropy:
            raise ValueError("entropy_method='max' needs normalize_advantages=False")
        if self.value_learning_rate is not None and self._fits_jointly:
            raise ValueError(
                "value_learning_rate does not apply to optimizer='adam', which has one rate for both networks"
            )

    @property
    def _fits_jointly(self) -> bool:
        """Whether one optimiser moves the policy and the baseline."""
        return self.optimizer == "adam" and self.baseline != "linear"


SettingsT = TypeVar("SettingsT", bound=NPOSettings)


class NPO(OnPolicyAgent[SettingsT]):
    """Policy optimisation with a choice of loss, optimiser, entropy method and baseline, and GAE."""

    name = "npo"
    _settings_class: ClassVar[Any] = NPOSettings

    def _settings_for_envs(self, num_envs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self._settings_class()
        steps = math.ceil(defaults.rollout_steps * defaults.num_envs / num_envs)
        return {"num_envs": num_envs, "rollout_steps": given.get("rollout_steps", max(steps, 16))}

    def _steps_per_iteration(self) -> int | None:
        return math.prod(self._batch_shape())

    def _batch_shape(self) -> tuple[int, int]:
        return self._settings.rollout_steps, self._settings.num_envs

    def _baseline_spec(self) -> NetworkSpec:
        return actor_of(self._policy).spec

    def _new_policy(self) -> Policy:
        return self._settings._new_policy(*self._engine.spaces, value_head=self._settings.baseline == "shared")

    def _set_up(self) -> None:
        super()._set_up()
        chosen, (steps, lanes) = self._settings, self._batch_shape()
        checks.fits_in_memory("rollout_steps * num_envs * epochs", 32 * steps * lanes * chosen.epochs)
        self._learner = Learner(chosen, self._baseline_spec(), self._threads, lanes, self._require_finite)
        self._state |= self._learner.initial_state(self._moved_weights())
        self._parts["reward_scaler"] = self._learner.reward_scaler

    def _moved_weights(self) -> np.ndarray:
        """What the optimiser moves, besides any baseline."""
        return self._policy.weights

    def _forget_episodes(self) -> None:
        self._learner.forget_episodes(self._state)

    def _iterate(self) -> Metrics:
        batch, info = self._collect()
        if not batch.valid.any():
            return {}
        self._graph_threads.start()
        state = dict(self._state)
        weights, updates, metrics = self._update(state, self._rewarded(batch))
        return metrics | self._commit(weights, state, updates, [(batch, info)])

    def _collect(self) -> tuple[Batch, np.ndarray]:
        return self._engine.collect(actor_of(self._policy), self._settings.rollout_steps)

    def _update(self, state: Tree, batch: Batch) -> Update:
        return self._learner.step(state, actor_of(self._policy), batch, self._updates, self._share_done)

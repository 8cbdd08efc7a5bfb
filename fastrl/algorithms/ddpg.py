"""Deep deterministic policy gradient (Lillicrap et al. 2015, arXiv 1509.02971)."""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.off_policy.actor_critic import ActorCritic, ActorCriticSettings
from fastrl.algorithms.off_policy.exploration import Habits
from fastrl.algorithms.off_policy.loop import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPGSettings(ActorCriticSettings):
    action_noise: str | None = setting(
        "gaussian", s.optional(s.one_of(("gaussian", "ou"))), "gaussian, ou (Ornstein-Uhlenbeck) or none."
    )
    action_noise_std: Schedule = setting(0.1, check_schedule, "The noise's sigma, with the bounds at -1 and 1.")
    ou_theta: float = setting(0.15, s.non_negative, "How strongly Ornstein-Uhlenbeck noise returns to 0.")
    ou_dt: float = setting(0.01, s.positive, "The time step of Ornstein-Uhlenbeck noise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        s.fraction("ou_theta * ou_dt", self.ou_theta * self.ou_dt)


SettingsT = TypeVar("SettingsT", bound=DDPGSettings)


class DDPG(ActorCritic[SettingsT]):
    """Deep deterministic policy gradient, for Box actions with finite bounds."""

    name = "ddpg"
    _settings_class = DDPGSettings
    _action_head = "tanh"
    _critic_count = 1
    _loss_names = ("value_loss", "policy_loss", "q_mean")

    def _initial_nets(self) -> Arrays:
        nets = super()._initial_nets()
        return {**nets, "actor_target": nets["actor"].copy()}

    def _habits(self, warming_up: bool) -> Habits:
        chosen = self._settings
        habits = Habits(
            float(warming_up), spread=self._scheduled(chosen.action_noise_std) if chosen.action_noise else 0
        )
        if chosen.action_noise == "ou":
            return habits._replace(
                keep=1 - chosen.ou_theta * chosen.ou_dt, spread=habits.spread * math.sqrt(chosen.ou_dt)
            )
        return habits

    def _prepare(self, rows: Arrays, positions: np.ndarray, rng: np.random.Generator) -> tuple[Any, dict[str, float]]:
        from fastrl.graphs.actor_critic import DeterministicLearner

        return DeterministicLearner(self._networks()), self._shared_knobs(positions[0])

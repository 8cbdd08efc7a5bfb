"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import dataclasses
import math
from typing import Any

import numpy as np

from fastrl._base import checks
from fastrl.algorithms.architecture import MEMORY
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import setting, without
from fastrl.algorithms.off_policy.actor_critic import ActorCritic, ActorCriticSettings
from fastrl.algorithms.off_policy.exploration import Habits
from fastrl.algorithms.off_policy.loop import Arrays, with_moments

# The policy's own randomness explores.
_PARAM_NOISE = ("param_noise", "param_noise_std", "param_noise_target", "param_noise_layers", "param_noise_adapt_every")


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*MEMORY, *_PARAM_NOISE)
class SACSettings(ActorCriticSettings):
    entropy_coef: float = setting(0.2, s.positive, "Weight of the entropy bonus; with tune_entropy, its first value.")
    tune_entropy: bool = setting(True, s.flag, "Adjust entropy_coef until the policy has target_entropy.")
    target_entropy: float | None = setting(
        None, s.optional(checks.real), "Entropy to aim at, with bounds at -1 and 1; none means -1 per action entry."
    )


class SAC(ActorCritic[SACSettings]):
    """Soft actor-critic, for Box actions with finite bounds."""

    name = "sac"
    _settings_class = SACSettings
    _action_head = "tanh_gaussian"
    _critic_count = 2
    _loss_names = ("value_loss", "policy_loss", "q_mean", "entropy", "entropy_coef")

    def _initial_nets(self) -> Arrays:
        log_coef = np.array([math.log(self._settings.entropy_coef)], np.float32)
        return {**super()._initial_nets(), **with_moments("log_entropy_coef", log_coef)}

    def _habits(self, warming_up: bool) -> Habits:
        return Habits(float(warming_up))

    def _prepare(self, rows: Arrays, positions: np.ndarray, rng: np.random.Generator) -> tuple[Any, dict[str, float]]:
        from fastrl.graphs.actor_critic import SoftLearner

        chosen = self._settings
        rows["noise"], rows["target_noise"] = rng.standard_normal((2, *rows["action"].shape), np.float32)
        target = -self._actions.size if chosen.target_entropy is None else chosen.target_entropy
        knobs = {"target_entropy": target, "tune_entropy": float(chosen.tune_entropy)}
        return SoftLearner(self._networks()), self._shared_knobs(positions[0]) | knobs

"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477)."""

import dataclasses
from typing import Any

import numpy as np

from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.ddpg import DDPG, DDPGSettings
from fastrl.algorithms.off_policy.loop import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Settings(DDPGSettings):
    policy_delay: int = setting(2, s.count, "Critic updates for each update of the actor and the targets.")
    target_noise_std: float = setting(0.2, s.non_negative, "Deviation of the noise on the target's action.")
    target_noise_clip: float = setting(0.5, s.non_negative, "Limit on that noise.")


class TD3(DDPG[TD3Settings]):
    """DDPG with the lesser of two critics, a smoothed target and a delayed actor."""

    name = "td3"
    _settings_class = TD3Settings
    _critic_count = 2

    def _prepare(self, rows: Arrays, positions: np.ndarray, rng: np.random.Generator) -> tuple[Any, dict[str, float]]:
        chosen = self._settings
        noise = chosen.target_noise_std * rng.standard_normal(rows["action"].shape, np.float32)
        rows["target_noise"] = noise.clip(-chosen.target_noise_clip, chosen.target_noise_clip)
        turns, waits = np.divmod(self._updates + np.arange(1, len(positions)), chosen.policy_delay)
        rows["actor_step"] = np.where(waits == 0, turns, 0).astype(np.float32)
        learner, knobs = super()._prepare(rows, positions, rng)
        return learner, knobs | {"policy_delay": chosen.policy_delay}

"""An algorithm whose score is a known function of its settings, so that a study of it is instant and predictable."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np

import fastrl
from fastrl import parts
from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl.training.fields import setting


class Payout(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=0.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, True, False, {"is_success": self.reward < -0.5}


if "Payout-v0" not in gymnasium.registry:
    gymnasium.register("Payout-v0", Payout, max_episode_steps=1, disable_env_checker=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DialSettings(fastrl.ES.settings_class):
    dial: float = setting(0.0, checks.real, "The score is highest at 0.7.")
    fate: str = setting("", lambda _, value: value, "What goes wrong.")

    def check_together(self):
        if self.fate == "invalid" and self.dial > 0:
            raise ValueError("these do not go together")


def _meet(fate):
    if fate == "diverge":
        raise NonFiniteError("the weights are not finite")
    if fate == "raise":
        raise KeyError("the simulator broke")
    if fate == "die":
        os.kill(os.getpid(), signal.SIGKILL)


@parts.register
class Dial(fastrl.ES):
    name = "dial"
    settings_class = DialSettings

    def __init__(self, env, **settings):
        super().__init__(env, **{"population": 2, "num_envs": 1, "noise_table_size": 1000, "hidden": ()} | settings)

    def iterate(self, run):
        _meet(run.settings.fate)
        if run.settings.dial and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            while Path("hold").exists():
                time.sleep(0.01)
        return super().iterate(run)

    def tasks(self, run):
        settings = run.settings
        score = -abs(settings.dial - 0.7) + settings.seed % 100 / 1e4
        if settings.fate == "lucky" and settings.dial and settings.seed >= 1500:  # The fresh seeds.
            score -= 1
        return [(self.policy, "Payout-v0", {"reward": score})]

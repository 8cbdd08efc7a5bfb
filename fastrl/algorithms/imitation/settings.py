"""The settings of the critic and the recognition model."""

import dataclasses
import functools
import reprlib
from typing import Any

from fastrl._base import checks
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.algorithms.imitation.pairs import ACTION_NORMALIZATIONS
from fastrl.networks.spec import check_hidden
from fastrl.policies.coded import MAX_LEVELS

passes = functools.partial(s.count, maximum=10_000)


def for_each_level(check: s.Check, separator: str | None = None) -> s.Check:
    """A list with a value for each level, or one value as a list of one. `separator` divides text into several."""

    def read(part: str) -> float | str:
        try:
            return float(part)
        except ValueError:
            return part.strip()

    def checked(name: str, value: Any) -> tuple[Any, ...]:
        if separator and isinstance(value, str):
            value = [read(part) for part in value.split(separator)]
        values = value if isinstance(value, list | tuple) else [value]
        if not 1 <= len(values) <= MAX_LEVELS:
            raise ValueError(f"{name} must have 1 to {MAX_LEVELS} values, got {reprlib.repr(value)}")
        return tuple(check(name, each) for each in values)

    return checked


@dataclasses.dataclass(frozen=True, kw_only=True)
class CriticSettings(Settings):
    critic: str = setting(
        "discriminator",
        s.one_of(("discriminator", "wasserstein")),
        "discriminator (a classifier, D = sigmoid of its score) or wasserstein.",
    )
    critic_reward: str = setting(
        "logit",
        s.one_of(("logit", "positive")),
        "logit (the raw score) or, for the discriminator, positive: -log(1 - D).",
    )
    absorbing_states: bool = setting(True, s.flag, "Let the critic also judge ending an episode, as one more state.")
    critic_scale: Schedule = setting(1.0, check_schedule, "Weight of the critic's reward.")
    critic_clip_low: float | None = setting(None, s.optional(checks.real), "Floor on the critic's reward.")
    critic_clip_high: float | None = setting(None, s.optional(checks.real), "Ceiling on the critic's reward.")
    normalize_learned_rewards: bool = setting(False, s.flag, "Divide the learned rewards each by its moving deviation.")
    critic_hidden: tuple[int, ...] = setting((64, 64), check_hidden, "Sizes of the critic's joint ReLU layers.")
    critic_observation_hidden: tuple[int, ...] = setting((), check_hidden, "Layers that see only the observation.")
    critic_action_hidden: tuple[int, ...] = setting((), check_hidden, "Layers that see only the action.")
    critic_dropout: float = setting(
        0.0, functools.partial(checks.real, minimum=0, maximum=0.99), "Share of its hidden units dropped in training."
    )
    gradient_penalty_coef: float = setting(1.0, s.non_negative, "Weight of the penalty on a slope other than 1.")
    critic_learning_rate: float = setting(1e-3, s.positive, "Step size of the critic's RMSProp.")
    critic_epochs: int = setting(2, passes, "The critic's passes over each iteration's steps.")
    critic_batch_size: int = setting(256, s.count, "The policy's rows in its minibatch, and as many of the expert's.")
    critic_buffer_size: int = setting(0, checks.integer, "Draw the policy's rows from that many latest; 0 is off.")
    normalize_critic_observations: bool = setting(True, s.flag, "Standardise the observations that it sees.")
    action_normalization: str = setting(
        "range",
        s.one_of(ACTION_NORMALIZATIONS),
        "For the Box actions that it sees: range (bounds to -1 and 1), standardized (by statistics) or none.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic == "wasserstein" and self.critic_reward != "logit":
            raise ValueError(f"critic_reward={self.critic_reward!r} needs critic='discriminator'")
        if self.critic == "wasserstein" and not self.gradient_penalty_coef:
            raise ValueError(
                "critic='wasserstein' needs a gradient_penalty_coef above 0, or its scores grow without limit"
            )
        if self.critic_clip_low is not None and self.critic_clip_high is not None:
            checks.real("critic_clip_high", self.critic_clip_high, self.critic_clip_low)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecognitionSettings(CriticSettings):
    recognition_scale: Schedule = setting(1.0, check_schedule, "Weight of the reward q(code | observation, action).")
    recognition_hidden: tuple[int, ...] = setting((32, 32), check_hidden, "Sizes of that model's ReLU layers.")
    recognition_learning_rate: float = setting(1e-3, s.positive, "Step size of its Adam.")
    recognition_epochs: int = setting(2, passes, "Its passes over each iteration's steps.")
    recognition_batch_size: int = setting(256, s.count, "The most rows in its minibatch.")

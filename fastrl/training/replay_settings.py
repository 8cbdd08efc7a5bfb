"""The settings of the algorithms with a replay buffer."""

import dataclasses
import functools
from collections.abc import Mapping

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl.training import fields as f
from fastrl.training.baselines import FittingSettings
from fastrl.training.demonstrations import DemonstrationSettings
from fastrl.training.fields import same_as, setting
from fastrl.training.own_code import LossTermSettings, NetworkSettings
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    HindsightSettings,
    ImageSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    SamplingSettings,
)

MAX_UNROLLED = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(
    HindsightSettings,
    DemonstrationSettings,
    LossTermSettings,
    KeySettings,
    NetworkSettings,
    GrowthSettings,
    ImageSettings,
    GradientSettings,
    RunSettings,
):
    """What every algorithm with a replay buffer has."""

    total_steps: int = same_as(RunSettings, "total_steps", 100_000)
    num_envs: int = same_as(RunSettings, "num_envs", 1)
    activation: str = same_as(RunSettings, "activation", "relu")
    observation_clip: float = same_as(RunSettings, "observation_clip", 5.0)
    min_observation_std: float = same_as(RunSettings, "min_observation_std", 0.01)
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 1e-3)
    layer_norm: bool = same_as(SamplingSettings, "layer_norm")
    buffer_size: int | None = setting(
        1_000_000, f.optional(f.count), "The number of steps that the replay buffer keeps. None keeps all."
    )
    learning_starts: int = setting(
        1000,
        checks.integer,
        "The number of steps, with random actions, before the first update.",
        change=f.ANY_TIME,
        is_step=True,
    )
    train_every: int = setting(
        64, f.count, "The number of steps, summed over all environments, between rounds of updates.", change=f.ANY_TIME
    )
    gradient_steps: int = setting(
        64, f.repeats, "The number of updates in each round, which comes every train_every steps.", change=f.ANY_TIME
    )
    batch_size: int = setting(128, f.count, "The number of transitions in each update.", change=f.ANY_TIME)
    gamma: float = setting(0.99, f.fraction, "The discount factor.", change=f.ANY_TIME)
    n_step: int = setting(
        1,
        f.repeats,
        "The number of rewards that a target sums before it bootstraps from the target network.",
        change=f.ANY_TIME,
    )
    tau: float = setting(
        0.01,
        functools.partial(f.positive, maximum=1),
        "The share of the way that a target network moves towards its online network at a time. 1 copies it.",
        change=f.ANY_TIME,
    )
    max_grad_norm: float | None = setting(
        None,
        f.optional(f.positive),
        "The norm at which each network's gradient is clipped. None turns clipping off.",
        change=f.ANY_TIME,
    )
    prioritized_replay: bool = setting(False, f.flag, "Replay transitions with large errors more often.")
    priority_alpha: float = setting(
        0.6,
        f.fraction,
        "The exponent that turns errors into the priorities of prioritised replay.",
        needs=f.when("prioritized_replay"),
    )
    priority_beta: Schedule = setting(
        "linear:0.4,1",
        f.share_schedule,
        "How fully importance weights correct the bias of prioritised replay, from 0 to 1.",
        needs=f.when("prioritized_replay"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings(MemorySettings):
    """For recurrent networks that learn from a replay buffer."""

    burn_in: int | None = setting(
        None,
        f.optional(functools.partial(checks.integer, maximum=MAX_UNROLLED)),
        "The number of steps that refresh a stored memory before each replayed sequence. None means half of"
        " sequence_length.",
        needs=f.when("recurrent"),
        change=f.ON_LOAD,
    )

    def check_together(self) -> None:
        if self.recurrent and isinstance(self, OffPolicySettings):
            checks.integer("n_step, with recurrent,", self.n_step, 1, MAX_UNROLLED)

    def check_change(self, changes: Mapping[str, object]) -> None:
        if self.recurrent and isinstance(self, OffPolicySettings) and changes.get("n_step", self.n_step) != self.n_step:
            raise ValueError("with recurrent, n_step is fixed once a run has begun, since it shapes the replay")

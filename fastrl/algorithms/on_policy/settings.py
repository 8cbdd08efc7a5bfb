"""Groups of settings that several on-policy algorithms share."""

import dataclasses
import functools
from typing import Any

from gymnasium import Space

from fastrl._base import checks
from fastrl.algorithms.architecture import NetworkSettings
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.algorithms.on_policy.rewards import RewardSettings
from fastrl.envs.source import EnvSource
from fastrl.networks.spec import check_hidden
from fastrl.policies.heads import SQUASHED_HEADS
from fastrl.policies.policy import Policy

UNKNOWN_HORIZON = 1000
# The graph counts these in float32.
iterations = functools.partial(s.count, maximum=10_000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingSettings(RewardSettings, NetworkSettings):
    """A policy that draws its actions."""

    initial_log_std: float = setting(0.0, checks.real, "Log of the first deviation of continuous actions.")
    action_head: str = setting(
        "scaled", s.check_action_head, "For Box actions: scaled, continuous, uniform:K or custom:-1,...,1."
    )
    clip_actions: bool = setting(True, s.flag, "Clip continuous actions to their bounds.")
    orthogonal_init: bool = setting(False, s.flag, "Start from orthogonal weight matrices.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.action_head in SQUASHED_HEADS:
            raise ValueError(f"action_head={self.action_head!r} is for DDPG, TD3 and SAC; use 'scaled'")

    def _new_policy(self, observation_space: Space, action_space: Space, **options: Any) -> Policy:
        return Policy(
            observation_space,
            action_space,
            hidden=self.hidden,
            activation=self.activation,
            action_head=self.action_head,
            initial_log_std=self.initial_log_std,
            clip_actions=self.clip_actions,
            seed=self.seed,
            orthogonal_init=self.orthogonal_init,
            **self._architecture(),
            **options,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaselineSettings(SamplingSettings):
    """What predicts the returns, and how it is fitted."""

    baseline: str = setting(
        "network",
        s.one_of(("network", "shared", "linear")),
        "network (of its own), shared (an output of the policy's) or linear (ridge regression on fixed features).",
    )
    value_hidden: tuple[int, ...] | None = setting(
        None, s.optional(check_hidden), "Sizes of the value network's hidden layers; none means as hidden."
    )
    value_learning_rate: Schedule | None = setting(
        None, s.optional(s.positive_schedule), "For a value network that is fitted apart; none means learning_rate."
    )
    batch_size: int = setting(128, s.count, "The most rows in a minibatch.")
    epochs: int = setting(10, s.count, "Passes of minibatches over each iteration's steps.")
    gamma: float = setting(0.99, s.fraction, "Discount.")
    max_grad_norm: float | None = setting(0.5, s.optional(s.positive), "Limit on the norm of Adam's gradient.")
    normalize_rewards: bool = setting(True, s.flag, "Scale rewards by the deviation of their running return.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustRegionSettings(Settings):
    max_kl: Schedule = setting(0.01, s.positive_schedule, "Bound on the mean KL divergence of a step.")
    cg_iterations: int = setting(10, iterations, "Conjugate-gradient iterations for the natural gradient.")
    cg_damping: float = setting(0.01, s.non_negative, "Added to the diagonal of the Fisher matrix.")
    line_search_steps: int = setting(15, iterations, "Step lengths to try before the step is skipped.")
    backtrack_ratio: float = setting(
        0.8, functools.partial(checks.real, maximum=1, positive=True), "Shrinks a step that was refused."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Settings):
    """Batches of whole episodes, padded to a fixed shape."""

    max_episode_steps: int | None = setting(
        None, s.optional(s.count), "Cut training episodes at this length; none: the environment's limit, or else 1000."
    )

    def _horizon(self, source: EnvSource, episodes: int) -> int:
        """The longest episode, provided that there is room for that many."""
        steps = min(filter(None, (source.time_limit, self.max_episode_steps)), default=UNKNOWN_HORIZON)
        checks.fits_in_memory(f"{episodes:,} episodes of max_episode_steps={steps:,}", 128 * episodes * steps)
        return steps


TRUST_REGION = tuple(TrustRegionSettings.__annotations__)

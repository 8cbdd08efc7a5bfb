"""Rewards that are learned or computed beside the environment's, for any on-policy algorithm."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from gymnasium import Space

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.policies.policy import Policy
from fastrl.rewards import catalog
from fastrl.rewards.mixer import RewardMixer
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps, on_grid, steps_of
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Restore
from fastrl.training.fields import setting
from fastrl.training.run import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardSettings:
    reward_sources: str | tuple[catalog.Entry, ...] = setting(
        (),
        catalog.check_sources,
        "Further rewards to add:"
        f""" any of {",".join(catalog.KINDS)}, or JSON such as '[{{"kind": "rnd", "scale": 0.5}}]'.""",
        store=catalog.as_stored,
    )
    use_env_rewards: bool = setting(
        True,
        f.flag,
        "Count the environment's reward as well as the learned rewards and reward_sources.",
        change=f.ON_LOAD,
    )


def _restore(checkpoint: Tree, policy: Policy, given: object) -> Tree:
    stored = catalog.check_sources("reward_sources", checkpoint["settings"].get("reward_sources"))
    return {"reward_sources": catalog.with_given(stored, given)}


RESTORED_SOURCES: dict[str, Restore] = {"reward_sources": _restore}


class Rewards:
    """Scores batches with the algorithm's `own` sources and the user's. Without any, it leaves them as they are.

    The policy's last `latent_size` inputs are not the environment's. Sources find them in extras["latents"].
    """

    def __init__(
        self, run: Run, own: Sequence[RewardSource] = (), latent_size: int = 0, observation_space: Space | None = None
    ) -> None:
        settings = run.settings_of(RewardSettings)
        actor = run.actor
        self._run = run
        self._latent_size = latent_size
        self._mixer: RewardMixer | None = None
        self.context = Context(
            observation_space=observation_space or run.envs.spaces[0],
            action_space=run.envs.spaces[1],
            observation_size=actor.spec.inputs - latent_size,
            image_shape=actor.images[0].shape if actor.images else None,
            image_shapes=tuple(image.shape for image in actor.images),
            image_scales=tuple(tuple(image.scales.tolist()) for image in actor.images),
            frame_stack=actor.frames.count if actor.frames else 1,
            seed=run.settings.seed,
            threads=run.threads,
            runner=run.runner,
        )
        if sources := [*own, *catalog.sources_of(settings.reward_sources)]:  # type: ignore[arg-type]
            self._mixer = run.add(RewardMixer(sources, self.context, settings.use_env_rewards), "reward_sources")
        elif not settings.use_env_rewards:
            raise ValueError("use_env_rewards=False leaves no reward at all; give reward_sources")

    def keep_in_step(self, follow: Callable[[], None]) -> None:
        """`follow` brings the algorithm's own sources up to date whenever settings have changed."""
        self._run.keep_in_step(follow)
        if self._mixer:
            self._run.keep_in_step(self._mixer.read_scales)

    @property
    def sources(self) -> dict[str, RewardSource]:
        return dict(self._mixer.sources) if self._mixer else {}

    def steps_of(self, batch: Batch, **extras: np.ndarray) -> Steps:
        """The batch as the sources see it. The `extras` start with the axes (T, N)."""
        steps = steps_of(batch, self._run.actor, self._run.policy.action_space, **extras)
        if not (size := self._latent_size):
            return steps
        return dataclasses.replace(
            steps,
            observations=steps.observations[:, :-size],
            next_observations=steps.next_observations[:, :-size],
            extras={**steps.extras, "latents": steps.observations[:, -size:]},
        )

    def score(self, batch: Batch, first: bool = True, **extras: np.ndarray) -> Batch:
        """With the sources' scores in its rewards. An iteration's further batches are not `first`."""
        if self._mixer is None:
            return batch
        merged = self._mixer.merge(self.steps_of(batch, **extras), self._run.progress, first)
        return batch._replace(rewards=on_grid(merged, batch.valid))

    def train(self) -> Metrics:
        """Trains the sources on the iteration's batches."""
        return self._mixer.train() if self._mixer else {}


class _Rewarded(Protocol):
    rewards: Rewards


def trained_sources(self: _Rewarded) -> Mapping[str, RewardSource]:
    """The sources that this agent is training, by name."""
    return self.rewards.sources

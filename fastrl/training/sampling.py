"""Policies that draw their actions, and the batches that on-policy algorithms collect with them."""

import dataclasses

import numpy as np
from gymnasium import Space

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.envs.source import EnvSource
from fastrl.policies.actor import Actor, Behaviour
from fastrl.policies.policy import Policy
from fastrl.rollouts.records import sequence_starts
from fastrl.rollouts.stepped_engine import ENDLESS_EPISODE_STEPS
from fastrl.training import fields as f
from fastrl.training.baselines import BaselineSettings, FittingSettings
from fastrl.training.fields import setting
from fastrl.training.run import Rollout, Run
from fastrl.training.settings import MemorySettings, SamplingSettings
from fastrl.updates.loss_terms import Terms
from fastrl.updates.tables import Table

UNKNOWN_HORIZON = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    rollout_steps: int = setting(
        256,
        f.count,
        "The number of steps that each environment takes in an iteration. If an Env or VectorEnv object fixes"
        " num_envs, the default changes to keep the iteration's total.",
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """Batches of whole episodes, padded to a fixed shape."""

    max_episode_steps: int | None = setting(
        None,
        f.optional(f.count),
        "Cut training episodes at this many steps. None means the environment's limit, or 1000 without one.",
        change=f.ON_LOAD,
    )


def horizon_of(run: Run, source: EnvSource, episodes: int) -> int:
    """The longest episode of a source that has been opened, provided that there is room for that many."""
    # Batches are padded to this length, so a limit that merely stands for "never" must not set it.
    is_nominal = not (source.id or source.compiled) and (source.time_limit or 0) >= ENDLESS_EPISODE_STEPS
    limits = None if is_nominal else source.time_limit, run.settings_of(EpisodeSettings).max_episode_steps
    steps = min(filter(None, limits), default=UNKNOWN_HORIZON)
    checks.fits_in_memory(f"{episodes:,} episodes of max_episode_steps={steps:,}", 128 * episodes * steps)
    return steps


def require_room_for_epochs(run: Run, steps: int) -> None:
    checks.fits_in_memory("rollout_steps * num_envs * epochs", 32 * steps * run.settings_of(FittingSettings).epochs)


def sampling_policy(
    run: Run, spaces: tuple[Space, Space] | None = None, seed: int | None = None, architecture: Tree | None = None
) -> Policy:
    """A new policy, by default for the run's spaces, from its seed and of its architecture."""
    sampling = run.settings_of(SamplingSettings)
    return Policy(
        *(spaces or run.envs.spaces),
        **(architecture or run.architecture),
        action_head=sampling.action_head,
        initial_log_std=sampling.initial_log_std,
        clip_actions=sampling.clip_actions,
        layer_norm=sampling.layer_norm,
        orthogonal_init=sampling.orthogonal_init,
        value_head=run.settings_of(BaselineSettings).baseline == "shared",
        seed=run.settings.seed if seed is None else seed,
    )


class Collector:
    """Opens the run's environments, and plays `rollout_steps` of each at a time."""

    def __init__(self, run: Run, *, stepped: bool = False) -> None:
        self._run = run
        self.engine = run.open_engine(stepped=stepped)
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        run = self._run
        self.steps = run.settings_of(RolloutSettings).rollout_steps
        run.steps_per_iteration = self.steps * run.settings.num_envs
        require_room_for_epochs(run, run.steps_per_iteration)

    def collect(self, behaviour: Behaviour | None = None) -> Rollout:
        """Without a `behaviour`, the policy draws its actions."""
        return Rollout(*self.engine.collect(self._run.actor, self.steps, behaviour))


def _term_columns(run: Run, terms: Terms, batch: Batch) -> dict[str, np.ndarray]:
    columns = {"term_weights": np.tile(run.term_weights(run.steps), (*batch.valid.shape, 1))}
    columns |= {name: getattr(batch, name) for name in ("next_observations", "rewards") if name in terms.columns}
    if "term_noise" in terms.columns:
        columns["term_noise"] = run.rng("term noise", run.steps).standard_normal(batch.observations.shape, np.float32)
    return columns


def table_of(run: Run, actor: Actor, batch: Batch, **columns: np.ndarray) -> Table:
    """The actor's batch as a loss reads it, with further columns."""
    columns = {"actions": batch.samples, "log_probs": batch.log_probs, **columns}
    # Compiling for masks and reading them costs time, so it waits until an environment forbids something.
    if batch.masks.size and not batch.masks[batch.valid].all():
        columns["masks"] = batch.masks
    if run.terms:
        columns |= _term_columns(run, run.terms, batch)
    if not actor.spec.recurrent:
        return Table(batch.observations, actor.scaling, batch.valid, columns)
    columns |= {"memories": batch.memories, "starts": sequence_starts(batch)}
    length = run.settings_of(MemorySettings).sequence_length
    return Table(batch.observations, actor.scaling, batch.valid, columns, length)

"""What the algorithms that learn from their own fresh batches have in common."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.architecture import needs_frames
from fastrl.algorithms.core.agent import Agent, SettingsT
from fastrl.algorithms.core.graph_threads import GraphThreads
from fastrl.algorithms.on_policy.rewards import RewardMixer
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, actor_of
from fastrl.rewards import catalog
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps, on_grid, steps_of
from fastrl.rollouts.records import sequence_starts
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from fastrl.graphs.npo import PolicyModel
    from fastrl.graphs.tables import Table


def table_of(actor: Actor, batch: Batch, sequence_length: int | None, **columns: np.ndarray) -> "Table":
    """The batch as the graph reads it, with further columns."""
    from fastrl.graphs.tables import Table

    columns = {"samples": batch.samples, "log_probs": batch.log_probs, **columns}
    # Compiling for masks and reading them costs time, so it waits until an environment forbids something.
    if batch.masks.size and not batch.masks[batch.valid].all():
        columns["masks"] = batch.masks
    if not actor.spec.recurrent:
        return Table(batch.observations, actor.scaling, batch.valid, columns)
    columns |= {"memories": batch.memories, "starts": sequence_starts(batch)}
    return Table(batch.observations, actor.scaling, batch.valid, columns, sequence_length)


class OnPolicyAgent(Agent[SettingsT]):
    """An iteration works on a copy of `_state`, so that `_commit` can take all of it or none."""

    def _calls_python_each_step(self) -> bool:
        return needs_frames(self._settings, self._source)

    def _set_up(self) -> None:
        self._graph_threads = self._parts["graph"] = GraphThreads(self._settings.threads)
        chosen: Any = self._settings
        self._mixer: RewardMixer | None = None
        if sources := [*self._own_reward_sources(), *catalog.sources_of(chosen.reward_sources)]:
            self._mixer = RewardMixer(sources, self._context_for_sources(), chosen.use_env_rewards)
            self._parts["reward_sources"] = self._mixer
        elif not chosen.use_env_rewards:
            raise ValueError("use_env_rewards=False leaves no reward at all; give reward_sources")

    @property
    def reward_sources(self) -> Mapping[str, RewardSource]:
        """The sources that this agent is training, by name."""
        return dict(self._mixer.sources) if self._mixer else {}

    @property
    def _share_done(self) -> float:
        return self._steps / self._settings.total_steps

    def _own_reward_sources(self) -> list[RewardSource]:
        """Those that the algorithm adds to the user's."""
        return []

    def _latent_size(self) -> int:
        """The policy's last inputs that are not the environment's. Sources find them in extras["latents"]."""
        return 0

    def _context_for_sources(self) -> Context:
        actor, (observation_space, action_space) = actor_of(self._policy), self._engine.spaces
        return Context(
            observation_space=observation_space,
            action_space=action_space,
            observation_size=actor.spec.inputs - self._latent_size(),
            image_shape=actor.spec.encoder.image if actor.spec.encoder else None,
            frame_stack=actor.frames.count if actor.frames else 1,
            seed=self._settings.seed,
            threads=self._threads,
        )

    def _steps_for_sources(self, batch: Batch) -> Steps:
        steps = steps_of(batch, actor_of(self._policy), self._policy.action_space)
        if not (size := self._latent_size()):
            return steps
        now, later = steps.observations, steps.next_observations
        return dataclasses.replace(
            steps, observations=now[:, :-size], next_observations=later[:, :-size], extras={"latents": now[:, -size:]}
        )

    def _rewarded(self, batch: Batch, first: bool = True) -> Batch:
        """With the sources' scores in its rewards. An iteration's further batches are not `first`."""
        if self._mixer is None:
            return batch
        self._graph_threads.start()
        merged = self._mixer.merge(self._steps_for_sources(batch), self._share_done, first)
        return batch._replace(rewards=on_grid(merged, batch.valid))

    def _table(self, batch: Batch, **columns: np.ndarray) -> "Table":
        """The first call imports TensorFlow."""
        self._graph_threads.start()
        return table_of(actor_of(self._policy), batch, getattr(self._settings, "sequence_length", None), **columns)

    def _model(self) -> "PolicyModel":
        from fastrl.graphs.npo import PolicyModel

        return PolicyModel.of(actor_of(self._policy))

    def _commit(
        self,
        weights: np.ndarray,
        state: Tree,
        updates: int,
        collected: Sequence[tuple[Batch, np.ndarray]],
    ) -> Metrics:
        """Adopt an iteration's results if they are finite, and count its batches and their logged info.

        The reward sources train here, and the metrics are theirs.
        """
        self._require_finite(weights, *_arrays_in(state))
        metrics = self._mixer.train() if self._mixer else {}
        self._policy, self._state, self._updates = self._policy.with_weights(weights), state, updates
        for batch, info in collected:
            # Only now, so that the update saw the observations scaled as the rollout did.
            if self._settings.normalize_observations:
                self._observation_stats.update(batch.observations, valid=None if batch.valid.all() else batch.valid)
            self._recent.add_ended(batch, info)
            self._steps += int(batch.valid.sum())
        self._adopt_observation_stats()
        return metrics

    def _description(self) -> Tree:
        about = super()._description()
        stored = catalog.as_stored(about["settings"]["reward_sources"])
        return about | {"settings": about["settings"] | {"reward_sources": stored}}

    @classmethod
    def _arguments_to_restore(cls, checkpoint: Tree, policy: Policy, given: dict[str, Any]) -> dict[str, Any]:
        stored = catalog.check_sources("reward_sources", checkpoint["settings"].get("reward_sources"))
        sources = catalog.with_given(stored, given.pop("reward_sources", None))
        return {**super()._arguments_to_restore(checkpoint, policy, given), "reward_sources": sources}


def _arrays_in(state: Tree) -> list[np.ndarray]:
    return [x for node in state.values() for x in (_arrays_in(node) if isinstance(node, dict) else [np.asarray(node)])]

"""What the algorithms that learn from their own fresh batches have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.architecture import needs_frames
from fastrl.algorithms.core.agent import Agent, SettingsT
from fastrl.algorithms.core.graph_threads import GraphThreads
from fastrl.policies.policy import actor_of
from fastrl.rollouts.records import sequence_starts

if TYPE_CHECKING:
    from fastrl.graphs.npo import PolicyModel
    from fastrl.graphs.tables import Table


class OnPolicyAgent(Agent[SettingsT]):
    """An iteration works on a copy of `_state`, so that `_commit` can take all of it or none."""

    def _calls_python_each_step(self) -> bool:
        return needs_frames(self._settings, self._source)

    def _set_up(self) -> None:
        self._graph_threads = self._parts["graph"] = GraphThreads(self._settings.threads)

    def _table(self, batch: Batch, **columns: np.ndarray) -> "Table":
        """The batch as the graph reads it, with further columns. The first call imports TensorFlow."""
        self._graph_threads.start()
        from fastrl.graphs.tables import Table

        columns = {"samples": batch.samples, "log_probs": batch.log_probs, **columns}
        # Compiling for masks and reading them costs time, so it waits until an environment forbids something.
        if batch.masks.size and not batch.masks[batch.valid].all():
            columns["masks"] = batch.masks
        actor, length = actor_of(self._policy), None
        if actor.spec.recurrent:
            columns |= {"memories": batch.memories, "starts": sequence_starts(batch)}
            length = getattr(self._settings, "sequence_length", None)
        return Table(batch.observations, actor.scaling, batch.valid, columns, length)

    def _model(self) -> "PolicyModel":
        from fastrl.graphs.npo import PolicyModel

        return PolicyModel.of(actor_of(self._policy))

    def _commit(
        self,
        weights: np.ndarray,
        state: Tree,
        updates: int,
        collected: Sequence[tuple[Batch, np.ndarray]],
    ) -> None:
        """Adopt an iteration's results if they are finite, and count its batches and their logged info."""
        self._require_finite(weights, *map(np.asarray, state.values()))
        self._policy, self._state, self._updates = self._policy.with_weights(weights), state, updates
        for batch, info in collected:
            # Only now, so that the update saw the observations scaled as the rollout did.
            if self._settings.normalize_observations:
                self._observation_stats.update(batch.observations, valid=None if batch.valid.all() else batch.valid)
            self._recent.add_ended(batch, info)
            self._steps += int(batch.valid.sum())
        self._adopt_observation_stats()

"""Whole episodes of several tasks, played by one policy that also sees a latent vector."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from fastrl._base.buffers import frozen
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.envs.spaces import layout
from fastrl.networks.spec import InputScaling
from fastrl.policies.actor import Actor
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.populations import from_vectors
from fastrl.rollouts.records import joined, joined_info
from fastrl.rollouts.states import NAME


def with_latent(actor: Actor, latent: np.ndarray) -> Actor:
    """The actor on observations alone: at a fixed latent, its last inputs are part of the first layer's bias."""
    size = actor.spec.inputs - len(latent)
    first = actor.spec.layers[0].name
    parts = actor.spec.named(actor.weights)
    parts[f"{first}/b"] = parts[f"{first}/b"] + latent @ parts[f"{first}/w"][-len(latent) :]
    parts[f"{first}/w"] = parts[f"{first}/w"][: -len(latent)]
    weights = frozen(np.concatenate([part.ravel() for part in parts.values()]), np.float32)
    scaling = InputScaling(actor.scaling.shift[:size], actor.scaling.scale[:size], actor.scaling.clip)
    return Actor(dataclasses.replace(actor.spec, inputs=size), actor.head, weights, scaling)


def with_inputs(batch: Batch, columns: np.ndarray) -> Batch:
    """With `columns`, a row for each step or each episode, after the observations. A successor keeps its step's row."""
    repeated = np.broadcast_to(columns, (*batch.valid.shape, columns.shape[-1]))
    now, later = (
        np.concatenate([x, repeated], axis=2, dtype=np.float32) for x in (batch.observations, batch.next_observations)
    )
    return batch._replace(observations=now, next_observations=later)


class TaskEngines:
    """An engine for each task. Its observations are pairs of a task's observation and a latent."""

    def __init__(self, engines: Sequence[Engine], latent_size: int) -> None:
        self._engines = engines
        self.task_spaces = engines[0].spaces
        for engine in engines:
            if layout(engine.spaces[0]) != layout(self.task_spaces[0]) or engine.spaces[1] != self.task_spaces[1]:
                raise ValueError(f"the tasks must share their spaces, got {self.task_spaces} and {engine.spaces}")
        latents = spaces.Box(-np.inf, np.inf, (latent_size,))
        self.spaces = spaces.Tuple([self.task_spaces[0], latents]), self.task_spaces[1]

    def record(self, actor: Actor, latents: np.ndarray, streams: np.ndarray, horizon: int) -> tuple[Batch, np.ndarray]:
        """As an engine's, for (tasks, episodes, ...) latents and streams. The columns go task by task."""
        batches = []
        infos = []
        for engine, own_latents, own_streams in zip(self._engines, latents, streams, strict=True):
            members = [with_latent(actor, latent) for latent in own_latents]
            population = from_vectors(np.array([member.weights for member in members]), own_streams)
            batch, info = engine.record(members[0], population, horizon)
            batches.append(with_inputs(batch, own_latents))
            infos.append(info)
        choices = max(batch.masks.shape[2] for batch in batches)  # A compiled task has no masks.
        allowed = np.ones((*batches[0].valid.shape, choices), bool)
        batches = [each if each.masks.size else each._replace(masks=allowed, next_masks=allowed) for each in batches]
        return joined(batches), joined_info(batches, infos)

    def state_dict(self) -> Tree:
        """No episode outlasts an iteration."""
        return {}

    def load_state_dict(self, state: Tree) -> bool:
        checked_like(self.state_dict(), state, NAME)
        return True

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

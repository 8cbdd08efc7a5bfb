"""The method `clone_behavior`, which fits the actor of DDPG, TD3 or SAC to demonstrated actions."""

import dataclasses
import math
from typing import Protocol

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl.graphs.library import Tensor, tf
from fastrl.training.actor_critic import ActorAndCritics
from fastrl.training.q_queries import query_of
from fastrl.training.replay import Replay
from fastrl.training.run import Run
from fastrl.updates.actor_critic import ActorCritic
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.inputs import Inputs
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import Minibatches, Transitions


@dataclasses.dataclass(frozen=True)
class CloningStep:
    model: ActorCritic

    def loss(self, weights: Tensor, batch: Transitions) -> Loss:
        actions = self.model.action(weights, Inputs(batch.scaled(batch.observations)))
        error = tf.reduce_mean(tf.square(actions - batch.actions))
        return Loss.of(error, loss=error)

    def __call__(
        self, actor: AdamState, batch: Transitions, scalars: AdamScalars
    ) -> tuple[AdamState, dict[str, Tensor]]:
        gradient, loss = gradient_of(self.loss, actor.weights, batch)
        return self.model.step_actor(actor, gradient, batch.number, scalars), loss.metrics


class _Pretrainable(Protocol):
    run: Run
    replay: Replay
    networks: ActorAndCritics


def clone_behavior(
    self: _Pretrainable,
    observations: object,
    actions: object,
    *,
    epochs: int = 50,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
) -> np.ndarray:
    """Fit the actor to demonstrated actions, and return each epoch's mean squared error (bounds at -1 and 1).

    Training then explores around this actor from its first step.
    """
    run = self.run
    if not isinstance(run.policy.action_space, spaces.Box):
        raise ValueError(f"clone_behavior needs Box actions, got {run.policy.action_space}; start from initial_policy=")
    epochs = checks.integer("epochs", epochs, 1)
    batch_size = checks.integer("batch_size", batch_size, 1)
    scalars = AdamScalars(checks.real("learning_rate", learning_rate, positive=True))
    query = query_of(run, "clone_behavior", observations)
    if not query.batch_shape or not len(query.rows):
        raise ValueError("observations must be a batch of at least one observation")
    if actions is None:
        raise TypeError("actions must be the demonstrated ones, got None")
    targets = self.networks.unit_actions(query, actions).clip(-1, 1)

    stats_before = run.observation_stats.state_dict()
    count = math.ceil(len(targets) / batch_size)
    rng = run.rng("cloning")
    actor = AdamState.start(run.weights)
    losses = []
    try:
        with run.undone_on_failure():
            if run.settings.normalize_observations:
                run.observation_stats.update(query.rows)
                run.adopt_observation_stats()
            for epoch in range(epochs):
                order = np.resize(rng.permutation(len(targets)), (count, min(batch_size, len(targets))))
                minibatches = Minibatches(
                    {"observations": query.rows[order], "actions": targets[order]}, count, epoch * count
                )
                actor, outputs = minibatches.scan(
                    run.runner, CloningStep(self.networks.model), actor, scalars, run.actor
                )
                losses.append(outputs["loss"].mean())
            run.require_finite(actor.weights)
    except BaseException:
        run.observation_stats.load_state_dict(stats_before)
        raise
    self.networks.replace_actor(actor.weights)
    self.replay.warm_up.pretrained = True
    return np.array(losses)

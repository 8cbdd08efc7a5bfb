"""Behaviour cloning: the policy's weights, fitted to the expert's actions."""

import numpy as np

from fastrl._base import seeds
from fastrl.algorithms.imitation.expert import Expert
from fastrl.algorithms.npo import NPOSettings
from fastrl.policies.actor import Actor
from fastrl.policies.queries import samples_of


def cloned(
    actor: Actor, inputs: np.ndarray, expert: Expert, chosen: NPOSettings, epochs: int, rate: float
) -> tuple[np.ndarray, float]:
    """The new weights and the last epoch's loss. `inputs` are what the policy would have seen at the expert's steps."""
    from fastrl.graphs.descent import Adam
    from fastrl.graphs.imitation import CloningLoss
    from fastrl.graphs.npo import PolicyModel
    from fastrl.graphs.tables import Table

    spec, weights, objective = actor.spec, actor.weights, CloningLoss(PolicyModel.of(actor))
    adam, starts = Adam(np.zeros((2, spec.size), np.float32), 0, rate, chosen.max_grad_norm), expert.episode_steps == 0
    columns = {"samples": samples_of(actor.head, expert.actions, nearest=True)}
    valid, length = np.ones((len(inputs), 1), bool), chosen.sequence_length if spec.recurrent else None
    for epoch in range(epochs):
        if spec.recurrent:
            columns |= {
                "memories": spec.trace(weights, actor.scaling, inputs, 1, None, ~starts).memories,
                "starts": starts,
            }
        table = Table(inputs[:, None], actor.scaling, valid, {name: x[:, None] for name, x in columns.items()}, length)
        order = table.shuffled(seeds.generator(chosen.seed, "cloning", epoch), chosen.batch_size, 1)
        weights, metrics = adam.descend(objective, table, weights, {}, order)
    return weights, metrics["loss"]

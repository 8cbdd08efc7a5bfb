import dataclasses

import numpy as np

from fastrl.algorithms.ppo import PPOLoss
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import EntropyBonus
from tests.updates import support

GRU = {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2}


def problem(name):
    """A loss with a value network, weights for both, and a table."""
    rng = np.random.default_rng(0)
    policy = support.MODELS[name]
    value_network = dataclasses.replace(policy.spec, outputs=1, log_stds=0)
    flat = support.random_weights(policy.size + value_network.size, rng)
    loss = PPOLoss(PolicyAndValue(policy, value_network), EntropyBonus())
    return loss, flat, support.random_table(policy, flat, rng, lengths=(4, 2))


def predictions(loss, flat, table):
    model = loss.model
    values = support.outputs(model.value_network, flat[model.policy.size :], table, "value_memories")[..., 0]
    return support.distribution(model.policy, flat, table), values

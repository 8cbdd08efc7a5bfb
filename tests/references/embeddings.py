"""TD7's networks in plain float64 NumPy."""

import numpy as np

from tests.references.off_policy import outputs


def pieces(flat, specs):
    return np.split(np.asarray(flat, np.float64), np.cumsum([spec.size for spec in specs])[:-1])


def unit(x):
    return x / np.maximum(abs(x).mean(1, keepdims=True), 1e-8)


def embed(model, encoders, states):
    return unit(outputs(model.state_encoder, encoders[: model.state_encoder.size], states))


def embed_pair(model, encoders, states, actions):
    own = encoders[model.state_encoder.size :]
    return outputs(model.pair_encoder, own, np.hstack([embed(model, encoders, states), actions]))


def action(model, actor, encoders, states):
    first, rest = pieces(actor, model.actor_specs)
    seen = [unit(outputs(model.actor_input, first, states)), embed(model, encoders, states)]
    return np.tanh(outputs(model.actor, rest, np.hstack(seen)))


def q(model, critics, encoders, states, actions):
    """Of the shape (2, rows)."""
    estimates = []
    for own in critics.reshape(2, -1):
        first, rest = pieces(own, [model.critic_input, model.critic])
        direct = unit(outputs(model.critic_input, first, np.hstack([states, actions])))
        seen = [direct, embed_pair(model, encoders, states, actions), embed(model, encoders, states)]
        estimates.append(outputs(model.critic, rest, np.hstack(seen))[:, 0])
    return np.array(estimates)

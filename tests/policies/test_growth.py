"""A grown policy acts as the small one did, and its new units learn."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.policies.policy import actor_of
from fastrl.training.warm_start import transfer


def box(size):
    return spaces.Box(-9, 9, (size,))


def trained(observations, actions, **options):
    policy = fastrl.Policy(observations, actions, **options)
    policy = policy.with_weights(np.random.default_rng(0).normal(0, 0.5, len(policy.weights)))
    return policy.with_observation_stats(np.full(observations.shape, 0.2), np.full(observations.shape, 0.7))


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "lrelu"])
@pytest.mark.parametrize("hidden", [(9, 40), (4, 12), (12, 5)])
@pytest.mark.parametrize(("actions", "more"), [(box(2), box(3)), (spaces.Discrete(3), spaces.Discrete(5))])
def test_it_acts_the_same_whatever_the_new_inputs_hold(layer_norm, activation, hidden, actions, more):
    options = {"layer_norm": layer_norm, "activation": activation}
    small = trained(box(3), actions, hidden=(4, 5), **options)
    grown = transfer(small, fastrl.Policy(box(5), more, hidden=hidden, **options), grow=True)
    seen = np.random.default_rng(1).normal(size=(200, 5))
    found = grown.act(seen)
    np.testing.assert_allclose(found[:, :2] if found.ndim == 2 else found, small.act(seen[:, :3]), atol=3e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("PPO", {}), ("DQN", {"learning_starts": 0, "gradient_steps": 8, "learning_rate": 0.01})],
)
def test_the_new_units_learn_and_each_in_its_own_way(algorithm, settings):
    kind = getattr(fastrl, algorithm)
    small = kind("CartPole-v1", hidden=(8, 8), preset=False).policy
    agent = kind("CartPole-v1", hidden=(16, 16), initial_policy=small, grow_policy=True, preset=False, **settings)
    before = agent.policy.named_weights
    after = agent.learn(2048).policy.named_weights
    for name, new in {"l0/w": np.s_[:, 8:], "l1/w": np.s_[8:], "out/w": np.s_[8:]}.items():
        assert np.abs(after[name] - before[name])[new].mean() > 1e-4
    assert np.linalg.matrix_rank(after["l1/w"][:, 8:], 1e-3) == 8


def test_a_policy_of_the_same_size_is_taken_as_it_is():
    small = trained(box(3), spaces.Discrete(3), layer_norm=True)
    fresh = fastrl.Policy(box(3), spaces.Discrete(3), layer_norm=True)
    assert (actor_of(transfer(small, fresh)).weights == small.weights).all()

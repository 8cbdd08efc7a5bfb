"""The kernel that acts and the TensorFlow graph that learns compute the same network."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

import fastrl
from fastrl.networks.forward import forward, scale_inputs, unflatten
from fastrl.policies.policy import actor_of
from tests._ext.test_forward import activations, generators, hidden_sizes, randomised, unbounded, widths
from tests.toy_envs import Sampler
from tests.training.support import iterate, small_ppo


@given(inputs=widths, hidden=hidden_sizes, outputs=widths, activation=activations, rng=generators)
def test_outputs(inputs, hidden, outputs, activation, rng):
    policy = randomised(fastrl.Policy(unbounded(inputs), unbounded(outputs), hidden=hidden, activation=activation), rng)
    policy = policy.with_observation_stats(rng.normal(size=inputs), rng.uniform(0.5, 2, inputs), clip=2)
    actor, x = actor_of(policy), rng.normal(0, 3, (5, inputs)).astype(np.float32)
    weights = unflatten(actor.spec, policy.weights)
    graph = forward(actor.spec, weights, scale_inputs(x, actor.scaling))
    np.testing.assert_allclose(policy.act(x), graph, atol=2e-5)


@pytest.mark.parametrize(
    ("actions", "architecture"),
    [
        (
            spaces.Box(-0.1, 0.3, (2, 2), np.float64),
            {"action_head": "scaled", "initial_log_std": 0, "activation": "lrelu"},
        ),
        (spaces.Box(-1, 1, (2,)), {"action_head": "custom:-1,0.2,1", "activation": "elu"}),
        (spaces.MultiBinary(3), {"activation": "relu"}),
    ],
)
def test_likelihoods(actions, architecture):
    """While the weights stand still, every ratio of the graph's probability to the kernel's is 1."""
    observations = spaces.Dict({"pixels": spaces.Box(0, 255, (3,), np.uint8), "die": spaces.Discrete(3, start=1)})
    policy = randomised(fastrl.Policy(observations, actions, hidden=(8,), **architecture), np.random.default_rng(0))
    policy = policy.with_observation_stats(np.full(6, 100), np.full(6, 70), clip=1.5)
    agent = small_ppo(
        lambda: Sampler(observations, actions), initial_policy=policy, learning_rate=1e-20, clip_range=1e-4
    )
    assert iterate(agent, 1).history[-1]["clip_fraction"] == 0

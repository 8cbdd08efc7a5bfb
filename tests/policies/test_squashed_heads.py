"""Layer normalisation, squashed heads and masks in the kernel."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.networks.forward import forward, unflatten
from fastrl.policies.policy import actor_of
from tests.references import off_policy as reference

BOUNDS = spaces.Box(np.float32([0, -2]), np.float32([1, 6]))
ANY = spaces.Box(-np.inf, np.inf, (3,))


def constant_policy(action_space, outputs, **options):
    policy = fastrl.Policy(ANY, action_space, hidden=(), **options)
    return policy.with_weights(np.concatenate([np.zeros(3 * len(outputs)), outputs]))


@given(
    hidden=st.lists(st.sampled_from([3, 8, 9, 31, 33, 64, 70, 100]), min_size=1, max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    seed=st.integers(0, 1000),
)
def test_layer_norm_in_the_kernel_and_the_graph_equals_numpy(hidden, activation, seed):
    rng = np.random.default_rng(seed)
    policy = fastrl.Policy(ANY, BOUNDS, hidden=hidden, activation=activation, layer_norm=True, action_head="tanh")
    policy = policy.with_weights(policy.weights + rng.normal(0, 0.1, policy.weights.shape))
    spec, observations = actor_of(policy).spec, rng.normal(size=(5, 3)).astype(np.float32)
    outputs = reference.outputs(spec, policy.weights, observations)
    assert_allclose(policy.act(observations), [0.5, 2] + np.tanh(outputs) * [0.5, 4], atol=3e-4)
    assert_allclose(forward(spec, unflatten(spec, policy.weights), observations), outputs, atol=1e-4)


@pytest.mark.parametrize(("output", "action"), [(-50, [0, -2]), (0, [0.5, 2]), (50, [1, 6])])
def test_unit_actions_map_to_the_bounds(output, action):
    assert constant_policy(BOUNDS, [output] * 2, action_head="tanh").act(np.zeros(3)).tolist() == action


def test_a_squashed_gaussian_has_the_deviation_that_the_network_gives():
    policy = constant_policy(
        spaces.Box(-1, 1, (2,)), [0.2, -0.3, np.log(0.5), np.log(0.1)], action_head="tanh_gaussian"
    )
    raw = np.arctanh(policy.act(np.zeros((20_000, 3)), rng=np.random.default_rng(0)))
    assert_allclose([raw.mean(0), raw.std(0)], [[0.2, -0.3], [0.5, 0.1]], atol=0.015)
    assert_allclose(policy.act(np.zeros(3)), np.tanh([0.2, -0.3]), rtol=1e-6)


def test_forbidden_actions_are_never_taken_and_the_rest_keep_their_odds():
    policy = constant_policy(spaces.Discrete(3, start=-1), [0, 50, np.log(3)])
    assert policy.act(np.zeros(3)) == 0
    assert_array_equal(policy.act(np.zeros((2, 3)), mask=[[1, 0, 1], [True, False, False]]), [1, -1])
    actions = policy.act(np.zeros((20_000, 3)), mask=[1, 0, 1], rng=np.random.default_rng(0))
    assert not (actions == 0).any()
    assert (actions == 1).mean() == pytest.approx(0.75, abs=0.015)


def test_multidiscrete_masks_are_flat_or_one_for_each_entry():
    policy = constant_policy(spaces.MultiDiscrete([2, 3]), [1, 0, 0, 1, 2])
    for mask in ([0, 1, 1, 1, 0], ([0, 1], [1, 1, 0])):
        assert_array_equal(policy.act(np.zeros(3), mask=mask), [1, 1])
    with pytest.raises(ValueError, match="forbids every action"):
        policy.act(np.zeros(3), mask=[1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 0, 0], "forbids every action"), ([1, 1], "has shape"), ([1, 0.5, np.nan], "only 0 and 1")],
)
def test_bad_masks_are_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        constant_policy(spaces.Discrete(3), [0, 0, 0]).act(np.zeros(3), mask=mask)


def test_a_mask_needs_choices():
    with pytest.raises(ValueError, match="Discrete, MultiDiscrete or MultiBinary"):
        constant_policy(BOUNDS, [0, 0]).act(np.zeros(3), mask=[1, 1])

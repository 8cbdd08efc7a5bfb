"""The forward pass and the action heads, against NumPy."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

import fastrl
from fastrl.policies.policy import actor_of
from tests.references import kernels as reference

# Around the limits of the narrow layout, of a vector and of a block.
widths = st.sampled_from([1, 2, 7, 8, 9, 31, 32, 33, 63, 64, 65, 96, 97, 130])
hidden_sizes = st.lists(widths, max_size=3).map(tuple)
activations = st.sampled_from(sorted(reference.ACTIVATIONS))
generators = st.integers(0, 2**32).map(np.random.default_rng)


def unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,))


def randomised(policy, rng):
    parts = [rng.normal(0, len(part) ** -0.5, part.size) for part in policy.named_weights.values()]
    return policy.with_weights(np.concatenate(parts))


def constant(action_space, outputs, **arguments):
    """A policy whose outputs are its biases, followed by any log_std."""
    policy = fastrl.Policy(unbounded(1), action_space, hidden=(), **arguments)
    return policy.with_weights(np.concatenate([np.zeros(len(policy.weights) - len(outputs)), outputs]))


@given(inputs=widths, hidden=hidden_sizes, outputs=widths, activation=activations, rng=generators)
@example(inputs=3, hidden=(64, 64), outputs=1, activation="tanh", rng=np.random.default_rng(0))
@example(inputs=130, hidden=(3, 97, 5), outputs=33, activation="elu", rng=np.random.default_rng(0))
def test_forward_pass(inputs, hidden, outputs, activation, rng):
    policy = randomised(fastrl.Policy(unbounded(inputs), unbounded(outputs), hidden=hidden, activation=activation), rng)
    mean, std, x = rng.normal(size=inputs), rng.uniform(0.5, 2, inputs), rng.normal(0, 3, (5, inputs))
    policy = policy.with_observation_stats(mean, std, clip=2)
    sizes, scaled = (inputs, *hidden, outputs), np.clip((x - mean) / std, -2, 2)
    expected = reference.forward(policy.weights.astype(float), sizes, activation, scaled)
    np.testing.assert_allclose(policy.act(x), expected, atol=2e-5)
    np.testing.assert_array_equal(policy.act(x[3]), policy.act(x)[3])
    actor = actor_of(policy)
    predicted = actor.spec.predict(policy.weights, actor.scaling, x.astype(np.float32), 1)
    np.testing.assert_array_equal(predicted, policy.act(x))


def test_tanh_is_accurate_everywhere():
    policy = fastrl.Policy(unbounded(1), unbounded(1), hidden=(1,)).with_weights([1, 0, 1, 0])
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-3e38, -1e-20, 1e-20, 3e38]]).astype(np.float32)[:, None]
    np.testing.assert_allclose(policy.act(x), np.tanh(x.astype(float)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("activation", ["relu", "lrelu", "elu"])
def test_overflow_inside_the_network_is_reported(activation):
    policy = fastrl.Policy(unbounded(2), spaces.Discrete(2), hidden=(9, 9), activation=activation)
    with pytest.raises(fastrl.NonFiniteError, match="output"):
        policy.with_weights(np.full(len(policy.weights), 1e30)).act([1e30, 1e30])


@pytest.mark.parametrize(("unit", "expected"), [(-1, [0, -2]), (0, [0.5, 2]), (1, [1, 6]), (9, [1, 6])])
def test_scaled_head_maps_unit_actions_to_the_bounds(unit, expected):
    space = spaces.Box(np.array([0.0, -2]), np.array([1.0, 6]), dtype=np.float64)
    assert constant(space, [unit, unit], action_head="scaled").act([0]).tolist() == expected


def test_continuous_head_clips_only_if_asked():
    space = spaces.Box(-1, 1, (2,))
    assert constant(space, [3, -0.5]).act([0]).tolist() == [1, -0.5]
    assert constant(space, [3, -0.5], clip_actions=False).act([0]).tolist() == [3, -0.5]


@given(head=st.sampled_from(["uniform:2", "uniform:10", "custom:-1,-0.1,0.5,1"]), rng=generators)
def test_binned_heads(head, rng):
    kind, _, rest = head.partition(":")
    points = np.linspace(-1, 1, int(rest)) if kind == "uniform" else np.array(rest.split(","), float)
    low = rng.uniform(-3, 0, (2, 2)).astype(np.float32)
    space, scores = spaces.Box(low, low + 2 - low / 2), rng.normal(size=(4, len(points)))
    action = constant(space, scores.ravel(), action_head=head).act([0])
    expected = low + (points[scores.argmax(axis=1)].reshape(2, 2) + 1) * (space.high - low) / 2
    np.testing.assert_allclose(action, expected, atol=1e-6)
    assert space.contains(action)


def test_two_bins_of_a_square_action_give_sixteen_combinations():
    space = spaces.Box(-1, 3, (2, 2))
    actions = constant(space, [], action_head="uniform:2").act(np.zeros((500, 1)), rng=np.random.default_rng(0))
    assert actions.shape == (500, 2, 2)
    assert len(np.unique(actions, axis=0)) == 16
    assert set(actions.ravel()) == {-1, 3}


@pytest.mark.parametrize(
    ("space", "head", "message"),
    [
        (unbounded(1), "uniform:3", "finite"),
        (spaces.Box(0, 1, (1,)), "uniform:1", "2"),
        (spaces.Discrete(2), "uniform:3", "needs a Box"),
        (unbounded(1), "continous", "did you mean 'continuous'"),
    ],
)
def test_impossible_heads_are_refused_at_construction(space, head, message):
    with pytest.raises(ValueError, match=message):
        fastrl.Policy(unbounded(1), space, action_head=head)


def test_choices_keep_their_offsets():
    assert constant(spaces.Discrete(3, start=-1), [5, 0, 0]).act([0]) == -1
    assert constant(spaces.MultiDiscrete([2, 3], start=[10, -5]), [1, 0, 0, 0, 1]).act([0]).tolist() == [10, -3]
    assert constant(spaces.MultiBinary(2), [0, 1, 1, 0]).act([0]).tolist() == [1, 0]


def test_choices_are_drawn_independently_from_their_softmax():
    scores = np.array([0.0, 1.0, 100.5, 99.0, 100.0])
    policy = constant(spaces.MultiDiscrete([2, 3]), scores)
    draws = policy.act(np.zeros((20_000, 1)), rng=np.random.default_rng(0))
    expected = np.exp(reference.log_softmax(scores[:2])[:, None] + reference.log_softmax(scores[2:])).ravel()
    assert stats.chisquare(np.bincount(draws @ [3, 1]), 20_000 * expected).pvalue > 1e-3


def test_gaussian_actions_are_independent_normals():
    policy = constant(unbounded(2), [1, -2, np.log(0.5), np.log(3)], initial_log_std=0)
    draws = policy.act(np.zeros((20_000, 1)), rng=np.random.default_rng(0))
    assert stats.kstest(((draws - [1, -2]) / [0.5, 3]).ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.03
    assert policy.act([0]).tolist() == [1, -2]


def test_elu_is_accurate_everywhere():
    policy = fastrl.Policy(unbounded(1), unbounded(1), hidden=(1,), activation="elu").with_weights([1, 0, 1, 0])
    x = np.concatenate([np.linspace(-30, 3, 100_001), [-3e38, -1e-20, 1e-20, 3e38]]).astype(np.float32)[:, None]
    np.testing.assert_allclose(
        policy.act(x), np.where(x > 0, x, np.expm1(x.clip(max=0), dtype=float)), rtol=1e-6, atol=0
    )

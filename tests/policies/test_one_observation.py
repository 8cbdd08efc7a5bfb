"""One observation takes a shorter way than a batch, with the same results and the same refusals."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl.policies import policy as policy_module
from tests._ext.test_forward import activations, generators, hidden_sizes, randomised, unbounded

HEADS = [
    (spaces.Discrete(3, start=-1), {}),
    (spaces.MultiDiscrete([2, 9]), {}),
    (spaces.MultiBinary(3), {}),
    (spaces.Box(-0.2, 0.3, (2, 2)), {"initial_log_std": -1}),
    (spaces.Box(-5, 5, (2,), np.int32), {"action_head": "scaled"}),
    (spaces.Box(-1, 2, (40,), np.float64), {"action_head": "tanh_gaussian"}),
    (spaces.Box(-1, 2, ()), {"action_head": "uniform:5"}),
]


@given(
    head=st.sampled_from(HEADS),
    hidden=hidden_sizes,
    activation=activations,
    dtype=st.sampled_from([np.float32, np.float64]),
    samples=st.booleans(),
    rng=generators,
)
def test_one_observation_has_the_bits_of_a_batch(head, hidden, activation, dtype, samples, rng):
    actions, arguments = head
    policy = fastrl.Policy(spaces.Box(-9, 9, (2, 3)), actions, hidden=hidden, activation=activation, **arguments)
    policy = randomised(policy, rng).with_observation_stats(rng.normal(size=6), rng.uniform(0.5, 2, 6), clip=1)
    observation = rng.normal(size=(3, 2)).astype(dtype).T

    def draws():
        return np.random.default_rng(0) if samples else None

    expected = policy.act(observation.tolist(), rng=draws())
    stepped, state = policy.step(observation, np.zeros(0, np.float32), rng=draws())
    np.testing.assert_array_equal(state, policy.step(observation.tolist())[1], strict=True)
    for action in (policy.act(observation, rng=draws()), stepped):
        assert type(action) is type(expected)
        np.testing.assert_array_equal(action, expected, strict=True)


def test_the_usual_call_skips_the_general_checks(monkeypatch):
    monkeypatch.delattr(policy_module, "read_query")
    policy = fastrl.Policy(unbounded(3), spaces.Discrete(2))
    assert policy.act(np.ones(3, np.float32)) == policy.step(np.ones(3))[0]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39])
def test_clipping_hides_no_bad_observation(value):
    policy = fastrl.Policy(unbounded(2), spaces.Discrete(2)).with_observation_stats([0, 0], [1, 1], clip=5)
    for call in (policy.act, policy.step):
        with pytest.raises(ValueError, match="observation must be finite"):
            call(np.array([0, value]))


def test_other_refusals_stay():
    policy = fastrl.Policy(unbounded(2), unbounded(1), activation="relu")
    with pytest.raises(TypeError, match="rng must be"):
        policy.act(np.ones(2), rng=0)
    with pytest.raises(ValueError, match="state has shape"):
        policy.step(np.ones(2), np.zeros(1))
    with pytest.raises(fastrl.NonFiniteError):
        policy.with_weights(np.full(len(policy.weights), 1e30)).act(np.ones(2))
    with pytest.raises(ValueError, match="remembers earlier steps"):
        fastrl.Policy(unbounded(2), unbounded(1), recurrent="gru").act(np.ones(2))


def test_threads_can_act_at_once():
    rng = np.random.default_rng(0)
    policy = randomised(fastrl.Policy(unbounded(4), unbounded(3), hidden=(512, 512)), rng)
    observations = rng.normal(size=(1000, 4))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(policy.act, observations)), policy.act(observations))


def test_a_policy_pickled_by_the_first_release_opens():
    policy = fastrl.Policy(unbounded(2), unbounded(1), seed=3)
    earlier = pickle.dumps(policy, 0).replace(b"\nplain_policy_from_tree\n", b"\npolicy_from_tree\n")
    assert b"fastrl.policies.policy\npolicy_from_tree\n" in earlier
    np.testing.assert_array_equal(pickle.loads(earlier).weights, policy.weights)

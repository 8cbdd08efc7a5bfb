"""`load_policy` with other arguments than the stored ones."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import fastrl

SEEN = np.float32([30, -1])


@pytest.fixture
def stored(tmp_path):
    policy = fastrl.Policy(Box(-9, 9, (2,)), Box(-1, 1, (1,)), hidden=(1,), action_head="scaled", activation="tanh")
    policy.with_weights([1, 0, 0, 2, 0]).with_observation_stats([0, 0], [1, 1], clip=3).save(tmp_path / "policy")
    return tmp_path / "policy"


@pytest.mark.parametrize(
    ("overrides", "action"),
    [
        ({}, 1),
        ({"clip_actions": False}, 2 * np.tanh(3)),
        ({"clip_actions": False, "activation": "relu"}, 6),
        ({"clip_actions": False, "activation": "relu", "observation_clip": None}, 60),
        ({"action_space": Box(0, 10, (1,))}, 10),
        ({"action_head": "tanh"}, np.tanh(2 * np.tanh(3))),
    ],
)
def test_they_take_effect(stored, overrides, action):
    assert fastrl.load_policy(stored, **overrides).act(SEEN) == pytest.approx([action])


def test_a_deterministic_policy_can_get_a_deviation(stored):
    policy = fastrl.load_policy(stored, initial_log_std=-2, clip_actions=False)
    assert policy.act(np.tile(SEEN, (4000, 1)), rng=np.random.default_rng(0)).std() == pytest.approx(np.exp(-2), 0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden": (2,)}, "with that hidden, the policy needs weights of other shapes"),
        ({"observation_space": Discrete(3)}, "other shapes"),
        ({"activaton": "relu"}, "did you mean 'activation'"),
        ({"activation": "swish"}, "unknown activation"),
        ({"action_space": 3}, "action_space must be a Gymnasium space"),
    ],
)
def test_the_argument_is_blamed_and_not_the_file(stored, overrides, message):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        fastrl.load_policy(stored, **overrides)
    assert not isinstance(raised.value, fastrl.FileFormatError)

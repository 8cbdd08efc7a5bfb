"""Every kind of space, from the environment through training to a file."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.toy_envs import Sampler

NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 255, (2,), np.uint8)])),
        ("a/b.c", spaces.Dict({"": spaces.MultiBinary(2), "dice": spaces.MultiDiscrete([2, 2], start=[5, 0])})),
    ]
)
OBSERVATIONS = [
    *(spaces.Box(0, 1, (2, 3), dtype) for dtype in (np.float16, np.float64, np.uint8, np.int64, bool)),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(-np.inf, np.inf, (2,), np.int32),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 1]], np.uint8),
    spaces.MultiBinary([2, 2]),
    spaces.Dict({(0, 1): spaces.Discrete(2), (1, 0): spaces.Box(0, 1, (1,))}),
    NESTED,
]
ACTIONS = [
    spaces.Box(-0.1, 0.3, (2, 2)),
    spaces.Box(0.1, 0.3, (2,), np.float64),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(-2, 5, (2,), np.int16),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, -1], [0, 9]]),
    spaces.MultiBinary([2, 2]),
]


@pytest.mark.filterwarnings("ignore:.*Casting input x")  # Gymnasium, on actions of shape ().
@pytest.mark.parametrize(
    ("observations", "actions"), [(space, ACTIONS[0]) for space in OBSERVATIONS] + [(NESTED, a) for a in ACTIONS]
)
def test_train_save_load_and_act(observations, actions, tmp_path):
    def make():
        return Sampler(observations, actions)

    agent = fastrl.ES(make, num_envs=2, population=4, hidden=(5,), sigma=1.0, noise_table_size=100_000).learn(24)
    agent.save(tmp_path / "agent.h5")
    policy = fastrl.load_policy(tmp_path / "agent.h5")
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    envs = fastrl.make_vec(make, 3)
    batch, single = envs.reset(seed=0)[0], make().reset(seed=0)[0]
    np.testing.assert_array_equal(policy.act(batch), agent.policy.act(batch))
    np.testing.assert_array_equal(policy.act(batch)[0], policy.act(single))
    assert actions.contains(policy.act(single))
    assert envs.action_space.contains(policy.act(batch, rng=np.random.default_rng(0)))
    assert fastrl.evaluate(policy, envs, episodes=4).lengths.tolist() == [3] * 4


def test_flattening_is_gymnasiums():
    size = spaces.flatdim(NESTED)
    identity = np.concatenate([np.eye(size).ravel(), np.zeros(size)])
    policy = fastrl.Policy(NESTED, spaces.Box(-np.inf, np.inf, (size,)), hidden=()).with_weights(identity)
    NESTED.seed(0)
    for observation in (NESTED.sample() for _ in range(20)):
        np.testing.assert_array_equal(policy.act(observation), spaces.flatten(NESTED, observation))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (2,)), [0, 0, 0], r"shape \(3,\), expected \(2,\)"),
        (spaces.Box(0, 1, (2,)), [0, np.nan], "finite"),
        (spaces.Box(0, 1, (2,)), [0, 1e300], "finite"),
        (spaces.Box(0, 1, (2,)), (np.zeros(2), {}), "array of numbers"),
        (spaces.Box(0, 255, (1,), np.uint8), [256], "0 to 255"),
        (spaces.Discrete(3, start=-1), 2, "not in Discrete"),
        (spaces.Discrete(3), 0.5, "not in Discrete"),
        (spaces.Dict({"goal": spaces.Discrete(2)}), {}, r"\['goal'\] is missing"),
    ],
)
def test_a_wrong_observation_is_explained(space, observation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.Policy(space, spaces.Discrete(2)).act(observation)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Text(5), spaces.Discrete(2), "observations must be"),
        (spaces.Box(0, 1, (0,)), spaces.Discrete(2), "empty"),
        (spaces.Discrete(2), spaces.Dict(word=spaces.Text(5)), r"actions\['word'\] must be"),
        (spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2), spaces.Dict()]), r"at \[1\].*empty"),
        (spaces.Discrete(10**13), spaces.Discrete(2), "memory"),
        (spaces.Discrete(2), spaces.Discrete(10**13), "memory"),
    ],
)
def test_unusable_spaces_are_refused(observations, actions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.Policy(observations, actions)

"""Both kinds of export act as the policy does."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import fastrl
from fastrl.policies.coded import CodedPolicy
from tests.export.support import as_rows, assert_agrees, assert_close, box, pixels, random_policy, samples, shaken

BOUNDED = Box(np.float32([0, -2, 1]), np.float32([1, 6, 1]))
HALF_BOUNDED = Box(np.float32([-0.1, -np.inf, 0, -3e38]), np.float32([0.3, np.inf, np.inf, 3e38]))
MIXED = Dict([("z", BOUNDED), ("fire", MultiBinary(2)), ("a", Tuple([Discrete(3, start=2), box(2, low=-1, high=1)]))])
PARTS = Dict([("z", box(2, 2)), ("cell", Discrete(4, start=-1)), ("a", Tuple([MultiDiscrete([2, 4]), MultiBinary(3)]))])
TWO_IMAGES = Dict(a=box(3), eye=pixels(7, 6, 3), map=pixels(2, 7, 6), n=Discrete(3))

DENSE = {
    "Discrete with a start": (box(4), Discrete(5, start=-2), {"value_head": True}),
    "MultiDiscrete": (box(4), MultiDiscrete([[2, 5], [1, 3]], start=[[1, 0], [7, -4]]), {"activation": "relu"}),
    "MultiBinary": (box(2, 3), MultiBinary([2, 2]), {"activation": "elu"}),
    "continuous": (box(4), HALF_BOUNDED, {"activation": "lrelu", "initial_log_std": 0.0}),
    "scaled": (box(4), HALF_BOUNDED, {"action_head": "scaled", "layer_norm": True}),
    "unclipped": (box(1), box(2, 2, low=0, high=0.1), {"action_head": "scaled", "clip_actions": False, "hidden": ()}),
    "tanh": (Discrete(9, start=3), BOUNDED, {"action_head": "tanh"}),
    "whole numbers": (box(), box(3, low=-9, high=9, dtype=np.int32), {"action_head": "scaled", "hidden": (1,)}),
    "bins": (box(4), BOUNDED, {"action_head": "custom:-1,0,0.2,1"}),
    "parts, squashed": (PARTS, MIXED, {"action_head": "tanh_gaussian"}),
    "parts, in bins": (PARTS, MIXED, {"action_head": "uniform:4"}),
    "keys": (PARTS, BOUNDED, {"keys": ["cell", "z"]}),
}
IMAGES = {
    "convolutions": (pixels(9, 8, 3), {"convolutions": "4:3:2:same,10:2:1:1", "activation": "relu"}),
    "down to one place": (pixels(2, 5, 5), {"convolutions": "3:1:1,1:5:1"}),
    "two images": (TWO_IMAGES, {"convolutions": "5:3:2", "conv_layer_norm": True, "join_after": 1}),
    "resized": (pixels(12, 14, 3), {"convolutions": "3:2:1", "image_size": (6, 5)}),
    "resized flags": (pixels(2, 9, 7, 2, high=1), {"image_size": (4, 9), "channel_axis": "last"}),
    "resized floats": (box(2, 7, 7), {"image_size": (1, 3), "image_scale": "statistics"}),
}
MEMORIES = {
    "gru": (box(3), {"recurrent": "gru", "recurrent_size": 4}),
    "lstm": (PARTS, {"recurrent": "lstm", "recurrent_size": 3}),
    "stack": (pixels(6, 5), {"frame_stack": 2}),
    "all at once": (TWO_IMAGES, {"frame_stack": 3, "image_size": (4, 4), "convolutions": "3:2:1", "recurrent": "gru"}),
}


@pytest.mark.parametrize("case", DENSE)
def test_spaces_and_heads(case, tmp_path):
    observations, actions, settings = DENSE[case]
    policy = random_policy(observations, actions, **settings)
    in_c, _ = assert_agrees(policy, tmp_path)
    one = samples(policy.observation_space, rows=1)
    assert_close(in_c.act(one), as_rows(policy.act(one))[0])


@pytest.mark.parametrize("case", IMAGES)
def test_images(case, tmp_path):
    observations, settings = IMAGES[case]
    assert_agrees(random_policy(observations, box(3), **settings), tmp_path)


def test_resizing_rounds_halves_as_the_policy_does(tmp_path):
    """Sums over a large image are beyond float32, and an average of two bytes is often a half."""
    policy = random_policy(pixels(300, 490), box(2), image_size=(300, 245), hidden=(), image_scale=255)
    weights = np.zeros_like(policy.weights)
    weights[:600] = 0.01
    assert_agrees(policy.with_weights(weights), tmp_path, observations=samples(policy.observation_space, rows=2))


@pytest.mark.parametrize("case", MEMORIES)
def test_memory(case, tmp_path):
    observations, settings = MEMORIES[case]
    policy = random_policy(observations, box(2), **settings)
    in_c, _ = assert_agrees(policy, tmp_path, steps=4)
    for _ in range(2):
        state = None
        for step in range(3):
            observation = samples(observations, rows=1, seed=step)
            action, state = policy.step(observation, state)
            assert_close(in_c.act(observation), action[0])
        in_c.library.policy_reset()


def test_levels_choose_their_codes(tmp_path):
    seen = box(3)
    levels = [
        random_policy(Tuple([seen, box(2)]), BOUNDED),
        random_policy(Tuple([seen, Discrete(3)]), box(2), initial_log_std=0.0),
        random_policy(seen, Discrete(3), hidden=()),
    ]
    assert_agrees(CodedPolicy(levels, [2, None]), tmp_path, steps=5)


@pytest.mark.parametrize("algorithm", ["SAC", "TQC"])
def test_an_experts_advice_and_value(algorithm, tmp_path):
    getattr(fastrl, algorithm)("Pendulum-v1", preset=False, hidden=(8,), threads=1).save(tmp_path / "expert.h5")
    agent = fastrl.SAC("Pendulum-v1", preset=False, hidden=(8,), threads=1, expert=tmp_path / "expert.h5")
    assert_agrees(shaken(agent.policy), tmp_path)


def test_quantile_dqn(tmp_path):
    agent = fastrl.DQN("CartPole-v1", preset=False, hidden=(8,), quantiles=5, threads=1)
    assert_agrees(agent.policy, tmp_path, observations=samples(box(4)))


def test_td7(tmp_path):
    assert_agrees(shaken(fastrl.TD7("Pendulum-v1", hidden=(8,), embedding_size=6, threads=1).policy), tmp_path)

"""Spaces that mean the same are treated the same."""

import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of

SHOWN = {"a": np.array([1.0], "f"), "b": np.array([-2.0, 3.0], "f")}


class Parts(gymnasium.Env):
    """Pays its action, in one step."""

    action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, order):
        self.observation_space = spaces.Dict([(key, spaces.Box(-9, 9, SHOWN[key].shape)) for key in order])

    def reset(self, *, seed=None, options=None):
        return SHOWN, {}

    def step(self, action):
        return SHOWN, action[0], True, False, {}


def linear(order="ab", **options):
    policy = fastrl.Policy(Parts(order).observation_space, Parts.action_space, hidden=(), **options)
    return policy.with_weights([0.5, 0.25, 1, 0])


def test_a_policy_plays_where_the_keys_are_in_another_order():
    action = linear().act(SHOWN)[0]
    assert action != linear("ba").act(SHOWN)[0]
    assert fastrl.evaluate(linear(), Parts("ba"), episodes=1).mean == action
    assert fastrl.evaluate(linear(), gymnasium.vector.SyncVectorEnv([lambda: Parts("ba")]), episodes=1).mean == action
    assert fastrl.rollout(linear(), Parts("ba")).rewards == [action]
    assert fastrl.record_demonstrations(linear(), Parts("ba"), episodes=1).actions == [action]


def test_workers_agree_on_an_order(tmp_path):
    def make():
        try:
            os.mkdir(tmp_path / "first")
        except FileExistsError:
            return Parts("ba")
        return Parts("ab")

    stepper = EnvSource(make, workers=2).open(2)
    rows, _ = stepper.reset([0, 0])
    stepper.close()
    np.testing.assert_array_equal(rows[0], rows[1])


def test_an_expert_may_have_another_order():
    pupil = fastrl.Policy(Parts("ba").observation_space, Parts.action_space, action_head="tanh", guided=True)
    inputs = actor_of(pupil.with_expert(linear())).extend(np.array([[-2, 3, 1]], "f"))
    assert inputs[0, 3] == pytest.approx(linear().act(SHOWN)[0] / 9)


@pytest.mark.parametrize("bound", [np.inf, np.finfo("f").max])
@pytest.mark.parametrize("head", ["uniform:5", "custom:-1,0,1", "tanh"])
def test_the_largest_float_is_no_bound(head, bound):
    with pytest.raises(ValueError, match="finite"):
        fastrl.Policy(spaces.Discrete(2), spaces.Box(-bound, bound, (1,)), action_head=head)

"""Masks, and what an exported policy does with input that `policy.act` refuses."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import fastrl
from fastrl.policies.team import TeamPolicy
from tests.export.support import as_rows, assert_agrees, assert_close, both, box, random_policy, samples

ROWS = 24
UNSORTED = Dict([("z", Discrete(3)), ("power", box(1, low=0, high=1)), ("a", MultiDiscrete([2, 4]))])


def flags(*counts, seed=0):
    """Each entry keeps a choice."""
    rng = np.random.default_rng(seed)
    draws = [rng.random((ROWS, count)) for count in counts]
    return np.hstack([(each > 0.7) | (each == each.max(axis=1, keepdims=True)) for each in draws]).astype(np.int8)


def test_a_callers_mask_has_the_parts_in_the_spaces_order(tmp_path):
    policy = random_policy(box(3), UNSORTED, action_head="uniform:3")
    mask = flags(3, 2, 4)
    assert (as_rows(policy.act(samples(box(3)), mask=mask)) != as_rows(policy.act(samples(box(3))))).any()
    assert_agrees(policy, tmp_path, masks=mask)


OBSERVED = {
    "flags": (Discrete(5, start=1), MultiBinary(5), flags(5)),
    "forced bits": (MultiBinary(3), MultiDiscrete([3, 3, 3]), samples(MultiDiscrete([3, 3, 3]))),
    "some parts": (UNSORTED, Dict(z=Box(0, 1, (3,), np.int8)), {"z": flags(3)}),
}


@pytest.mark.parametrize("case", OBSERVED)
def test_an_observations_mask(case, tmp_path):
    actions, space, mask = OBSERVED[case]
    policy = random_policy(Dict(action_mask=space, x=box(3)), actions)
    assert_agrees(policy, tmp_path, observations={"action_mask": mask, "x": samples(box(3))})


def test_both_masks_apply_and_a_faulty_one_in_the_observation_is_treated_as_by_the_policy(tmp_path):
    policy = random_policy(Dict(action_mask=MultiBinary(4), x=box(3)), Discrete(4))
    mask = flags(4)
    own = flags(4, seed=1) | mask * flags(4, seed=2) | np.eye(4, dtype=np.int8)[mask.argmax(axis=1)]
    exports = assert_agrees(policy, tmp_path, masks=mask, observations={"action_mask": own, "x": samples(box(3))})
    blocked = {"action_mask": np.zeros((ROWS, 4)), "x": samples(box(3))}
    with pytest.warns(UserWarning, match="not used"):
        expected = policy.act(blocked, mask=mask)
    for lenient, strict in zip(exports, both(TeamPolicy({"a": policy}), tmp_path), strict=True):
        assert_close(lenient.step(blocked, mask=mask)[0][:, 0], expected)
        assert np.isnan(strict.step(blocked)[0]).all()


def test_a_mask_that_does_not_fit_the_actions_is_warned_of(tmp_path):
    policy = fastrl.Policy(Dict(action_mask=MultiBinary(4)), Discrete(3))
    with pytest.warns(UserWarning, match="mask is not used"):
        policy.export(tmp_path / "policy.c")


def test_a_faulty_row_has_no_action_and_keeps_its_state(tmp_path):
    policy = random_policy(Dict(cell=Discrete(3), x=box(2)), Discrete(3), recurrent="gru", recurrent_size=2)
    observations = {"cell": np.array([0, 0, 0, 3, 0.5, 0, 0, 0, 1]), "x": np.zeros((9, 2))}
    observations["x"][1:3, 1] = np.nan, -np.inf
    mask = np.ones((9, 3))
    mask[5:7] = [[0, 0, 0], [1, 2, 1]]
    state = np.full((9, 2), 0.5, np.float32)
    state[7, 0] = np.inf
    expected, _ = policy.step({"cell": [0, 1], "x": np.zeros((2, 2))}, state[:2])
    for exported in both(policy, tmp_path, mask=True):
        actions, following = exported.step(observations, state, mask)
        assert np.isnan(actions[1:8]).all()
        assert_close(actions[[0, 8], 0], expected)
        assert (following[1:8] == state[1:8]).all()


def test_an_overflow_gives_no_action(tmp_path):
    policy = fastrl.Policy(box(2), box(1, low=-1, high=1), hidden=()).with_weights([3e38, 3e38, 0])
    for exported in both(policy, tmp_path):
        assert_close(exported.step(np.array([[0, 0], [1, 1]]))[0], [[0], [np.nan]])


def test_clipped_actions_belong_to_a_float64_space(tmp_path):
    space = Box(np.array([-0.1, -1e300]), np.array([0.1, 1e300]), dtype=np.float64)
    for exported in assert_agrees(random_policy(box(3), space), tmp_path):
        actions, _ = exported.step(samples(box(3)))
        assert np.abs(actions[:, 0]).max() > 0.0999
        assert all(space.contains(action.astype(np.float64)) for action in actions)

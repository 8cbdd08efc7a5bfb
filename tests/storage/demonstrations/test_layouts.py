"""Files as scripts and other projects write them, and where and how their episodes end."""

import warnings

import numpy as np
import pytest

import fastrl
from fastrl.storage.demonstrations.endings import terminations
from tests.storage.demonstrations import files
from tests.storage.demonstrations.files import ACTIONS, LENGTHS, OBSERVATIONS, REWARDS, STEPS, write_h5, write_npz

pytestmark = pytest.mark.filterwarnings("error:.*demonstration")

TABLE = {"observations": OBSERVATIONS, "actions": ACTIONS}
SUCCESSORS = np.where(np.isin(np.arange(STEPS), [2, 7, 9])[:, None], -9, np.roll(OBSERVATIONS, -1, axis=0))


def flags(*steps):
    return np.isin(np.arange(STEPS), steps)


def terminal_steps(demos, limit=500):
    return np.flatnonzero(terminations(demos.lengths, demos.extras, limit)).tolist()


@pytest.mark.parametrize(
    ("marks", "limit", "expected"),
    [
        ({"terminals": flags(), "timeouts": flags(2, 7, 9)}, 500, []),
        ({"truncated": flags(2, 7, 9)}, 500, []),
        ({"terminals": flags(2, 9), "timeouts": flags(7)}, 500, [2, 9]),
        ({"dones": flags(2, 7, 9), "timeouts": flags(7)}, 500, [2, 9]),
        ({"dones": flags(2, 7, 9)}, 5, [2, 9]),
        ({"done": flags(2, 7)[:, None].astype(np.float32)}, 500, [2, 7]),
        ({"terminations": flags(7), "truncations": flags(2, 7)}, 5, [7]),
        ({"timesteps": LENGTHS, "timeouts": flags(2)}, 500, [7]),
        ({"timesteps": LENGTHS, "terminals": flags()}, 500, []),
        ({"timesteps": LENGTHS, "terminated": [False, True, True]}, 500, [7, 9]),
        ({"timesteps": LENGTHS}, 5, [2]),
        ({"episode_lengths": LENGTHS}, 5, [2]),
        ({"episode_starts": flags(0, 3, 8), "truncated": flags(7)}, 500, [2]),
        ({"episode_starts": [0, 3, 8]}, 5, [2]),
        ({"episode_ids": np.repeat([7, 2, 7], LENGTHS)}, 5, [2]),
        ({"terminals": flags(7), "next_observations": SUCCESSORS.astype(np.float64) + 1e-12 * SUCCESSORS}, 500, [7]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_episodes_end_where_and_how_the_file_says(tmp_path, marks, limit, expected):
    demos = fastrl.load_demonstrations(write_h5(tmp_path / "a.h5", TABLE | marks))
    assert demos.lengths.tolist() == [3, 5, 2]
    assert terminal_steps(demos, limit) == expected
    demos.save(tmp_path / "ours.h5")
    assert terminal_steps(fastrl.load_demonstrations(tmp_path / "ours.h5"), limit) == expected


def test_flags_alone_divide_demonstrations_in_memory():
    demos = fastrl.Demonstrations(OBSERVATIONS, ACTIONS, extras={"terminated": flags(2), "truncated": flags(7)})
    assert (demos.lengths.tolist(), terminal_steps(demos)) == ([3, 5, 2], [2])


def test_a_trajectory_that_is_not_terminal_or_is_read_in_part_did_not_terminate(tmp_path):
    path = files.human_compatible(tmp_path / "a", terminal=[False, True, True])
    assert terminal_steps(fastrl.load_demonstrations(path)) == [7, 9]
    assert terminal_steps(fastrl.load_demonstrations(path, max_steps=9)) == [7]


def test_a_file_in_the_layout_of_stable_baselines_keeps_its_flags(tmp_path):
    assert terminal_steps(fastrl.load_demonstrations(files.stable_baselines(tmp_path / "a", timeouts=flags(2)))) == [7]


@pytest.mark.parametrize("action_shape", [(3,), ()])
def test_a_row_for_each_episode(tmp_path, action_shape):
    rng = np.random.default_rng(0)
    arrays = {"obs": rng.random((3, 20, 11)), "acs": rng.random((3, 20, *action_shape)), "rews": rng.random((3, 20))}
    path = write_npz(tmp_path / "a.npz", arrays | {"ep_rets": arrays["rews"].sum(axis=1)})
    demos = fastrl.load_demonstrations(path)
    assert demos.lengths.tolist() == [20, 20, 20]
    np.testing.assert_array_equal(demos.observations, arrays["obs"].reshape(60, 11))
    np.testing.assert_array_equal(demos.actions, arrays["acs"].reshape(60, *action_shape))
    np.testing.assert_allclose(demos.returns, arrays["rews"].sum(axis=1))
    assert fastrl.load_demonstrations(path, max_steps=25).lengths.tolist() == [20, 5]
    assert terminal_steps(demos, 20) == []
    with pytest.warns(UserWarning, match="every demonstration ends after 20 steps, before the time limit of 500"):
        assert terminal_steps(demos) == [19, 39]
    write_npz(path, arrays | {"lens": [20, 4, 9]})
    np.testing.assert_array_equal(fastrl.load_demonstrations(path).observations[24:], arrays["obs"][2, :9])


def test_episodes_of_uneven_length_that_numpy_pickled_are_named(tmp_path):
    ragged = np.array([np.ones((3, 4)), np.ones((5, 4))], object)
    with pytest.raises(fastrl.FileFormatError, match=r"'acs' must be an array of numbers.* pickle"):
        fastrl.load_demonstrations(write_npz(tmp_path / "a.npz", {"obs": ragged, "acs": ragged}))


@pytest.mark.parametrize(
    "arrays",
    [
        {"obs_old": OBSERVATIONS, "act": ACTIONS, "obs_new": SUCCESSORS, "rew": REWARDS},
        {"obs": OBSERVATIONS, "act": ACTIONS, "next_obs": SUCCESSORS, "rew": REWARDS[:, None], "done": flags(2)},
        {"obs": OBSERVATIONS, "acs": ACTIONS, "rews": REWARDS, "ep_rets": [3, 25, 17], "ep_lens": LENGTHS},
        TABLE | {"reward": REWARDS, "dones": flags(2, 7)},
    ],
    ids="-".join,
)
def test_a_row_for_each_step_under_other_names(tmp_path, arrays):
    path = write_npz(tmp_path / "a.npz", arrays)
    demos = fastrl.load_demonstrations(path)
    assert (demos.lengths.tolist(), demos.returns.tolist()) == ([3, 5, 2], [3, 25, 17])
    np.testing.assert_equal([demos.observations, demos.actions], [OBSERVATIONS, ACTIONS])
    assert fastrl.load_demonstrations(path, max_episodes=2).lengths.tolist() == [3, 5]
    assert fastrl.load_demonstrations(path, max_steps=1).lengths.tolist() == [1]


def test_shuffled_rows_are_not_taken_for_episodes_that_fail_at_once(tmp_path):
    arrays = {"obs_old": OBSERVATIONS[::-1], "act": ACTIONS, "obs_new": SUCCESSORS[::-1]}
    with pytest.warns(UserWarning, match="rows are not in order"):
        demos = fastrl.load_demonstrations(write_npz(tmp_path / "a.npz", arrays))
    assert (demos.lengths.tolist(), terminal_steps(demos)) == ([STEPS], [])


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"rewards": REWARDS[1:]}, "rewards are left out"),
        ({"timesteps": LENGTHS, "timeouts": flags()[1:]}, "timeouts are left out"),
        ({"episode_lengths": [3, 5]}, "do not add up to their 10 steps"),
        ({"timesteps": LENGTHS, "terminals": flags(1, 2)}, "flag 1 ends inside their episodes"),
    ],
)
def test_what_cannot_be_used_is_told(tmp_path, marks, message):
    with pytest.warns(UserWarning, match=message):
        terminal_steps(fastrl.load_demonstrations(write_h5(tmp_path / "a.h5", TABLE | marks)))


def test_a_feature_that_is_called_lengths_stays_a_feature(tmp_path):
    with warnings.catch_warnings(action="error"):
        demos = fastrl.load_demonstrations(write_h5(tmp_path / "a.h5", TABLE | {"lengths": np.ones(STEPS)}))
    assert (demos.lengths.tolist(), list(demos.extras)) == ([STEPS], ["lengths"])

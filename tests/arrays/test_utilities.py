import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from fastrl.arrays.batching import batch_count, batch_indices, subselect
from fastrl.arrays.integers import closest_factors, probabilistic_round
from fastrl.arrays.shapes import adjust_shape, flatten_leading, one_hot, pad_axis, tile_concatenate, to_onehot
from fastrl.envs.wrappers import find_normalizer, find_wrapper


def test_the_last_batch_is_topped_up_from_the_whole_range():
    rng = np.random.default_rng(0)
    assert [batch_count(rows, 64) for rows in (0, 64, 65)] == [0, 1, 2]
    np.testing.assert_equal(batch_indices(rng, 2, 3, 2, 9), ([2, 3, 4], 5))
    indices, end = batch_indices(rng, 7, 300, 2, 9)
    assert (indices[:2].tolist(), set(indices[2:]), len(indices), end) == ([7, 8], set(range(2, 9)), 300, 9)


def test_subselection_leaves_its_input_alone():
    paths = [{"info": {"mean": np.arange(3)}, "reward": [4, 5, 6]}]
    np.testing.assert_equal(subselect(paths, "info", [[0, 2]]), [{"info": {"mean": [0, 2]}, "reward": [4, 5, 6]}])
    assert subselect(paths, "reward", [[]])[0]["reward"].shape == (0,)
    np.testing.assert_equal(paths, [{"info": {"mean": [0, 1, 2]}, "reward": [4, 5, 6]}])


def test_encoding_padding_and_tiling():
    assert one_hot([[2], [0]]).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    assert (one_hot(1, 4).tolist(), one_hot([], 4).shape) == ([0, 1, 0, 0], (0, 4))
    assert pad_axis([[1, 2]], 3, axis=-1).tolist() == [[1, 2, 0]]
    assert flatten_leading(np.zeros((2, 3, 4))).shape == (6, 4)
    assert tile_concatenate([[[1], [2]]], [[8, 9]]).tolist() == [[[1, 8, 9], [2, 8, 9]]]


def test_rounding_is_unbiased_and_leaves_its_input_alone():
    x = np.tile([-1.25, 2.0, 0.9], (20_000, 1))
    rounded = probabilistic_round(np.random.default_rng(0), x)
    assert [set(column) for column in rounded.T] == [{-2, -1}, {2}, {0, 1}]
    np.testing.assert_allclose(rounded.mean(axis=0), [-1.25, 2, 0.9], atol=0.015)
    assert (x == [-1.25, 2, 0.9]).all()


def test_closest_factors():
    assert [closest_factors(n) for n in (1, 12, 13, 36)] == [(1, 1), (3, 4), (1, 13), (6, 6)]


@pytest.mark.parametrize(
    ("given", "declared", "expected"),
    [
        ((3,), (None, 3), (1, 3)),
        ((), (None,), (1,)),
        ((5, 1), (-1,), (5,)),
        ((5,), (None, 1), (5, 1)),
        ((3, 1, 3), (None, 3), (3, 3)),
        ((0, 3), (None, 3), (0, 3)),
        ((2, 5), (2, None, 1), (2, 5, 1)),
    ],
)
def test_adjust_shape_allows_only_size_one_and_batch_differences(given, declared, expected):
    assert adjust_shape(np.zeros(given), declared).shape == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adjust_shape(np.zeros(6), (None, 3)), "apart from axes of size 1"),
        (lambda: adjust_shape(np.zeros((4, 3, 2)), (None, 2, 3)), "apart from axes of size 1"),
        (lambda: adjust_shape([1], (None, None)), "one free axis"),
        (lambda: one_hot([3], 3), "indices must be from 0 to 2"),
        (lambda: one_hot([-1]), "indices must be from 0"),
        (lambda: one_hot([2**50]), "memory"),
        (lambda: pad_axis([1, 2], 1), "length must be at least 2"),
        (lambda: tile_concatenate([[[1]]], [[1], [2]]), r"codes \(B, C\)"),
        (lambda: subselect([{"a": [1]}], "a", [[1]]), "indices into a must be from 0 to 0"),
        (lambda: subselect([{"a": [1]}], "b", [[0]]), "unknown key 'b'"),
        (lambda: batch_indices(0, 0, 1, 0, 1), "rng must be"),
        (lambda: probabilistic_round(np.random.default_rng(0), [1e30]), "must fit int64"),
        (lambda: closest_factors(0), "n must be at least 1"),
        (lambda: find_wrapper("CartPole-v1", wrappers.TimeLimit), "env must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_outermost_wrapper_is_found():
    plain = gymnasium.make("CartPole-v1")
    limited = wrappers.TimeLimit(plain, 5)
    normalized = wrappers.NormalizeObservation(limited)
    assert find_wrapper(normalized, wrappers.TimeLimit) is limited
    assert find_normalizer(wrappers.RecordEpisodeStatistics(normalized)) is normalized
    assert find_normalizer(plain) is None
    vector = wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2, "sync"))
    assert find_normalizer(wrappers.vector.ClipReward(vector, 0, 1)) is vector


@pytest.mark.parametrize(
    ("values", "width", "expected"),
    [
        ([[1.0], [0.0]], None, [[0, 1], [1, 0]]),
        ([[[2]], [[0]]], 3, [[[0, 0, 1]], [[1, 0, 0]]]),
        ([[1, 0]], None, [[[0, 1], [1, 0]]]),
        ([[[1, 2]]], [2, 3], [[[0, 1, 0, 0, 1]]]),
        ([1], None, [[0, 1]]),
    ],
)
def test_to_onehot(values, width, expected):
    assert to_onehot(values, width).tolist() == expected


@pytest.mark.parametrize(
    ("values", "width", "message"),
    [
        ([0.5], 2, "whole numbers"),
        ([np.nan], 2, "whole numbers"),
        ([[0, 1]], [2], "lists 1"),
        ([[0, 2]], [3, 2], "indices"),
    ],
)
def test_what_to_onehot_refuses(values, width, message):
    with pytest.raises(ValueError, match=message):
        to_onehot(values, width)

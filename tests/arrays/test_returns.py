import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl.arrays import center_advantages, discounted_sums, gae, n_step_returns
from tests.arrays.support import close, disguised, float_types, for_all, shares, sizes
from tests.references import arrays as reference

grids = st.lists(sizes, min_size=1, max_size=3).map(tuple)


def steps(rng, shape, dtype):
    """Rewards, values and next values with NaN in the invalid rows, then both end flags, and the mask."""
    valid = rng.random(shape) < 0.85
    numbers = np.where(valid, rng.normal(size=(3, *shape)), np.nan).astype(dtype)
    return *numbers, *(rng.random((2, *shape)) < 0.15), valid


@for_all(shape=grids, dtype=float_types, gamma=shares, gae_lambda=shares)
def test_gae_matches_its_reference(rng, shape, dtype, gamma, gae_lambda):
    *arrays, valid = steps(rng, shape, dtype)
    options = {"gamma": gamma, "gae_lambda": gae_lambda}
    actual = gae(*(disguised(rng, x) for x in arrays), valid=disguised(rng, valid), **options)
    close(actual, reference.gae(*arrays, valid=valid, **options))


@for_all(shape=grids, dtype=float_types, gamma=shares)
def test_discounted_sums_match_their_reference(rng, shape, dtype, gamma):
    x, _, _, ends, _, valid = steps(rng, shape, dtype)
    actual = discounted_sums(disguised(rng, x), disguised(rng, ends), gamma=gamma, valid=valid)
    close(actual, reference.discounted_sums(x, ends, gamma=gamma, valid=valid))


@for_all(shape=grids, dtype=float_types, gamma=shares, n_step=st.integers(1, 14))
def test_n_step_returns_match_their_reference(rng, shape, dtype, gamma, n_step):
    _, *arrays, valid = steps(rng, shape, dtype)
    options = {"gamma": gamma, "n_step": n_step, "valid": valid}
    actual = n_step_returns(*(disguised(rng, x) for x in arrays), **options)
    close(actual, reference.n_step_returns(*arrays, **options))


@for_all(shape=st.tuples(st.integers(2, 9), st.integers(1, 5)), dtype=float_types)
def test_centring_covers_valid_steps_only(rng, shape, dtype):
    valid = rng.random(shape) < 0.7
    valid[0] = True
    x = np.where(valid, rng.normal(size=shape), np.nan).astype(dtype)
    close(center_advantages(disguised(rng, x), valid=valid), reference.center_advantages(x, valid))


@pytest.mark.parametrize(
    ("rewards", "next_values", "terminated", "truncated", "expected"),
    [
        ([1, 1], [0, 10], [0, 0], [0, 1], [4, 6]),
        ([1, 1], [0, 10], [0, 1], [0, 0], [1.5, 1]),
        ([1, 1], [0, 10], [0, 1], [0, 1], [1.5, 1]),
        ([1, 1, 100], [0, 10, 7], [0, 0, 1], [0, 1, 0], [4, 6, 100]),
        ([0, 0, 1], [0, 0, 2], [0, 0, 0], [0, 0, 0], [0.5, 1, 2]),
    ],
    ids=["truncated", "terminated", "both", "next episode", "batch ends"],
)
def test_episode_boundaries(rewards, next_values, terminated, truncated, expected):
    values = np.zeros(len(rewards))
    close(gae(rewards, values, next_values, terminated, truncated, gamma=0.5, gae_lambda=1), [expected] * 2)
    close(n_step_returns(rewards, next_values, terminated, truncated, gamma=0.5, n_step=3), expected)


def test_an_invalid_row_gives_zero_and_stops_the_sum():
    assert discounted_sums([1, 1, 50, 8], gamma=0.5, valid=[1, 1, 0, 1]).tolist() == [1.5, 1, 0, 8]


def test_float32_stays_float32_but_is_summed_in_float64():
    sums = discounted_sums(np.full(100_000, 0.1, np.float32), gamma=1)
    assert sums.dtype == np.float32
    assert sums[0] == pytest.approx(10_000, rel=1e-6)


@pytest.mark.parametrize("advantages", [[2, 2, 2], [0.1] * 7, [5.0], []])
def test_equal_advantages_centre_to_zeros(advantages):
    assert center_advantages(advantages).tolist() == [0] * len(advantages)


def test_centring_without_scaling():
    assert center_advantages([1, 5, 9], valid=[1, 1, 0], scale=False).tolist() == [-2, 2, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": [[0], [0]]}, ValueError, r"values must have shape \(2,\), got \(2, 1\)"),
        ({"rewards": [0, np.nan]}, ValueError, r"rewards must be finite, got nan at index \(1,\)"),
        ({"next_values": [np.inf, 0]}, ValueError, "next_values must be finite"),
        ({"rewards": [1e308, 1e308]}, ValueError, "the summed advantages must be finite"),
        ({"terminated": [0, 2]}, ValueError, "terminated must hold booleans"),
        ({"valid": [True]}, ValueError, "valid must have shape"),
        ({"rewards": 1.0}, ValueError, "rewards must have at least"),
        ({"rewards": [[1], [1, 2]]}, ValueError, "rewards must convert"),
        ({"rewards": ["a", "b"]}, TypeError, "rewards must hold real numbers"),
        ({"rewards": [1j, 0]}, TypeError, "rewards must hold real numbers"),
        ({"rewards": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "masked"),
        ({"rewards": np.broadcast_to(1.0, 2**45)}, ValueError, "memory"),
        ({"gamma": 1.5}, ValueError, "gamma must be at most 1"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = dict.fromkeys(["rewards", "values", "next_values", "terminated", "truncated"], (0, 0))
    with pytest.raises(error, match=message):
        gae(**{**good, **change})

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import strategies as st
from scipy import stats

from fastrl import arrays
from tests.arrays.support import close, disguised, float_types, for_all, refused, sizes
from tests.references import arrays as reference


@for_all(rows=sizes, size=st.integers(1, 4), bins=st.integers(2, 6), dtype=float_types)
def test_bins_match_their_reference_ties_included(rng, rows, size, bins, dtype):
    low, high = np.sort(rng.normal(size=(2, size)), axis=0)
    scores = rng.integers(3, size=(rows, size * bins)).astype(dtype)
    actual = arrays.ActionBins(f"uniform:{bins}", low, high)(disguised(rng, scores))
    close(actual, reference.uniform_bins(scores, low, high, bins), 1e-12)


def test_custom_bins():
    bins = arrays.ActionBins("custom:-1,-0.5,1", [0, -2], [1, 6])
    assert bins.values.tolist() == [[0, 0.25, 1], [-2, 0, 6]]
    assert bins([[0, 1, 0], [0, 0, 1]]).tolist() == bins([0, 1, 0, 0, 0, 1]).tolist() == [0.25, 6]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_matrix_action_has_every_combination_within_its_space(dtype):
    space = Box(-0.1, 0.7, (2, 2), dtype)
    scores = np.eye(2)[list(itertools.product(range(2), repeat=4))]
    actions = arrays.ActionBins("uniform:2", space.low, space.high)(scores)
    assert len(np.unique(actions, axis=0)) == 16
    assert all(action in space for action in actions)


@pytest.mark.parametrize(
    "spec",
    [
        "uniform:1",
        "uniform:x",
        "continuous:",
        "custom:-1",
        "custom:0,1",
        "custom:-1,nan,1",
        f"uniform:{10**15}",
    ],
)
def test_bad_specs_are_refused(spec):
    with pytest.raises(ValueError, match="spec"):
        arrays.ActionBins(spec, [0], [1])


@pytest.mark.parametrize(("low", "high"), [([-np.inf], [1]), ([2], [1]), ([0, 0], [1]), ([], [])])
def test_bad_bounds_are_refused_at_construction(low, high):
    with pytest.raises(ValueError, match="low"):
        arrays.ActionBins("uniform:2", low, high)
    with pytest.raises(ValueError, match="low"):
        arrays.ActionRangeNormalizer(low, high)


@pytest.mark.parametrize("scores", [[0, 1, 2], [0, np.nan], 1.0])
def test_bad_scores_are_refused(scores):
    with pytest.raises(ValueError, match="scores must"):
        arrays.ActionBins("uniform:2", [0], [1])(scores)


def test_the_range_normaliser_maps_both_ways_and_clips():
    normalizer = arrays.ActionRangeNormalizer([0, -2, 3], [1, 6, 3])
    actions = normalizer.unnormalize([[-1] * 3, [0] * 3, [1] * 3, [9] * 3])
    assert actions.tolist() == [[0, -2, 3], [0.5, 2, 3], [1, 6, 3], [1, 6, 3]]
    assert normalizer([*actions[:2], [5, 50, 4]]).tolist() == [[-1, -1, 0], [0, 0, 0], [1, 1, 0]]


def test_the_action_normaliser_gives_zero_for_zero_deviation():
    normalizer = arrays.ActionNormalizer([1, 5], [2, 0])
    assert normalizer([[5, 9]]).tolist() == [[2, 0]]
    assert normalizer.unnormalize([2, 0]).tolist() == [5, 5]
    with pytest.raises(ValueError, match=r"actions must have a shape that ends in \(2,\)"):
        normalizer([[1], [2]])


def test_gaussian_noise_is_independent_across_environments_and_time():
    noise = arrays.GaussianNoise(20_000, 2, sigma=[1, 3], mean=5)
    first, second = noise(), noise()
    assert stats.kstest(((first - 5) / [1, 3]).ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_ornstein_uhlenbeck_noise_follows_its_equation_and_resets_per_environment():
    noise = arrays.OrnsteinUhlenbeckNoise(2, 3, sigma=0.3, mean=1, theta=2, dt=0.1, seed=4)
    rng, x = np.random.default_rng(4), np.ones((2, 3))
    for step in range(9):
        x += 2 * (1 - x) * 0.1 + 0.3 * np.sqrt(0.1) * rng.standard_normal((2, 3))
        close(noise(), x)
        if step == 4:
            noise.reset([False, True])
            x[1] = 1
    refused(ValueError, "ended must have shape", lambda: noise.reset([True]), noise)


@for_all(rows=sizes, width=st.integers(1, 6), scale=st.sampled_from([1, 1e4]), dtype=float_types)
def test_softmax_and_sampling_match_their_references(rng, rows, width, scale, dtype):
    logits, mask = (scale * rng.normal(size=(rows, width))).astype(dtype), rng.random((rows, width)) < 0.6
    mask[np.arange(rows), rng.integers(width, size=rows)] = True
    probabilities = arrays.softmax(disguised(rng, logits), mask=disguised(rng, mask))
    close(probabilities, reference.softmax(logits, mask))
    close(arrays.softmax(logits.T, axis=0, mask=mask.T), probabilities.T)
    assert not probabilities[~mask].any()
    chosen = arrays.sample_categorical(np.random.default_rng(1), logits=disguised(rng, logits), mask=mask)
    close(chosen, reference.sample_categorical(np.random.default_rng(1), logits, mask))


def test_sampling_follows_the_allowed_probabilities():
    probabilities = np.tile([0, 0.1, 0.4, 0.2, 0.3, 0], (30_000, 1))
    chosen = arrays.sample_categorical(np.random.default_rng(0), probabilities=probabilities, mask=[1, 1, 0, 1, 1, 1])
    counts = np.bincount(chosen, minlength=6)
    assert not counts[[0, 2, 5]].any()
    assert stats.chisquare(counts[[1, 3, 4]], [5000, 10_000, 15_000]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": [[1, 2], [1, 2]], "mask": [[1, 0], [0, 0]]}, "row 1 has none"),
        ({"logits": [-np.inf, -np.inf]}, "row 0 has none"),
        ({"logits": []}, "row 0 has none"),
        ({"logits": [0, np.nan]}, "logits must be finite"),
        ({"logits": [np.inf, 0]}, "logits must be finite"),
        ({"logits": [0, 1], "mask": [1]}, "mask must have shape"),
        ({"probabilities": [2, -1]}, "must not be negative"),
        ({"probabilities": [1, 0], "mask": [0, 1]}, "sum above 0"),
        ({}, "neither"),
    ],
)
def test_an_impossible_draw_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        arrays.sample_categorical(np.random.default_rng(0), **arguments)


@pytest.mark.filterwarnings("error")
def test_extreme_logits_stay_finite():
    assert arrays.softmax([1e308, -1e308, -np.inf]).tolist() == [1, 0, 0]
    np.testing.assert_allclose(arrays.sigmoid([-1e4, -100, 0, 1e4]), [0, np.exp(-100), 0.5, 1])

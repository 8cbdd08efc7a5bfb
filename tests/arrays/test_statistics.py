from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl.arrays import RewardScaler, RunningStats
from tests.arrays.support import close, disguised, float_types, for_all, refused, shares
from tests.references import arrays as reference


@for_all(
    shape=st.lists(st.integers(1, 4), max_size=2).map(tuple),
    rows=st.integers(1, 30),
    dtype=st.sampled_from(["uint8", "int32", "float16", "float32", "float64"]),
)
def test_any_batching_and_merging_gives_the_moments_of_the_whole(rng, shape, rows, dtype):
    data = (rng.random((rows, *shape)) * 255).astype(dtype)
    updated, merged = RunningStats(shape), RunningStats(shape)
    for part in np.split(data, np.sort(rng.integers(rows, size=3))):
        updated.update(disguised(rng, part))
        worker = RunningStats(shape)
        worker.update(part[None])
        merged.merge(worker)
    mean, var = reference.moments(data)
    for stats in (updated, merged):
        assert stats.count == rows
        close([stats.mean, stats.var, stats.std], [mean, var, np.sqrt(var)], 1e-10)
    close(updated.normalize(disguised(rng, data), clip=1.2), reference.normalize(data, mean, var, 1.2))


@for_all(groups=st.integers(1, 6))
def test_merging_moments_skips_empty_groups(rng, groups):
    counts, means, deviations = rng.integers(1, 9, groups), *rng.random((2, groups, 3))
    stats, junk = RunningStats(3), np.full((1, 3), np.nan)
    stats.merge_moments([0, *counts], np.vstack([junk, means]), np.vstack([junk, deviations]))
    close([stats.mean, stats.var], reference.merge_moments(counts, means, deviations), 1e-12)


@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2]])
def test_a_large_mean_does_not_swamp_the_variance(cuts):
    stats = RunningStats()
    for part in np.split(np.float32([1800, 1800.5, 1801]), cuts):
        stats.update(part)
    close([stats.mean, stats.var], [1800.5, 1 / 6], 1e-14)


def test_uint8_is_widened():
    stats = RunningStats()
    stats.update(np.uint8([0, 255]))
    assert (stats.mean, stats.var) == (127.5, 16256.25)
    close(stats.normalize(np.uint8([0, 255])), [-1, 1])


def test_fresh_statistics_are_neutral_and_constants_normalise_to_zero():
    stats = RunningStats(2)
    stats.update([])
    stats.mean[:] = 9
    close([stats.mean, stats.var, stats.std], [[0, 0], [1, 1], [1, 1]])
    stats.update([[0.1, 1e9]] * 7 + [[np.nan, 0]], valid=[1] * 7 + [0])
    assert stats.normalize([0.1, 1e9]).tolist() == stats.var.tolist() == [0, 0]
    assert stats.count == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.update([[1, 2], [np.nan, 3]]), r"batch must be finite, got nan at index \(1, 0\)"),
        (lambda s: s.update([np.inf, 3]), "batch must be finite"),
        (lambda s: s.update([[1e200, 0], [-1e200, 0]]), "too large"),
        (lambda s: s.update([1, 2, 3, 4]), r"ends in \(2,\)"),
        (lambda s: s.merge(RunningStats(3)), "other must have shape"),
        (lambda s: s.merge_moments([-1], [[0, 0]], [[0, 0]]), "counts must not be negative"),
        (lambda s: s.merge_moments([1], [[0, 0]], [[0, -1]]), "squared_deviations must not be negative"),
        (lambda s: s.normalize([1, 2], clip=-1), "clip must be above 0"),
        (lambda s: s.normalize([1, np.nan]), "x must be finite"),
        (lambda s: RunningStats((2**30, 2**30)), "memory"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    stats = RunningStats(2)
    stats.update([[1, 2], [3, 5]])
    refused(ValueError, message, lambda: call(stats), stats)


def test_threads_lose_no_updates():
    data, stats = np.random.default_rng(0).normal(size=(400, 50, 8)), RunningStats(8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stats.update, data))
    assert stats.count == 20_000
    close([stats.mean, stats.var], reference.moments(data.reshape(-1, 8)), 1e-10)


@for_all(steps=st.integers(1, 12), envs=st.integers(1, 4), gamma=shares, dtype=float_types)
def test_the_reward_scaler_matches_its_reference(rng, steps, envs, gamma, dtype):
    rewards = rng.normal(size=(steps, envs)).astype(dtype)
    terminated, truncated, invalid = rng.random((3, steps, envs)) < 0.2
    invalid[0] = False
    columns = {"rewards": rewards, "terminated": terminated, "truncated": truncated, "valid": ~invalid}
    whole, stepwise = (RewardScaler(envs, gamma=gamma, clip=2) for _ in range(2))
    scaled = whole(**{name: disguised(rng, column) for name, column in columns.items()})
    for step in range(steps):
        stepwise(**{name: column[step] for name, column in columns.items()})
    seen = reference.running_returns(rewards, terminated | truncated, ~invalid, gamma)
    close([whole.stats.var, stepwise.stats.var], [seen.var()] * 2)
    close(scaled, reference.normalize(rewards * ~invalid, 0, seen.var(), 2))


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("placeholder", [False, True], ids=["same step", "next step"])
def test_the_running_return_is_cleared_at_either_ending(ending, placeholder):
    scaler = RewardScaler(1, gamma=0.5)
    for _ in range(2):
        for ended in (False, True):
            scaler([1], **{"terminated": [False], "truncated": [False], ending: [ended]})
        if placeholder:
            assert scaler([77], [False], [False], valid=[False]) == 0
    close([scaler.stats.count, scaler.stats.mean, scaler.stats.var], [4, 1.25, np.var([1, 1.5, 1, 1.5])])


def test_reset_clears_running_returns_only_and_scale_learns_nothing():
    scaler = RewardScaler(1, gamma=1)
    scaler([[1], [2]], [[0], [0]], [[0], [0]])
    scaler.reset()
    close(scaler.scale([4, 99]), [4, 10])
    scaler([2], [0], [0])
    assert (scaler.stats.count, scaler.stats.mean) == (3, 2)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [([0, np.nan], r"rewards must be finite.*\(1,\)"), ([1e300, -1e300], "too large"), ([1], r"\(T, 2\)")],
)
def test_bad_rewards_change_nothing(rewards, message):
    scaler = RewardScaler(2)
    refused(ValueError, message, lambda: scaler(rewards, [0, 0], [0, 0]), scaler)

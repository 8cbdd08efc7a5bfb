import itertools

import numpy as np
import pytest

from fastrl.statistics import improvement, improvement_interval, interval, iqm

RNG = np.random.default_rng(0)
X = RNG.integers(0, 9, (7, 3)) / 10
Y = RNG.integers(0, 7, (4, 3)) / 10


def plain_iqm(scores):
    ordered = sorted(np.ravel(scores))
    dropped = len(ordered) // 4
    return np.mean(ordered[dropped : len(ordered) - dropped])


def plain_improvement(x, y):
    return np.mean([(a > b) + (a == b) / 2 for a in x for b in y])


def every_resample(*columns):
    return itertools.product(*(itertools.product(column, repeat=len(column)) for column in columns))


def test_worked_values():
    assert iqm([0, 1, 2, 3, 10, 100]) == iqm([[0, 100], [10, 1], [2, 3]]) == 4
    assert improvement([1, 2, 4], [0, 2]) == improvement([[1], [2], [4]], [[0], [2]]) == 0.75
    assert interval([[0.1, 0.7, 5]] * 3) == (iqm([[0.1, 0.7, 5]] * 3),) * 2


@pytest.mark.parametrize("runs", range(1, 8))
def test_estimates_follow_their_definitions(runs):
    assert iqm(X[:runs]) == pytest.approx(plain_iqm(X[:runs]))
    assert improvement(X[:runs], Y) == pytest.approx(plain_improvement(X[:runs], Y))


def test_intervals_are_percentiles_of_all_resamples_within_tasks():
    first, second = [0, 1, 5], [2, 3, 9]
    exact = np.quantile([plain_iqm(each) for each in every_resample(first, second)], [0.025, 0.975])
    assert interval({"a": first, "b": second}) == pytest.approx(exact)
    exact = np.quantile([plain_improvement(*each) for each in every_resample(second, first)], [0.2, 0.8])
    assert improvement_interval(second, first, confidence=0.6, resamples=20_000) == pytest.approx(exact)


def test_more_runs_give_a_task_no_more_weight():
    assert iqm({"easy": [1] * 10, "hard": [0] * 2}) == iqm({"easy": [1] * 2, "hard": [0] * 10}) == pytest.approx(0.5)
    assert improvement({"a": [1] * 9, "b": [5]}, {"b": [6, 7], "a": [0]}) == 0.5


def test_only_the_seed_changes_an_interval():
    x, y = np.random.default_rng(1).normal(size=(2, 9, 3))
    before = np.random.get_state()  # noqa: NPY002
    for function, scores in ((interval, [x]), (improvement_interval, [x, y])):
        first, again, other = (function(*scores, resamples=50, seed=seed) for seed in (0, 0, 1))
        assert first == again != other
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iqm([[1, 2], [3, np.nan]]), "run 1 in task 1 of scores is nan"),
        (lambda: improvement([1], {0: [np.inf]}), "run 0 in task 0 of y is inf"),
        (lambda: iqm([]), "no runs"),
        (lambda: iqm({}), "no tasks"),
        (lambda: iqm(3), "expected .runs, tasks."),
        (lambda: iqm({"a": X}), "task 'a' of scores has shape"),
        (lambda: iqm([[1, 2], [3]]), "unequal numbers of runs"),
        (lambda: iqm(["1", "2"]), "array of numbers"),
        (lambda: iqm(np.ma.array([1, 2], mask=[0, 1])), "masked"),
        (lambda: interval([[1, 2, 3]]), "at least 2 runs"),
        (lambda: improvement_interval([1, 2], [3]), "task 0 of y has 1"),
        (lambda: improvement(X, Y[:, :2]), "same tasks"),
        (lambda: interval(X, confidence=95), "such as 0.95"),
        (lambda: interval(X, resamples=10**12), "at most"),
        (lambda: interval(X, seed=None), "seed"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

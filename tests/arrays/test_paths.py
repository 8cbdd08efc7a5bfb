import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl import arrays
from tests.arrays.support import disguised, for_all, sizes
from tests.references import arrays as reference

dtypes = st.sampled_from(["bool", "uint8", "int64", "float32"])
assert_equal = np.testing.assert_equal


@for_all(
    lengths=st.lists(st.integers(0, 5), max_size=6),
    item=st.lists(st.integers(0, 3), max_size=2),
    dtype=dtypes,
)
def test_the_forms_of_a_batch_agree(rng, lengths, item, dtype):
    flat = rng.integers(0, 9, (sum(lengths), *item)).astype(dtype)
    paths = reference.split_paths(flat, lengths)
    padded, valid = arrays.pad_paths(disguised(rng, flat), lengths)
    assert_equal((padded, valid), reference.pad_paths(flat, lengths))
    assert_equal(arrays.split_paths(disguised(rng, flat), lengths), paths)
    assert_equal(arrays.split_padded(disguised(rng, padded), lengths), paths)
    assert_equal(arrays.unpad_paths(disguised(rng, padded), lengths), flat)
    assert_equal(arrays.unpad_paths(disguised(rng, padded), disguised(rng, valid)), flat)


@for_all(steps=sizes, envs=st.integers(0, 3), past=st.integers(0, 4), stride=st.integers(1, 4), dtype=dtypes)
def test_history_windows_match_their_reference(rng, steps, envs, past, stride, dtype):
    x, ends = rng.integers(1, 99, (steps, envs, 2)).astype(dtype), rng.random((steps, envs)) < 0.15
    actual = arrays.history_windows(disguised(rng, x), past, stride=stride, ends=disguised(rng, ends))
    assert_equal(actual, reference.history_windows(x, past, stride, ends))


def test_the_stride_spaces_a_window():
    windows = arrays.history_windows([1, 2, 3, 4, 5], 2, stride=2)
    assert windows.tolist() == [[0, 0, 1], [0, 0, 2], [0, 1, 3], [0, 2, 4], [1, 3, 5]]


def test_splitting_gives_views():
    x = np.arange(12.0).reshape(4, 3)[:, ::2]
    pieces = arrays.split_paths(x, [1, 3]) + arrays.split_padded(x, [1, 2, 1, 2])
    assert all(np.shares_memory(piece, x) for piece in pieces + arrays.split_at_ends(x, x > 4))


def test_cutting_at_end_flags_keeps_unfinished_paths():
    x, ends = [[1, 5], [2, 6], [3, 7]], [[1, 0], [0, 0], [0, 1]]
    assert [path.tolist() for path in arrays.split_at_ends(x, ends)] == [[1], [2, 3], [5, 6, 7]]
    assert [path.tolist() for path in arrays.split_at_ends(x, [0, 1, 0])] == [x[:2], x[2:]]
    assert arrays.path_lengths(ends).tolist() == [1, 2, 3]
    assert arrays.path_lengths([]).tolist() == arrays.split_at_ends([], []) == []


def test_padding_to_a_fixed_length():
    assert_equal(arrays.pad_paths([7, 8, 9], [1, 2], length=3), ([[7, 0, 0], [8, 9, 0]], [[1, 0, 0], [1, 1, 0]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: arrays.split_paths([1, 2, 3], [1, 1]), "add up to the 3 steps given, got 2"),
        (lambda: arrays.split_paths([1, 2, 3], [4, -1]), "lengths must be from 0"),
        (lambda: arrays.pad_paths([1, 2, 3], [2**62] * 4 + [3]), "add up"),
        (lambda: arrays.split_paths([1, 2, 3], [1.5, 1.5]), "lengths must hold integers"),
        (lambda: arrays.pad_paths([1, 2, 3], [3], length=2), "length must be at least 3"),
        (lambda: arrays.pad_paths([1], [1], length=2**50), "memory"),
        (lambda: arrays.unpad_paths([[1, 2]], [3]), "lengths must be from 0 to 2"),
        (lambda: arrays.unpad_paths([[1, 2]], [[True]]), "valid must have shape"),
        (lambda: arrays.split_padded([[1, 2]], [1, 1]), "lengths must have shape"),
        (lambda: arrays.split_at_ends([1, 2], [1]), "starts with that of ends"),
        (lambda: arrays.history_windows([1], 1, stride=0), "stride must be at least 1"),
        (lambda: arrays.history_windows(np.zeros(10**5), 2**31), "memory"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

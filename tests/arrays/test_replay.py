import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from fastrl.arrays import PathBuffer, PrioritizedReplayBuffer, ReplayBuffer, TransitionBuffer
from fastrl.arrays.replay.priorities import Priorities
from tests.arrays.support import close, disguised, for_all, refused, shares
from tests.references.array_replay import Replay

FIELDS = {"image": ((3, 1), "uint8"), "x": ((), "float64"), "flag": ((), "bool"), "y": ((2,), "float16")}
NUMBERS = {"x": ((), "int64")}
counts = st.lists(st.integers(0, 40), min_size=1, max_size=5)


def random_rows(rng, count):
    return {name: rng.integers(0, 200, (count, *shape)).astype(dtype) for name, (shape, dtype) in FIELDS.items()}


def numbered(count, priorities=None, capacity=None, alpha=1):
    buffer = PrioritizedReplayBuffer(capacity or count, NUMBERS, alpha=alpha)
    buffer.add(x=np.arange(count))
    if priorities is not None:
        buffer.update_priorities(np.arange(count), priorities)
    return buffer


@for_all(capacity=st.integers(1, 30), counts=counts)
def test_uniform_replay_matches_its_reference(rng, capacity, counts):
    buffer, model, draws = (
        ReplayBuffer(capacity, FIELDS, seed=7),
        Replay(capacity, FIELDS),
        np.random.default_rng(7),
    )
    for count in [1, *counts]:
        rows = random_rows(rng, count)
        model.add(**rows)
        if count == 1:
            buffer.add_one(**{name: disguised(rng, rows[name][0, ...]) for name in rows})
        else:
            buffer.add(**{name: disguised(rng, rows[name]) for name in rows})
        assert len(buffer) == len(model)
        np.testing.assert_equal(buffer.get(range(len(model))), model.get(np.arange(len(model))))
        np.testing.assert_equal(buffer.sample(count), model.sample(draws, count))


@for_all(capacity=st.sampled_from([1, 3, 8, 9, 64, 65, 600]), counts=counts, alpha=shares, beta=shares)
def test_prioritised_replay_matches_its_reference(rng, capacity, counts, alpha, beta):
    buffer = PrioritizedReplayBuffer(capacity, FIELDS, alpha=alpha, seed=7)
    model, draws = Replay(capacity, FIELDS, alpha), np.random.default_rng(7)
    for count in [1, *counts]:
        rows = random_rows(rng, 5 * count)
        indices = rng.integers(min(capacity, model.added + 5 * count), size=count + 1)
        priorities = rng.exponential(3, count + 1) * (rng.random(count + 1) < 0.8)
        priorities[-1] += 0.1
        for memory in (buffer, model):
            memory.add(**rows)
        buffer.update_priorities(disguised(rng, indices), disguised(rng, priorities))
        model.update_priorities(indices, priorities)
        actual, expected = buffer.sample(20, beta=beta), model.sample_by_priority(draws, 20, beta)
        close(actual.pop("weights"), expected.pop("weights"))
        np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_draws_follow_the_priorities(alpha):
    priorities = np.random.default_rng(0).uniform(0.2, 9, 150)
    # Minibatches of one are independent draws, as the chi-squared test assumes.
    drawn = numbered(150, priorities, 1000, alpha).sample(1, batches=200_000)["x"]
    expected = priorities**alpha / np.sum(priorities**alpha) * drawn.size
    assert stats.chisquare(np.bincount(drawn.ravel()), expected).pvalue > 1e-3


def test_uniform_draws_cover_the_filled_rows_evenly():
    buffer = ReplayBuffer(100, NUMBERS)
    buffer.add(x=np.arange(37))
    drawn = np.bincount(buffer.sample(50_000)["x"])
    assert len(drawn) == 37
    assert stats.chisquare(drawn).pvalue > 1e-3


def test_the_smallest_buffers():
    assert numbered(2).sample(2)["x"].tolist() == [0, 1]
    np.testing.assert_equal(numbered(1).sample(1), {"x": [0], "indices": [0], "weights": [1]})


def tree_of(priorities, capacity):
    table = Priorities(capacity, 1)
    table.update(range(len(priorities)), priorities, capacity)
    return table


@pytest.mark.parametrize(
    ("priorities", "capacity", "masses", "expected"),
    [([1, 1, 1], 3, [0.5, 1.5, 2.5], [0, 1, 2]), ([0] * 9 + [1, 2, 0], 100, [0, 3, 3.1], [9, 10, 10])],
)
def test_a_mass_leads_to_a_filled_slot_of_positive_priority(priorities, capacity, masses, expected):
    found = np.empty(3, np.int64)
    tree_of(priorities, capacity).tree.find(np.float64(masses), found)
    assert found.tolist() == expected


def test_the_total_does_not_drift_and_a_repeated_index_counts_once():
    table = tree_of([1, 1, 1], 100)
    table.update([1], [1e17], 3)
    table.update([1, 2, 1], [5, 1, 1], 3)
    assert table.tree.total == 3


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_samples_are_fresh_contiguous_and_writable(kind):
    buffer = kind(50, FIELDS)
    buffer.add(**random_rows(np.random.default_rng(0), 50))
    first, second = buffer.sample(4, batches=3), buffer.sample(4, batches=3)
    for name, (shape, dtype) in FIELDS.items():
        assert (first[name].shape, first[name].dtype) == ((3, 4, *shape), dtype)
    for name, array in first.items():
        assert array.flags.carray
        assert not np.shares_memory(array, second[name])


def test_many_minibatches_equal_as_many_calls():
    together, apart = (numbered(40, np.arange(40)) for _ in range(2))
    np.testing.assert_equal(together.sample(5, batches=3)["x"], [apart.sample(5)["x"] for _ in range(3)])


ROW = {"image": [[1], [2], [3]], "x": 0.5, "flag": True, "y": [1, 2]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.add_one(**ROW, z=1), "unknown entry 'z'"),
        (lambda b: b.add_one(x=1), "lacks the entry 'image'"),
        (lambda b: b.add(**ROW), r"image must be a batch of shape \(n, 3, 1\)"),
        (lambda b: b.add(**{**{k: [v] for k, v in ROW.items()}, "x": [1, 2]}), r"x must have shape \(1,\)"),
        (lambda b: b.add_one(**{**ROW, "x": np.nan}), "x must be finite"),
        (lambda b: b.add_one(**{**ROW, "y": [1, 1e9]}), "y must be finite as float16"),
        (lambda b: b.add_one(**{**ROW, "image": [[1], [2], [256]]}), "image must fit uint8 exactly, got 256"),
        (lambda b: b.add_one(**{**ROW, "image": [[1], [2], [0.5]]}), "image must fit uint8"),
        (lambda b: b.add_one(**{**ROW, "flag": 2}), "flag must fit bool"),
        (lambda b: b.add_one(**{**ROW, "x": None}), "x must hold real numbers"),
        (lambda b: b.get([2]), "indices must be from 0 to 1"),
        (lambda b: b.sample(-1), "n must be at least 0"),
        (lambda b: b.sample(2**40), "memory"),
        (lambda b: b.sample(1, beta=np.nan), "beta must be finite"),
        (lambda b: b.update_priorities([0, 2], [5, 5]), "indices must be from 0 to 1"),
        (lambda b: b.update_priorities([0, -1], [5, 5]), "indices must be from 0 to 1"),
        (lambda b: b.update_priorities([0.0], [5]), "indices must hold integers"),
        (lambda b: b.update_priorities([0, 1], [5]), "priorities must have shape"),
        (lambda b: b.update_priorities([0, 1], [5, -1]), "priorities must be from 0"),
        (lambda b: b.update_priorities([0, 1], [5, 1e308]), "priorities must be from 0"),
        (lambda b: b.update_priorities([0, 1], [5, np.inf]), "priorities must be finite"),
        (lambda b: b.update_priorities([0, 1], [5, np.nan]), "priorities must be finite"),
        (lambda b: ReplayBuffer(2**45, FIELDS), "memory"),
        (lambda b: ReplayBuffer(0, FIELDS), "capacity must be at least 1"),
        (lambda b: ReplayBuffer(1, {"x": ((), object)}), "bool, integer or float"),
        (lambda b: ReplayBuffer(1, {"x": "float32"}), r"must be \(shape, dtype\)"),
        (lambda b: ReplayBuffer(1, FIELDS).sample(1), "empty"),
        (lambda b: PrioritizedReplayBuffer(1, {"weights": ((), "int8")}), "must not use the name"),
        (lambda b: numbered(2, [0, 0]).sample(1), "every priority is 0"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    buffer = PrioritizedReplayBuffer(4, FIELDS)
    buffer.add(**random_rows(np.random.default_rng(0), 2))
    refused((ValueError, TypeError), message, lambda: call(buffer), buffer)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_finiteness_check_is_exact(dtype):
    buffer, limits = ReplayBuffer(1, {"x": (37, dtype)}), np.finfo(dtype)
    buffer.add_one(x=np.resize([limits.max, limits.min, limits.smallest_subnormal], 37))
    for place, value in [(0, np.nan), (17, np.inf), (36, -np.inf)]:
        with pytest.raises(ValueError, match=rf"at index \({place},\)"):
            buffer.add_one(x=np.where(np.arange(37) == place, value, 0).astype(dtype))


def test_clearing_forgets_rows_and_priorities():
    buffer = numbered(5, [9] * 5)
    buffer.clear()
    buffer.add(x=[])
    buffer.add(x=[42])
    assert set(buffer.sample(9)["x"]) == {42}


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer, TransitionBuffer])
def test_threads_never_see_a_torn_row(kind):
    buffer = kind(64, {"obs": (2000, "int32"), "tag": ((), "int32")})

    def work(thread):
        for tag in range(thread * 200, thread * 200 + 200):
            row = {"obs": np.full((1, 2000), tag, np.int32), "tag": [tag]}
            if kind is TransitionBuffer:
                row |= {"next_obs": row["obs"] + 1, "reward": [0], "terminated": [0], "truncated": [0]}
            buffer.add(**row)
            batch = buffer.sample(16)
            assert (batch["obs"] == batch["tag"][:, None]).all()
            assert (batch.get("next_obs", batch["obs"] + 1) == batch["obs"] + 1).all()
            if "indices" in batch:
                buffer.update_priorities(batch["indices"], batch["tag"] + 1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert buffer.state_dict()["content"]["added"] == 800


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_memory_is_within_a_tenth_of_the_payload(kind):
    tracemalloc.start()
    buffer = kind(100_000, {"row": (42, "float32")})
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 <= used / (buffer.capacity * 168) < 1.1


def test_a_path_buffer_keeps_copies_of_the_newest_whole_paths():
    buffer = PathBuffer(3, NUMBERS)
    for length in range(1, 6):
        steps = np.full(length, length)
        buffer.add(x=steps)
        steps[:] = 0
    buffer.sample(1)[0]["x"][:] = 0
    assert {tuple(path["x"]) for path in buffer.sample(60)} == {(3,) * 3, (4,) * 4, (5,) * 5}
    refused(ValueError, "at least one step", lambda: buffer.add(x=[]), buffer)
    refused(ValueError, "memory", lambda: buffer.sample(2**50), buffer)

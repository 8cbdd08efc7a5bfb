"""Buffers with `frames` give what those without give, from each distinct plane held once."""

import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl import arrays
from fastrl._base import checks
from fastrl.arrays.replay import pool
from fastrl.arrays.replay.stacks import likely_stack
from tests.arrays.support import close, disguised, for_all, refused
from tests.references.array_replay import distinct_frames, joined_planes, n_step_transitions, stacked_steps

ODD_FLOATS = np.float32([-0.0, 0.5, -1, 256, 255.00002, 2**23, 2**23 + 7, -(2**23), 3e38, 1e-45])


@pytest.fixture(autouse=True, scope="module")
def _pools_free_and_grow_all_the_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_LEAST_SLACK_BYTES", 0)
        yield


def buffer_for(steps, capacity, frames, **options):
    fields = {"obs": (steps["obs"].shape[2:], steps["obs"].dtype), "action": ((), "int64")}
    return arrays.TransitionBuffer(capacity, fields, num_envs=steps["obs"].shape[1], frames=frames, **options)


def between(steps, start, stop):
    return {name: array[start:stop] for name, array in steps.items()}


def flattened(steps, axes):
    return steps | {name: steps[name].reshape(*steps[name].shape[:axes], -1) for name in ("obs", "next_obs")}


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@for_all(
    capacity=st.integers(1, 50),
    envs=st.integers(1, 3),
    n_step=st.integers(1, 3),
    frame_shape=st.sampled_from([(5, 7), (17, 19), (4, 5, 3), (3, 4, 5)]),
    count=st.integers(1, 6),
    axis=st.integers(-3, 2),
    dtype=st.sampled_from(["uint8", "float32"]),
)
def test_stacks_match_a_full_record(rng, capacity, envs, n_step, frame_shape, count, axis, dtype):
    steps = stacked_steps(rng, 24, envs, frame_shape, count, axis, padding=rng.choice(["zero", "first"]))
    steps["valid"] = rng.random((24, envs)) < 0.9
    for name in ("obs", "next_obs"):  # Some only look like stacks, by one value.
        steps[name] = steps[name].astype(dtype)
        steps[name].flat[rng.integers(steps[name].size, size=8)] = (
            rng.choice(ODD_FLOATS[1:], 8) if dtype[0] == "f" else 7
        )
    buffer, start = buffer_for(steps, capacity, {"obs": axis}, n_step=n_step), 0
    for stop in [*np.sort(rng.integers(1, 24, size=7)), 24]:
        buffer.add(**{name: disguised(rng, array) for name, array in between(steps, start, stop).items()})
        start = stop
        times, columns = np.nonzero(steps["valid"][:stop])
        kept = np.arange(len(times))[-capacity:]
        actual = buffer.get(kept % capacity)
        expected = n_step_transitions(between(flattened(steps, 2), 0, stop), times[kept], columns[kept], n_step, 0.99)
        for name in ("obs", "next_obs"):
            assert_same_bits(actual[name], expected[name].reshape(len(kept), *steps["obs"].shape[2:]))
        for name in ("action", "reward", "discount"):
            close(actual[name], expected[name])
        if rng.random() < 0.3:
            buffer = pickle.loads(pickle.dumps(buffer))


@for_all(capacity=st.sampled_from([1, 9]), depth=st.integers(1, 13), gap=st.integers(0, 3))
def test_several_images_among_floats_come_back_bit_for_bit(rng, capacity, depth, gap):
    second = 6 * depth + 2 * gap
    rows = rng.integers(256, size=(12, second + 12 + gap)).astype(np.float32)
    rows.flat[rng.integers(rows.size, size=20)] = rng.choice(ODD_FLOATS, 20)
    frames = {"x": [(gap, (2, 3, depth), -1), (second, (3, 4), 0)]}
    buffer = arrays.PrioritizedReplayBuffer(capacity, {"n": ((), "i1"), "x": (rows.shape[1], "f4")}, frames=frames)
    for n, row in enumerate(rows):
        buffer.add_one(n=n, x=row)
    for each in (buffer, copy.deepcopy(buffer)):
        drawn = each.sample(5, batches=4)
        assert_same_bits(drawn["x"], rows[drawn["n"]])


def test_planes_with_equal_hashes_stay_apart():
    """Among this many, some 20 pairs share a hash of 32 bits."""
    rows = np.random.default_rng(0).integers(256, size=(100_000, 4, 8), dtype=np.uint8)
    buffer = arrays.ReplayBuffer(None, {"x": ((4, 8), "uint8")}, frames={"x": 0})
    for part in np.split(rows, [1000, 1001]):  # It grows on the way.
        buffer.add(x=part)
    assert_same_bits(buffer.get(np.arange(len(rows)))["x"], rows)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("padding", ["zero", "first"])
def test_a_state_holds_each_frame_once_as_bytes(padding, dtype):
    steps = stacked_steps(np.random.default_rng(0), 60, 2, (6, 6), 4, 2, padding=padding)
    buffer = buffer_for(steps | {"obs": steps["obs"].astype(dtype)}, 40, {"obs": -1})
    for time in range(60):
        buffer.add(**between(steps, time, time + 1))
    content = buffer.state_dict()["content"]
    (planes,) = content["frames"]["obs"]
    stacks = np.concatenate([steps["obs"][-20:], steps["next_obs"][-20:]]).reshape(-1, 6, 6, 4)
    assert sorted(planes["bytes"].tolist()) == distinct_frames(stacks, 2).tolist()
    assert not planes["floats"].size
    images = joined_planes(planes["bytes"], content["rows"]["obs"].view(np.int32))
    assert_same_bits(images.reshape(20, 2, 6, 6, 4), steps["obs"][-20:])


@pytest.mark.parametrize(("frame_shape", "axis"), [((84, 84), 0), ((84, 84), 2), ((48, 49, 3), 0), ((48, 49, 3), 2)])
def test_memory_stays_at_one_frame_a_step(frame_shape, axis):
    steps = stacked_steps(np.random.default_rng(0), 350, 2, frame_shape, 4, axis, end_rate=0.01)
    tracemalloc.start()
    buffer = buffer_for(steps, 400, {"obs": axis})
    for time in range(0, 350, 2):
        buffer.add(**between(steps, time, time + 2))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 <= held / (400 * 7056) < 1.15


SMALL = stacked_steps(np.random.default_rng(0), 30, 2, (2, 3), 3, 0)
SMALL |= {name: SMALL[name] / np.float32(1 + (SMALL[name] > 240)) for name in ("obs", "next_obs")}  # Some are halves.


def used(frames, steps=20):
    buffer = buffer_for(SMALL, 23, frames, n_step=2, alpha=0.5)
    for time in range(steps):
        buffer.add(**between(SMALL, time, time + 1))
    return buffer


@pytest.mark.parametrize("stored_frames", [{"obs": 0}, None])
def test_a_restored_buffer_goes_on_exactly_also_from_whole_images(stored_frames):
    unbroken, restored, plain = used({"obs": 0}), used({"obs": 0}, 3), used(None)
    state = used(stored_frames).state_dict()
    expected = copy.deepcopy(state)
    restored.load_state_dict(state)
    np.testing.assert_equal(state, expected)
    for buffer in (unbroken, restored, plain):
        buffer.add(**between(SMALL, 20, 24))
    np.testing.assert_equal(restored.state_dict(), unbroken.state_dict())
    np.testing.assert_equal(restored.sample(30), plain.sample(30))
    restored.clear()
    np.testing.assert_equal(restored.state_dict()["content"], used({"obs": 0}, 0).state_dict()["content"])


def test_a_stored_file_still_loads():
    """It holds the stacks of frames t and t + 1, for t from 0 to 2. Frame t is four times t / 2."""
    stored = arrays.TransitionBuffer.load(Path(__file__).parent / "fixtures" / "TransitionBuffer-frames-format2.h5")
    rows = stored.get([0, 1, 2])
    assert rows["obs"].tolist() == [[[t / 2] * 4, [(t + 1) / 2] * 4] for t in range(3)]
    assert rows["next_obs"][2].tolist() == [[1.5] * 4, [2] * 4]


def planes_of(content):
    return content["frames"]["obs"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content.pop("frames"), "lacks the entry 'frames'"),
        (lambda content: content.update(frames=None), "obs must be a batch of shape"),
        (lambda content: content.update(finals=3), "finals must be a dict"),
        (lambda content: content["finals"].clear(), "lacks the entry 'next_obs'"),
        (lambda content: content["frames"].update(obs=[]), "each of 1 images"),
        (lambda content: planes_of(content).pop("floats"), "lacks the entry 'floats'"),
        (lambda content: planes_of(content).update(bytes=planes_of(content)["bytes"][:-1]), "numbers of frames"),
        (lambda content: planes_of(content).update(floats=planes_of(content)["floats"][:-1]), "numbers of frames"),
        (lambda content: planes_of(content).update(bytes=planes_of(content)["bytes"][:, 1:]), "frames must be a batch"),
        (lambda content: planes_of(content)["floats"].fill(np.inf), "frames must be finite"),
        (lambda content: content["rows"]["obs"].fill(127), "numbers of frames"),
        (lambda content: content["finals"]["next_obs"].fill(128), "numbers of frames"),
        (lambda content: content["rows"].update(obs=content["rows"]["obs"][1:]), "obs must have shape"),
    ],
)
def test_a_damaged_state_is_refused_whole(damage, message):
    state, buffer = used({"obs": 0}).state_dict(), used({"obs": 0}, 3)
    damage(state["content"])
    refused((ValueError, TypeError), message, lambda: buffer.load_state_dict(state), buffer)


def test_a_state_cannot_bring_floats_that_the_field_would_refuse():
    frames = {"x": [(0, (2, 2), 0)]}
    floats, whole = (arrays.ReplayBuffer(2, {"x": (5, dtype)}, frames=frames) for dtype in ("float32", "uint8"))
    for buffer in (floats, whole):
        buffer.add_one(x=np.ones(5))
    state = floats.state_dict()
    state["content"]["rows"]["x"][:, -4:] = 255
    refused(ValueError, "rows must be finite", lambda: floats.load_state_dict(state), floats)
    state = whole.state_dict()
    state["content"]["rows"]["x"][:, :4] = 255
    state["content"]["frames"]["x"][0]["floats"] = np.ones((1, 2), np.float32)
    refused(ValueError, "numbers of frames", lambda: whole.load_state_dict(state), whole)


def test_a_state_with_other_frames_is_refused():
    buffer = used({"obs": 1}, 3)
    refused(
        ValueError,
        "frames must be this memory's",
        lambda: buffer.load_state_dict(used({"obs": 0}).state_dict()),
        buffer,
    )


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (["x"], "dict of field name: axis"),
        ({"xs": 0}, "did you mean 'x'"),
        ({"x": 3}, "axis in frames.* at most 2"),
        ({"x": True}, "must be an integer"),
        ({"x": (0, 1)}, r"list of \(start, shape, axis\)"),
        ({"x": [(1, (2, 3, 4), 0)]}, "within the field's 24 values"),
        ({"x": [(0, (2, 3), 0), (5, (2, 3), 0)]}, "follow each other"),
        ({"flat": 0}, "at least 2 axes"),
        ({"wide": 0}, "uint8 or float32, got float64"),
    ],
)
def test_bad_frames_are_named(frames, message):
    with pytest.raises((ValueError, TypeError), match=message):
        arrays.ReplayBuffer(1, {"x": ((2, 3, 4), "u1"), "flat": (9, "u1"), "wide": ((2, 2), "f8")}, frames=frames)


def test_channels_that_are_no_stack_are_warned_of_early_and_refused_when_memory_is_full(monkeypatch):
    monkeypatch.setattr(checks, "memory_limit", lambda: 2**26)
    rng = np.random.default_rng(0)
    buffer = arrays.ReplayBuffer(9000, {"x": ((4, 4096), "uint8")}, frames={"x": 0})

    def add():
        buffer.add(x=rng.integers(2**63, size=(500, 4, 512)).view(np.uint8))

    add()
    add()
    with pytest.warns(UserWarning, match="take 16,512 bytes each, so a full buffer of 9,000 steps needs 141 MiB"):
        add()
    with pytest.raises(ValueError, match="frames in the buffer needs 64 MiB"):
        [add() for _ in range(7)]
    assert len(buffer) == 4000


@pytest.mark.parametrize(
    ("shape", "frame_size"),
    [
        *((shape, 7056) for shape in [(84, 84), (4, 84, 84), (84, 84, 4), (1, 84, 84), (4, 7056)]),
        *((shape, 3 * 7056) for shape in [(4, 84, 84, 3), (4, 3, 84, 84), (84, 84, 4, 3)]),
        *((shape, 64) for shape in [(8, 8, 20), (20, 8, 8)]),
        *((shape, 33_600) for shape in [(210, 160, 3), (4, 210, 160)]),
    ],
)
def test_frames_are_found_by_the_shape(shape, frame_size):
    assert likely_stack(0, shape).frame_size == frame_size

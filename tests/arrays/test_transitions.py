import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl.arrays import TransitionBuffer
from tests.arrays.support import close, disguised, for_all, refused, shares
from tests.references.array_replay import n_step_transitions, random_steps


def counting(rewards, capacity=9, **last_step):
    """One environment whose observation counts its steps."""
    buffer = TransitionBuffer(capacity, {"obs": ((), "int64")}, n_step=3, gamma=0.5)
    for t, reward in enumerate(rewards):
        step = {"obs": t, "next_obs": t + 1, "reward": reward, "terminated": False, "truncated": False}
        buffer.add(**(step | last_step if t == len(rewards) - 1 else step))
    return buffer


@for_all(
    capacity=st.integers(1, 60),
    envs=st.integers(1, 4),
    n_step=st.integers(1, 5),
    gamma=shares,
    dtype=st.sampled_from(["uint8", "float32"]),
    alpha=st.sampled_from([None, 0.5]),
)
def test_transitions_match_a_full_record(rng, capacity, envs, n_step, gamma, dtype, alpha):
    steps = random_steps(rng, 30, envs, end_rate=0.08, dtype=dtype)
    steps["valid"] = rng.random((30, envs)) < 0.9
    steps["obs"][rng.random((30, envs)) < 0.05] = 0  # Resets that no flag announces.
    fields = {"action": ((), "int64"), "obs": (2, dtype)}
    options = {"num_envs": envs, "n_step": n_step, "gamma": gamma, "alpha": alpha}
    buffer, start = TransitionBuffer(capacity, fields, **options), 0
    for stop in [*np.sort(rng.integers(30, size=5)), 30]:
        buffer.add(**{name: disguised(rng, array[start:stop]) for name, array in steps.items()})
        start, so_far = stop, {name: array[:stop] for name, array in steps.items()}
        times, columns = np.nonzero(so_far["valid"])
        kept = np.arange(len(times))[-capacity:]
        assert len(buffer) == len(kept)
        actual = buffer.get(kept % capacity)
        expected = n_step_transitions(so_far, times[kept], columns[kept], n_step, gamma)
        assert actual.keys() == expected.keys()
        for name in expected:
            close(actual[name], expected[name])
        if rng.random() < 0.3:
            state, buffer = buffer.state_dict(), TransitionBuffer(capacity, fields, **options)
            buffer.load_state_dict(state)


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_a_window_stops_at_an_ending_and_keeps_the_true_last_observation(ending, discount):
    buffer = counting([1, 2], next_obs=7, **{ending: True})
    buffer.add(obs=0, next_obs=1, reward=100, terminated=False, truncated=False)
    assert buffer.get(0) == {"obs": 0, "next_obs": 7, "reward": 2, "discount": discount}


def test_a_window_never_crosses_the_write_position():
    assert counting([1, 2, 3, 4, 5, 6], 4).get(0) == {"obs": 4, "next_obs": 6, "reward": 8, "discount": 0.25}


@pytest.mark.parametrize(("by_hand", "reward"), [(False, 51), (True, 1)])
def test_episodes_can_be_ended_by_hand(by_hand, reward):
    buffer = counting([1])
    if by_hand:
        buffer.end_episodes()
    buffer.add(obs=1, next_obs=2, reward=100, terminated=False, truncated=False)
    assert buffer.get(0)["reward"] == reward


def test_placeholder_rows_are_left_out_whatever_they_hold():
    buffer = TransitionBuffer(9, {"obs": ((), "uint8")})
    obs, ends = np.array([[0, 1, np.nan, 0, 1], [0, 1, 0, 0, 1]])[..., None]
    buffer.add(obs=obs, next_obs=obs + 1, reward=obs, terminated=ends, truncated=0 * ends, valid=obs >= 0)
    stored = buffer.get(range(len(buffer)))
    assert list(zip(stored["obs"], stored["next_obs"], strict=True)) == [(0, 1), (1, 2), (0, 1), (1, 2)]


def test_several_fields_describe_the_state_and_priorities_steer_sampling():
    fields = {"obs": ((), "int8"), "mask": (2, "bool")}
    buffer = TransitionBuffer(9, fields, with_next=["mask", "obs"], n_step=2, gamma=1, alpha=1)
    masks = [[1, 0], [0, 1], [1, 1], [0, 0]]
    for t in range(3):
        buffer.add(obs=t, next_obs=t + 1, mask=masks[t], next_mask=masks[t + 1], reward=1, terminated=0, truncated=0)
    buffer.update_priorities([0, 1, 2], [4, 0, 0])
    batch = {name: array[1, 2].tolist() for name, array in buffer.sample(3, batches=2).items()}
    first, last = {"obs": 0, "mask": [1, 0]}, {"next_obs": 2, "next_mask": [1, 1]}
    assert batch == {**first, **last, "reward": 2, "discount": 1, "indices": 0, "weights": 1}


def test_images_are_stored_once():
    steps = random_steps(np.random.default_rng(0), 1000, 4, 1024, 0.005, np.uint8)
    tracemalloc.start()
    buffer = TransitionBuffer(2000, {"obs": (1024, "uint8"), "action": ((), "int64")}, num_envs=4)
    for _ in range(5):
        buffer.add(**steps)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 <= used / (2000 * 1024) < 1.1
    assert buffer.sample(1)["next_obs"].dtype == np.uint8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_obs": [[0, 0], [0, np.nan]]}, r"next_obs must be finite, got nan at index \(1, 1\)"),
        ({"reward": [0, np.inf]}, "reward must be finite"),
        ({"reward": [0, 0, 0]}, r"reward must have shape \(T, 2\)"),
        ({"reward": 0}, r"reward must have shape \(T, 2\)"),
        ({"truncated": [0, 3]}, "truncated must fit bool"),
        ({"valid": [1]}, "valid must have shape"),
        ({"rewards": [0, 0]}, "did you mean 'reward'"),
    ],
)
def test_a_bad_step_changes_nothing(change, message):
    step = {name: array[0] for name, array in random_steps(np.random.default_rng(0), 1, 2).items()}
    buffer = TransitionBuffer(3, {"obs": (2, "float32"), "action": ((), "int64")}, num_envs=2)
    buffer.add(**step)
    refused(ValueError, message, lambda: buffer.add(**step | change), buffer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TransitionBuffer(1, {"state": ((), "int8")}), "with_next field 'obs'"),
        (lambda: TransitionBuffer(1, {"obs": ((), "int8"), "next_obs": ((), "int8")}), "must not use"),
        (lambda: TransitionBuffer(10**9, {"obs": ((84, 84), "uint8")}), "memory"),
        (lambda: counting([1]).update_priorities([0], [1]), "alpha"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import collections
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.arrays.replay.hindsight import LONGEST_WAIT, Goals, HindsightBuffer, Verdict
from tests.references.hindsight import outcomes

FAR = 99


def new_buffer(capacity=None, ends=False, dtype=np.float32, **changes):
    """An observation is (a number for the step, the achieved goal, the desired goal)."""

    def judge(achieved, desired, info):
        reached = (achieved == desired).all(axis=1)
        return Verdict(reached - 1.0, reached & ends)

    usual = {"strategy": "future", "share": 1, "num_envs": 1, "n_step": 1, "gamma": 0.5, "alpha": None, "seed": 0}
    fields = {"obs": ((3,), dtype), "action": ((), np.int32)}
    return HindsightBuffer(
        capacity, fields, Goals(slice(1, 2), slice(2, 3), 0, judge), with_next=["obs"], **usual | changes
    )


def walk(buffer, places, ends=True):
    """One episode through those places."""
    rows = np.array([[0, place, FAR] for place in places])[:, None]
    last = (np.arange(len(rows) - 1) == len(rows) - 2)[:, None]
    steps = {"action": rows[:-1, :, 1], "reward": last * 0 - 1, "terminated": last & False, "truncated": last & ends}
    buffer.add(obs=rows[:-1], next_obs=rows[1:], **steps)


def shares(buffer, start):
    """Of each (goal, reward) among the drawn steps that began there."""
    drawn = buffer.sample(30_000)
    assert (drawn["obs"][:, 2] == drawn["next_obs"][:, 2]).all()
    own = drawn["obs"][:, 1] == start
    counts = collections.Counter(zip(drawn["obs"][own, 2].tolist(), drawn["reward"][own].tolist(), strict=True))
    return pytest.approx({pair: count / own.sum() for pair, count in counts.items()}, abs=0.02)


def test_the_worked_values():
    walk(future := new_buffer(), [0, 1, 2, 3])
    assert shares(future, 1) == {(2, 0): 0.5, (3, -1): 0.5}
    assert shares(future, 2) == {(3, 0): 1}
    walk(final := new_buffer(strategy="final"), [0, 1, 2, 3])
    assert shares(final, 1) == {(3, -1): 1}
    walk(mixed := new_buffer(share=0.8), [0, 1, 2, 3])
    assert shares(mixed, 2) == {(3, 0): 0.8, (FAR, -1): 0.2}


def test_steps_wait_for_their_episode_to_end():
    walk(buffer := new_buffer(), [0, 1])
    walk(buffer, [10, 11, 12], ends=False)
    assert len(buffer) == 1
    assert set(buffer.sample(100)["action"]) == {0}
    walk(buffer, [12, 13])
    assert shares(buffer, 11) == {(12, 0): 0.5, (13, -1): 0.5}


@pytest.mark.parametrize("cut", [HindsightBuffer.end_episodes, lambda buffer: walk(buffer, [7, 8]), lambda _: None])
def test_an_episode_that_cannot_go_on_or_is_needed_at_once_is_kept_as_truncated(cut):
    walk(buffer := new_buffer(), [0, 1, 2], ends=False)
    cut(buffer)
    assert shares(buffer, 1) == {(2, 0): 1}
    assert (buffer.sample(100)["discount"] == 0.5).all()


def test_an_endless_episode_is_stored_in_pieces():
    walk(buffer := new_buffer(), range(100, 100 + LONGEST_WAIT), ends=False)
    assert len(buffer) == 0
    walk(buffer, [99 + LONGEST_WAIT, 0], ends=False)
    assert len(buffer) == LONGEST_WAIT


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999),
    capacity=st.sampled_from([None, 3, 17]),
    n_step=st.integers(1, 4),
    ends=st.booleans(),
    dtype=st.sampled_from([np.float32, np.uint8]),
    alpha=st.sampled_from([None, 0.5]),
)
def test_against_the_reference(seed, capacity, n_step, ends, dtype, alpha):
    rng = np.random.default_rng(seed)
    arguments = {"num_envs": 3, "n_step": n_step, "share": 0.7, "alpha": alpha}
    buffer = new_buffer(capacity, ends, dtype, **arguments)
    episodes, where = [[], [], []], {}
    observations = np.array([[0, 0, 3]] * 3)

    def judge(step, goal):
        reached = step["next_obs"][1] == goal
        return reached - 1 - step["cost"], step["falls"] or (ends and reached)

    for time in range(30):
        valid, steps = rng.random(3) < 0.9, []
        for env, episode in enumerate(episodes):
            step = {"obs": observations[env].copy(), "action": len(where), "cost": rng.integers(2) / 4}
            step["next_obs"] = np.array([time, rng.integers(4), 3])
            step["falls"] = rng.random() < 0.1 and step["next_obs"][1] != 3
            step["reward"], step["terminated"] = judge(step, 3)
            step["truncated"] = rng.random() < 0.1
            steps.append(step)
            if valid[env]:
                where[step["action"]] = episode, len(episode)
                episode.append(step)
                observations[env] = step["next_obs"]
                episodes[env] = [] if step["terminated"] or step["truncated"] else episode
        names = "obs", "next_obs", "action", "reward", "terminated", "truncated"
        with warnings.catch_warnings(action="ignore"):
            buffer.add(valid=valid[None], **{name: np.array([[step[name] for step in steps]]) for name in names})
        if time == 20:
            state, buffer = buffer.state_dict(), new_buffer(capacity, ends, dtype, **arguments)
            buffer.load_state_dict(state)
    buffer.end_episodes()
    assert len(buffer) == min(len(where), capacity or 999)

    drawn = buffer.sample(20, batches=3)
    for at in np.ndindex(3, 20):
        episode, t = where[drawn["action"][at]]
        goal = drawn["obs"][at][2]
        assert goal in (3, *(step["next_obs"][1] for step in episode[t:]))
        reward, discount, last = outcomes(episode, t, goal, judge, n_step, 0.5)
        assert (drawn["reward"][at], drawn["discount"][at]) == (reward, discount)
        assert drawn["obs"][at].tolist() == [*episode[t]["obs"][:2], goal]
        assert drawn["next_obs"][at].tolist() == [*episode[last]["next_obs"][:2], goal]


def test_priorities_choose_the_step_and_an_unlimited_buffer_grows():
    buffer = new_buffer(alpha=1)
    for first in range(100, 3100, 3):
        walk(buffer, range(first, first + 4))
    buffer.update_priorities(np.arange(3000), np.arange(3000) == 2500)
    assert set(buffer.sample(50)["indices"]) == {2500}
    assert shares(buffer, 2600) == {(2601, 0): 0.5, (2602, -1): 0.5}


@pytest.mark.parametrize("left", [[2, 1, 1], [-5, 1, 0], [2**31 - 1, 1, 0]])
def test_a_damaged_state_is_refused(left):
    walk(buffer := new_buffer(), [0, 1, 2, 3])
    state = buffer.state_dict()
    state["content"]["rows"]["left"][:] = left
    with pytest.raises(ValueError, match="count down the steps"):
        buffer.load_state_dict(state)

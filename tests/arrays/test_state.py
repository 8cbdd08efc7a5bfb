"""Every stateful object resumes exactly, and no state or file can corrupt one."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastrl import arrays
from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import read_tree, write_tree
from tests.arrays.support import refused
from tests.references.array_replay import random_steps

FIELDS = {"obs": (2, "float32"), "action": ((), "int64")}
STORED = ["ReplayBuffer", "PrioritizedReplayBuffer", "TransitionBuffer", "PathBuffer"]
MAKERS = {
    "ReplayBuffer": lambda: arrays.ReplayBuffer(7, FIELDS),
    "PrioritizedReplayBuffer": lambda: arrays.PrioritizedReplayBuffer(7, FIELDS),
    "TransitionBuffer": lambda: arrays.TransitionBuffer(23, FIELDS, num_envs=2, n_step=3, alpha=0.5),
    "PathBuffer": lambda: arrays.PathBuffer(2, FIELDS),
    "RunningStats": lambda: arrays.RunningStats(2),
    "RewardScaler": lambda: arrays.RewardScaler(2),
    "RewardHandler": lambda: arrays.RewardHandler({"a": arrays.RewardStream(final_scale=9)}, normalize_rewards=True),
    "GaussianNoise": lambda: arrays.GaussianNoise(2, 3),
    "OrnsteinUhlenbeckNoise": lambda: arrays.OrnsteinUhlenbeckNoise(2, 3),
}
ROLLOUT = random_steps(np.random.default_rng(0), 30, 2)


def use(thing, turn):
    """Feed it the next three steps, and return something that depends on all of its state."""
    steps = {name: array[3 * turn : 3 * turn + 3] for name, array in ROLLOUT.items()}
    match thing:
        case arrays.RunningStats():
            thing.update(steps["obs"])
            return thing.normalize(steps["obs"])
        case arrays.RewardScaler():
            return thing(steps["reward"], steps["terminated"], steps["truncated"])
        case arrays.RewardHandler():
            return thing.merge(steps["reward"], {"a": steps["action"]})
        case arrays.GaussianNoise() | arrays.OrnsteinUhlenbeckNoise():
            return thing()
        case arrays.TransitionBuffer():
            thing.add(**steps)
        case _:
            thing.add(obs=steps["obs"][:, 0], action=steps["action"][:, 0])
    batch = thing.sample(6)
    if "indices" in batch:
        thing.update_priorities(batch["indices"], 1 + abs(batch["obs"][:, 0]))
    return batch


def used(kind, turns=5):
    thing = MAKERS[kind]()
    for turn in range(turns):
        use(thing, turn)
    return thing


@pytest.mark.parametrize("turns", [0, 1, 5])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_restored_object_continues_exactly(kind, turns, tmp_path):
    original, restored = used(kind, turns), used(kind, 2)
    write_tree(tmp_path / "state.h5", "test", original.state_dict())
    restored.load_state_dict(read_tree(tmp_path / "state.h5", ["test"]))
    twins = [restored, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    if kind in STORED:
        original.save(tmp_path / "saved.h5")
        twins.append(type(original).load(tmp_path / "saved.h5"))
    for turn in range(turns, 10):
        np.testing.assert_equal([use(twin, turn) for twin in twins], [use(original, turn)] * len(twins))


def entries(tree):
    for key, value in list(tree.items()):
        yield tree, key
        if isinstance(value, dict):
            yield from entries(value)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_state_shares_no_memory_with_its_object(kind):
    thing = used(kind)
    state, expected = thing.state_dict(), copy.deepcopy(thing.state_dict())
    restored = MAKERS[kind]()
    restored.load_state_dict(state)
    for parent, key in entries(state):
        if isinstance(parent[key], np.ndarray):
            parent[key][...] = 1
    np.testing.assert_equal([thing.state_dict(), restored.state_dict()], [expected] * 2)


def damaged_forms(value):
    yield from (None, "text", -1, 0, 2**70, np.nan, {}, [], np.zeros((2, 2)))
    if isinstance(value, np.ndarray) and value.ndim:
        yield from (
            value[1:],
            value[::-1],
            *(np.full(value.shape, fill) for fill in (0, -1, 5, 2**40, np.nan)),
        )


@pytest.mark.parametrize("kind", MAKERS)
def test_a_damaged_state_is_refused_whole_or_is_safe_to_use(kind):
    state, refusals = used(kind).state_dict(), 0
    for parent, key in entries(state):
        intact = parent[key]
        for parent[key] in damaged_forms(intact):
            thing = used(kind, 1)
            before = thing.state_dict()
            try:
                thing.load_state_dict(state)
            except (ValueError, TypeError):
                refusals += 1
                np.testing.assert_equal(thing.state_dict(), before)
            else:
                for turn in range(5, 10):
                    use(thing, turn)
        parent[key] = intact
    assert refusals >= 9 * len(state) - 3


def test_links_that_would_loop_are_refused():
    buffer = used("TransitionBuffer")
    state = buffer.state_dict()
    links = state["content"]["links"]
    links[np.argmax(links)] = np.argmax(links)
    refused(ValueError, "newer row", lambda: buffer.load_state_dict(state), buffer)


def test_a_state_of_other_settings_is_refused():
    buffer, state = arrays.ReplayBuffer(8, FIELDS), used("ReplayBuffer").state_dict()
    refused(ValueError, "capacity must be this memory's 8, got 7", lambda: buffer.load_state_dict(state), buffer)


@pytest.mark.parametrize("kind", STORED)
def test_format_1_files_still_load(kind):
    """Each holds three steps with observations (t, -t) and actions 10 + t, after settings as in MAKERS."""
    loaded = getattr(arrays, kind).load(Path(__file__).parent / "fixtures" / f"{kind}-format1.h5")
    assert loaded.state_dict()["settings"] == MAKERS[kind]().state_dict()["settings"]
    rows = loaded.sample(1)[0] if kind == "PathBuffer" else loaded.get([0, 1, 2])
    assert (rows["obs"].tolist(), rows["action"].tolist()) == ([[0, 0], [1, -1], [2, -2]], [10, 11, 12])
    if kind == "TransitionBuffer":
        assert rows["next_obs"].tolist() == [[3, -3]] * 3
        np.testing.assert_allclose(rows["discount"], [0.99**3, 0.99**2, 0.99], rtol=1e-6)
    if kind == "PrioritizedReplayBuffer":
        assert set(loaded.sample(20)["indices"]) == {0, 2}


def test_bad_files_are_refused(tmp_path):
    path, buffer = tmp_path / "replay.h5", used("ReplayBuffer")
    buffer.save(path)
    with pytest.raises(FileFormatError, match="its kind is 'ReplayBuffer'"):
        arrays.PathBuffer.load(path)
    for content in (path.read_bytes()[:-100], pickle.dumps(buffer)):
        path.write_bytes(content)
        with pytest.raises(FileFormatError, match="cut off, damaged or not a fastrl file"):
            arrays.ReplayBuffer.load(path)
    state = buffer.state_dict()
    state["settings"]["capacity"] = 2**50
    write_tree(path, "ReplayBuffer", state)
    with pytest.raises(FileFormatError, match="memory"):
        arrays.ReplayBuffer.load(path)


def test_the_array_api_loads_no_heavy_library():
    program = "import sys, fastrl.arrays; print({'tensorflow', 'numba', 'h5py', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"

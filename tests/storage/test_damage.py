"""Damaged, foreign and hostile files."""

import contextlib
import errno
import os
import pickle
import stat

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from tests.training.support import iterate, small_es

WEIGHTS = "policy/weights"


@pytest.fixture(scope="module")
def agent():
    return iterate(small_es(), 2)


@pytest.fixture
def path(agent, tmp_path):
    agent.save(tmp_path / "agent.h5")
    return tmp_path / "agent.h5"


def refused(path, message):
    for load in (fastrl.load, fastrl.load_policy):
        with pytest.raises(fastrl.FileFormatError, match=message) as caught:
            load(path)
        assert str(path) in str(caught.value)


def test_trees_come_back_exactly(tmp_path):
    tree = {
        "generator": np.random.default_rng(0).bit_generator.state,
        "long": np.random.default_rng(0).normal(size=10_000),
        "odd / names.": {"": np.zeros((0, 3), np.float16), ".": np.array(7, np.uint64), "ü\0": np.eye(2, dtype=bool)},
        "manifest.json": [np.arange(6)[::2], None, "text", -np.inf, 0.1],
    }
    write_tree(tmp_path / "tree.h5", "test", tree)
    loaded = read_tree(tmp_path / "tree.h5", ["test"])
    assert repr(loaded) == repr(tree)
    np.testing.assert_equal(loaded, tree)


def test_objects_are_never_pickled(tmp_path):
    for value in (object(), np.array([{}]), {1: 2}):
        with pytest.raises(TypeError, match="not plain data"):
            write_tree(tmp_path / "tree.h5", "test", {"value": value})
    assert not list(tmp_path.iterdir())


def test_a_cut_off_file_is_refused(path):
    whole = path.read_bytes()
    for length in (0, 7, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        refused(path, "cut off")


def test_a_flipped_bit_is_refused_or_harmless(path):
    whole, expected, refusals = path.read_bytes(), read_tree(path, ["agent"]), 0
    for position in range(0, len(whole), 61):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
        try:
            np.testing.assert_equal(read_tree(path, ["agent"]), expected)
        except fastrl.FileFormatError:
            refusals += 1
    assert refusals > 50


def test_foreign_files_are_refused_and_nothing_in_them_runs(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with h5py.File(path, "r+") as file:
        del file[WEIGHTS]
        file[WEIGHTS] = np.void(pickle.dumps(Trap()))
    refused(path, "not a numeric array")
    path.write_bytes(pickle.dumps(Trap()))
    refused(path, "not a fastrl file")
    h5py.File(path, "w").close()
    refused(path, "not one written by fastrl")
    assert not (tmp_path / "sprung").exists()


def virtual(file):
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (3,))
    file.create_virtual_dataset(WEIGHTS, layout)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda file: file.__setitem__(WEIGHTS, h5py.ExternalLink("other.h5", "x")), "link"),
        (lambda file: file.__setitem__(WEIGHTS, h5py.SoftLink("/policy/observation_std")), "link"),
        (lambda file: file.__setitem__(WEIGHTS, file["policy"]), "limit"),
        (lambda file: file.create_dataset(WEIGHTS, (3,), "f4", external=[("other.bin", 0, 12)]), "external"),
        (virtual, "virtual"),
        (lambda file: file.create_dataset(WEIGHTS, (10**6,), "f4", compression="gzip"), "chunked"),
        (lambda file: file.create_dataset(WEIGHTS, (10**7, 10**7), "f4"), "more data than the file holds"),
        (lambda file: [file.create_dataset(f"x{i}", (1000,), "f4") for i in range(99)], "more data than"),
        (lambda file: file.create_dataset(WEIGHTS, data=["text"]), "not a numeric array"),
        (lambda file: file.create_dataset(WEIGHTS, data=h5py.Empty("f4")), "damaged"),
        (lambda file: file.attrs.create("fastrl_format_version", 99), "upgrade fastrl"),
        (lambda file: file.attrs.create("fastrl_format_version", "1"), "not an integer"),
    ],
)
def test_hostile_hdf5_is_refused(path, plant, message, monkeypatch):
    monkeypatch.setattr("fastrl._base.treefile.MAX_OBJECTS", 300)
    with h5py.File(path, "r+") as file:
        del file[WEIGHTS]
        plant(file)
    refused(path, message)


def test_unknown_names_and_wrong_kinds_are_refused(path, agent):
    write_tree(path, "agent", read_tree(path, ["agent"]) | {"algorithm": "os.system"})
    with pytest.raises(fastrl.FileFormatError, match="unknown algorithm"):
        fastrl.load(path)
    agent.policy.save(path)
    with pytest.raises(fastrl.FileFormatError, match="its kind is 'policy'"):
        fastrl.load(path)


def places(node):
    for key, value in node.items():
        yield node, key
        if isinstance(value, dict):
            yield from places(value)


WRONG = [None, -1, 10**30, float("nan"), "text", [], [1], {}, np.zeros(0), np.full((2, 2), np.nan), np.zeros(3, bool)]


@settings(max_examples=200)
@given(place=st.integers(0, 10**6), value=st.sampled_from(WRONG))
def test_a_wrong_entry_gives_a_clear_error_or_a_working_agent(agent, tmp_path_factory, place, value):
    path = tmp_path_factory.getbasetemp() / "altered.h5"
    tree = agent._checkpoint()
    options = list(places(tree))
    node, key = options[place % len(options)]
    node[key] = value
    write_tree(path, "agent", tree)
    try:
        loaded, message = fastrl.load(path), None
    except ValueError as error:
        message = str(error)
    if message is None:
        with contextlib.suppress(fastrl.NonFiniteError):  # A valid but absurd sigma.
            loaded.learn(1)
        assert np.isfinite(loaded.policy.weights).all()
    else:
        assert str(path) in message or "environment" in message


def test_a_failure_while_saving_leaves_the_old_file(path, run_python):
    pytest.importorskip("resource")
    before = path.read_bytes()
    script = """
        import resource, fastrl
        agent = fastrl.load("agent.h5").learn(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # Like a full disk.
        try:
            agent.save("agent.h5")
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_python(script) == f"{errno.EFBIG} agent.h5"
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(agent, path):
    link = path.with_name("latest.h5")
    link.symlink_to(path)
    path.chmod(0o600)
    agent.policy.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(read_tree(path, ["policy"])) == ["policy"]


def test_only_regular_files_are_read_and_written(agent, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")
    for target, message in ((tmp_path / "pipe", "regular file"), (tmp_path, "folder")):
        with pytest.raises(ValueError, match=message):
            agent.save(target)
    with pytest.raises(FileNotFoundError):
        fastrl.load(tmp_path / "absent.h5")

import io
import os
import pickle
import time
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import fastrl
from fastrl.storage import archives
from tests.storage.demonstrations import files
from tests.storage.demonstrations.files import ACTIONS, LENGTHS, OBSERVATIONS, REWARDS, WRITERS, write_h5, write_npz


class Trap:
    """Unpickling it creates a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def npy_header(shape, descr="<f4"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("limits", "lengths"),
    [
        ({}, [3, 5, 2]),
        ({"max_episodes": 2}, [3, 5]),
        ({"max_steps": 4}, [3, 1]),
        ({"max_steps": 3}, [3]),
        ({"max_steps": 9, "max_episodes": 1}, [3]),
        ({"max_steps": 2**63 - 1, "max_episodes": 99}, [3, 5, 2]),
    ],
)
def test_every_layout_is_recognised_by_content(tmp_path, write, limits, lengths):
    demos, rows = fastrl.load_demonstrations(write(tmp_path / "no-suffix"), **limits), sum(lengths)
    assert demos.lengths.tolist() == lengths
    np.testing.assert_array_equal(demos.observations, OBSERVATIONS[:rows])
    np.testing.assert_array_equal(demos.actions.ravel(), ACTIONS[:rows])
    np.testing.assert_array_equal(demos.extras["rewards"], REWARDS[:rows])
    assert demos.returns[0] == 3
    if write.__name__ in ("human_compatible", "minari_like", "own"):
        last = np.full(4, -9) if lengths[-1] == LENGTHS[len(lengths) - 1] else OBSERVATIONS[rows]
        np.testing.assert_array_equal(demos.final_observations, [*[[-9] * 4] * (len(lengths) - 1), last])
    else:
        assert demos.final_observations is None


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean"),
    [
        ("expert_cartpole", 100, 49_527, 495.27),
        ("expert_pendulum", 100, 20_000, -149.87),
        ("imitation_cartpole_final", 57, 26_964, 473.05),
        ("imitation_pendulum_final", 56, 11_200, -189.40),
    ],
)
def test_other_projects_real_files(name, episodes, steps, mean):
    if not (path := Path(os.environ.get("FASTRL_TEST_DATA", "missing"), f"{name}.npz")).exists():
        pytest.skip("needs FASTRL_TEST_DATA")
    demos = fastrl.load_demonstrations(path)
    assert (len(demos.lengths), len(demos.observations), len(demos.actions)) == (episodes, steps, steps)
    assert demos.returns.mean() == pytest.approx(mean, abs=0.005)
    if "pendulum" in name:  # Its reward follows from the observation and action of the same row.
        (cos, sin, speed), torque = demos.observations.T, demos.actions[:, 0]
        cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        np.testing.assert_allclose(demos.extras["rewards"], -cost, atol=1e-4)


def nested_cartpole():
    env = gymnasium.make("CartPole-v1", max_episode_steps=15)
    pair = spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))])
    space = spaces.Dict({"cart": spaces.Box(-np.inf, np.inf, (2,)), "pole": pair})
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: {"cart": x[:2], "pole": (int(x[2] > 0), x[2:])}, space
    )


def random_episode(env, seed):
    seen, steps, rng = [env.reset(seed=seed)[0]], [], np.random.default_rng(seed)
    while not (steps and any(steps[-1][2:])):
        observation, *results, _ = env.step(action := rng.integers(2))
        seen.append(observation)
        steps.append((action, *results))
    columns = zip(
        ["actions", "rewards", "terminations", "truncations"], map(list, zip(*steps, strict=True)), strict=True
    )
    stacked = concatenate(env.observation_space, seen, create_empty_array(env.observation_space, len(seen)))
    return {"observations": stacked, **dict(columns)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nested", [False, True])
def test_a_dataset_written_by_minari(tmp_path, monkeypatch, nested):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = nested_cartpole() if nested else gymnasium.make("CartPole-v1", max_episode_steps=15)
    # More than ten, so that names in alphabetical order would be wrong.
    buffers = [minari.data_collector.EpisodeBuffer(id=i, **random_episode(env, i)) for i in range(12)]
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    episodes = list(minari.create_dataset_from_buffers("toy/random-v0", buffers, **both).iterate_episodes())
    folder = tmp_path / "toy" / "random-v0"
    for path in (folder, folder / "data", folder / "data" / "main_data.hdf5"):
        demos = fastrl.load_demonstrations(path)
        assert demos.lengths.tolist() == [len(episode) for episode in episodes]
    pick = (lambda x: x["pole"][1]) if nested else (lambda x: x)
    expected = np.concatenate([pick(episode.observations)[:-1] for episode in episodes])
    np.testing.assert_array_equal(pick(demos.observations), expected)
    for ours, theirs in [(demos.actions, "actions"), (demos.extras["terminated"], "terminations")]:
        np.testing.assert_array_equal(ours, np.concatenate([getattr(episode, theirs) for episode in episodes]))
    assert 0 < demos.extras["terminated"].sum() < 12
    fastrl.GAIL(env, demonstrations=folder).close()
    demos.save(tmp_path / "ours.h5")
    again = fastrl.load_demonstrations(tmp_path / "ours.h5", max_steps=20)
    np.testing.assert_array_equal(pick(again.observations), expected[:20])
    finals = [pick(episode.observations)[-1] for episode in episodes]
    np.testing.assert_array_equal(pick(demos.final_observations), finals)
    np.testing.assert_array_equal(pick(again.final_observations)[0], finals[0])


def test_an_extra_may_have_the_name_of_the_final_observations_group(tmp_path):
    fastrl.Demonstrations(OBSERVATIONS, ACTIONS, extras={"episode_ends": REWARDS}).save(tmp_path / "a.h5")
    demos = fastrl.load_demonstrations(tmp_path / "a.h5", max_steps=4)
    assert (demos.extras["episode_ends"].tolist(), demos.final_observations) == ([0, 1, 2, 3], None)


def test_an_hgail_file_without_lengths_is_one_episode_and_keeps_its_other_columns(tmp_path):
    arrays = {"observations": OBSERVATIONS, "actions": ACTIONS, "lane": REWARDS, "note": "text", "ids": [1, 2]}
    demos = fastrl.load_demonstrations(write_h5(tmp_path / "a.h5", arrays), max_steps=7)
    assert (demos.lengths.tolist(), list(demos.extras), demos.returns) == ([7], ["lane"], None)
    h5py.File(tmp_path / "a.h5", "w").close()  # HDF5 would refuse this if the file were still open.


def test_other_byte_and_axis_orders(tmp_path):
    path = files.stable_baselines(tmp_path / "a", obs=np.asfortranarray(OBSERVATIONS.astype(">f8")))
    np.testing.assert_array_equal(fastrl.load_demonstrations(path, max_steps=4).observations, OBSERVATIONS[:4])


@pytest.mark.parametrize("kind", ["npz", "h5", "own"])
def test_only_the_rows_asked_for_are_read(tmp_path, kind):
    path, rows = tmp_path / "big", np.zeros((2000, 1000), np.float32)
    if kind == "own":
        fastrl.Demonstrations(rows, rows[:, 0]).save(path)
    else:
        (write_npz if kind == "npz" else write_h5)(path, {"observations": rows, "actions": rows[:, 0]})
    assert peak_bytes(lambda: fastrl.load_demonstrations(path)) > rows.nbytes
    assert peak_bytes(lambda: fastrl.load_demonstrations(path, max_steps=10)) < rows.nbytes / 20


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (files.hgail, {"observations": OBSERVATIONS[1:]}, "'observations' has 9 rows, but its actions call for 10"),
        (files.hgail, {"timesteps": [3, 5]}, "its timesteps, the episodes' lengths, call for 8"),
        (files.hgail, {"timesteps": [3.5, 6.5]}, "timesteps must be whole numbers from 1 to 10, got 3.5"),
        (files.hgail, {"actions": np.where(REWARDS == 4, np.nan, 0)}, "actions has a NaN or an infinity in row 4"),
        (files.hgail, {"observations": OBSERVATIONS + np.inf}, "observations has a NaN or an infinity in row 0"),
        (files.hgail, {"observations": h5py.Empty("f")}, "must be an array of numbers"),
        (files.stable_baselines, {"obs": np.array(["a.jpg"] * 10)}, "'obs' must be an array of numbers, but is <U5"),
        (files.stable_baselines, {"episode_starts": REWARDS}, "must be a flag for each"),
        (files.openai_imitation, {"len_B": [3, 7, 2]}, "len_B must be whole numbers from 1 to 6, got 7"),
        (files.openai_imitation, {"r_B_T": np.zeros((3, 2))}, "too small"),
        (files.human_compatible, {"indices": [8, 3]}, "got -5.0 for episode 1"),
        (files.human_compatible, {"obs": OBSERVATIONS}, "'obs' has 10 rows, but its acts and indices call for 13"),
    ],
)
def test_bad_content_is_named(tmp_path, write, changes, message):
    with pytest.raises(fastrl.FileFormatError, match=f"cannot read .*demo: .*{message}"):
        fastrl.load_demonstrations(write(tmp_path / "demo", **changes))


def test_what_is_not_a_demonstration_is_named(tmp_path):
    (tmp_path / "text").write_text("obs,action\n")
    (tmp_path / "arrow" / "data").mkdir(parents=True)
    (tmp_path / "arrow" / "data" / "metadata.json").write_text("{}")
    fastrl.Policy(spaces.Discrete(2), spaces.Discrete(2)).save(tmp_path / "policy")
    write_npz(tmp_path / "other", {"states": [1], "moves": [2]})
    for name, message in {
        "other": "layout is unknown: it has the keys 'states', 'moves'. Known: observations, actions; or ",
        "text": "neither an .npz nor an HDF5 file",
        "policy": "its kind is 'policy', expected 'demonstrations'",
        "arrow": "does not give its spaces",
        ".": "not a Minari dataset",
    }.items():
        with pytest.raises(fastrl.FileFormatError, match=message):
            fastrl.load_demonstrations(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        fastrl.load_demonstrations(tmp_path / "missing")
    with pytest.raises(ValueError, match="max_steps must be at least 1"):
        fastrl.load_demonstrations(tmp_path / "other", max_steps=0)


@pytest.mark.parametrize("write", WRITERS)
def test_a_cut_off_file_says_so(tmp_path, write):
    path = write(tmp_path / "demo")
    whole = path.read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(fastrl.FileFormatError, match="cut off"):
            fastrl.load_demonstrations(path)


def test_pickles_are_never_run(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")] * 10)
    assert len(fastrl.load_demonstrations(files.human_compatible(tmp_path / "a", infos=trap)).actions) == 10
    with pytest.raises(fastrl.FileFormatError, match="'obs' must be an array of numbers, but is object"):
        fastrl.load_demonstrations(files.stable_baselines(tmp_path / "b", obs=trap))
    with pytest.raises(fastrl.FileFormatError, match="mkdir', which is not plain data"):
        fastrl.load_hgail_parameters(files.hgail_parameters(tmp_path / "c", {"policy": trap[0]}))
    assert not (tmp_path / "sprung").exists()


def _link(file, other):
    file["observations"] = h5py.ExternalLink(other, "observations")


def _virtual(file, other):
    layout = h5py.VirtualLayout((10, 4), "f4")
    layout[:] = h5py.VirtualSource(other, "observations", (10, 4))
    file.create_virtual_dataset("observations", layout)


def _dataset(shape=(10, 4), **options):
    return lambda file, other: file.create_dataset("observations", shape, "f4", **options)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (_link, "is a link"),
        (_virtual, "stored in other files"),
        (_dataset(external=[("raw.bin", 0, 160)]), "stored in other files"),
        (_dataset(compression=32001, allow_unknown_filter=True), "another method than gzip or lzf"),
        (_dataset(), "declares more data than it holds"),
        (_dataset((10, 2**40), chunks=(1, 2**10)), "declares more data than it holds"),
        (_dataset((10, 2**24), chunks=(1, 2**24), compression="gzip"), "declares more data than it holds"),
        (_dataset(chunks=(2**25, 4), maxshape=(None, 4)), "chunks over the limit"),
    ],
)
def test_hdf5_that_reaches_outside_or_overstates_is_refused_unread(tmp_path, add, message):
    with h5py.File(tmp_path / "demo", "w") as file:
        file["actions"] = ACTIONS
        add(file, str(files.hgail(tmp_path / "other")))

    def load():
        with pytest.raises(fastrl.FileFormatError, match=message):
            fastrl.load_demonstrations(tmp_path / "demo")

    assert peak_bytes(load) < 2**20


@pytest.mark.parametrize("shape", [(10, 2**40), (10, -4)])
def test_an_npz_that_overstates_is_refused(tmp_path, shape):
    with zipfile.ZipFile(write_npz(tmp_path / "demo", {"actions": ACTIONS}), "a") as file:
        file.writestr("observations.npy", npy_header(shape) + bytes(160))
    with pytest.raises(fastrl.FileFormatError, match="declares more data than it holds"):
        fastrl.load_demonstrations(tmp_path / "demo")


@pytest.mark.parametrize("write", WRITERS)
def test_the_size_limit_counts_all_arrays_and_only_the_rows_asked_for(tmp_path, monkeypatch, write):
    path = write(tmp_path / "demo")
    monkeypatch.setattr(archives, "MAX_BYTES", 250)
    with pytest.raises(fastrl.FileFormatError, match="over the limit of 250 bytes; read a part with max_steps"):
        fastrl.load_demonstrations(path)
    assert fastrl.load_demonstrations(path, max_episodes=1).lengths.tolist() == [3]


def damaged(data, rng):
    array = np.frombuffer(data, np.uint8).copy()
    at = rng.choice(np.flatnonzero(array), rng.integers(1, 4)) + rng.integers(2)
    array[at % len(array)] = rng.choice([0, 1, 127, 128, 255, *b"(,-9O", rng.integers(256)], len(at))
    return array.tobytes()


def damaged_within(data, rng):
    """An .npz whose checksums are right, so that the damage reaches what reads its members."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
        victim = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if name == victim else old.read(name))
    return stream.getvalue()


@pytest.mark.parametrize("write", [*WRITERS, files.hgail_parameters])
def test_damage_gives_a_format_error_or_valid_content(tmp_path, write):
    path, rng, refused = write(tmp_path / "demo"), np.random.default_rng(0), 0
    whole = path.read_bytes()
    load = fastrl.load_hgail_parameters if write is files.hgail_parameters else fastrl.load_demonstrations
    for count in range(int(os.environ.get("FASTRL_FUZZ_ROUNDS", 40))):
        path.write_bytes((damaged_within if count % 3 and whole[:2] == b"PK" else damaged)(whole, rng))
        started = time.process_time()
        try:
            with warnings.catch_warnings(action="error"):
                result = load(path)
        except fastrl.FileFormatError:
            refused += 1
        else:
            assert isinstance(result, dict) or result.lengths.sum() == len(result.observations) == len(result.actions)
        assert time.process_time() - started < 1
    assert refused > 3


def test_the_object_keeps_read_only_copies_and_checks_them():
    observations = OBSERVATIONS.copy()
    demos = fastrl.Demonstrations(observations, ACTIONS, lengths=LENGTHS)
    observations[:] = 0
    assert demos.observations.any()
    assert not demos.observations.flags.writeable
    for changes, message in [
        ({"lengths": [4, 4]}, "lengths add up to 8, but there are 10 actions"),
        ({"observations": {"a": OBSERVATIONS[:9]}}, r"observations\['a'\] has 9 rows"),
        ({"actions": []}, "actions must have a row of numbers for each step"),
        ({"actions": [[1], [1, 2]]}, "actions must be an array of numbers"),
        ({"extras": {"rewards": OBSERVATIONS}}, "one number for each step"),
        ({"extras": {"timesteps": REWARDS}}, "which files use"),
        ({"final_observations": OBSERVATIONS}, "final_observations has 10 rows, but there are 1 episodes"),
        ({"final_observations": OBSERVATIONS[:1, :3]}, "must be like the observations"),
        ({"final_observations": {"a": OBSERVATIONS[:1]}}, "must be like the observations"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fastrl.Demonstrations(**{"observations": OBSERVATIONS, "actions": ACTIONS} | changes)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_hgail_parameters_are_read_as_data(tmp_path, protocol):
    weights = np.random.default_rng(0).normal(size=(400, 400))  # Over a megabyte.
    stored = {0: {"policy": weights.ravel()}, 1: {"policy": weights[0]}, "critic": [weights.T[:3], np.float32(2)]}
    with zipfile.ZipFile(tmp_path / "itr_7.npz", "w") as file:
        file.writestr("params.npy", npy_header((), "|O") + pickle.dumps(np.array(stored), protocol))
    np.testing.assert_equal(fastrl.load_hgail_parameters(tmp_path / "itr_7.npz"), stored)


def test_bad_hgail_parameters_are_named(tmp_path):
    doubled, looped = [np.zeros(2)], []
    for _ in range(12):
        doubled = [doubled] * 10
    looped.append(looped)
    for parameters, message in [
        ({"critic": doubled}, "over the limit of 100,000 values"),
        ({"critic": looped}, "16 levels"),
        ({"policy": np.array([None])}, "not made of numbers"),
        (np.zeros(3), "must be one object, but is float64"),
    ]:
        with pytest.raises(fastrl.FileFormatError, match=message):
            fastrl.load_hgail_parameters(files.hgail_parameters(tmp_path / "itr_1.npz", parameters))
    with pytest.raises(fastrl.FileFormatError, match=r"the key 'params': it has \['actions'"):
        fastrl.load_hgail_parameters(files.hgail(tmp_path / "demo"))


def test_without_lengths_episodes_end_where_the_flags_say(tmp_path):
    flags = {"terminals": np.arange(7) == 1, "timeouts": np.arange(7) == 4}
    np.savez(path := tmp_path / "d4rl.npz", observations=np.ones((7, 2)), actions=np.ones((7, 1)), **flags)
    assert fastrl.load_demonstrations(path).lengths.tolist() == [2, 3, 2]
    assert fastrl.load_demonstrations(path, max_steps=4).lengths.tolist() == [2, 2]


def test_a_half_written_array_is_not_read_as_zeros(tmp_path):
    with h5py.File(path := tmp_path / "half.h5", "w") as file:
        file.create_dataset("observations", (1000, 2), "f4", chunks=(10, 2))[:10] = 1
        file["actions"] = np.ones((1000, 1))
    with pytest.raises(fastrl.FileFormatError, match="more data than it holds"):
        fastrl.load_demonstrations(path)

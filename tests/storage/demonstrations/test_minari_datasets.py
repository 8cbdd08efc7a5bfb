import json
import shutil
import sys

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import fastrl
from fastrl.storage import archives

minari = pytest.importorskip("minari")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

ID = "toy/random-v0"
LENGTHS = [3, 5, 2]
PICTURES = spaces.Box(0, 255, (32, 32, 3), np.uint8)
NUMBERS = spaces.Box(0, 1, (2,))


def sampled(space, count, flat):
    if isinstance(space, spaces.Dict):
        return {key: sampled(part, count, flat) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sampled(part, count, flat) for part in space)
    values = [np.full(space.shape, 77, space.dtype) if flat else space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.array(values)


@pytest.fixture
def written(tmp_path, monkeypatch):
    """written(observation_space, ...) has Minari write a dataset, and returns it with its folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(space, flat=False, acts=None, **options):
        if options.get("data_format", "hdf5") != "hdf5":
            pytest.importorskip("pyarrow")
        space.seed(0)
        buffers = [
            minari.data_collector.EpisodeBuffer(
                id=i,
                observations=sampled(space, steps + 1, flat),
                actions=np.arange(steps) % 2 if acts is None else sampled(acts, steps, False),
                rewards=[1.0] * steps,
                terminations=[False] * (steps - 1) + [i == 1],
                truncations=[False] * (steps - 1) + [i != 1],
            )
            for i, steps in enumerate(LENGTHS)
        ]
        both = {"observation_space": space, "action_space": acts or spaces.Discrete(2)}
        return minari.create_dataset_from_buffers(ID, buffers, **both, **options), tmp_path / ID

    return write


def rows(dataset, pick=lambda observations: observations):
    return np.concatenate([pick(episode.observations)[:-1] for episode in dataset])


@pytest.mark.parametrize(
    "options",
    [{}, {"flat": True}, {"jpeg_encoding": False}, {"data_format": "arrow"}, {"data_format": "parquet"}],
    ids=["jpeg", "jpeg of equal sizes", "raw", "arrow", "parquet"],
)
def test_pictures_are_what_minari_reads(written, options):
    dataset, folder = written(PICTURES, **options)
    for given in (folder, folder / "data", ID, dataset):
        demos = fastrl.load_demonstrations(given)
        assert demos.observations.shape == (10, 32, 32, 3)
        np.testing.assert_array_equal(demos.observations, rows(dataset))
        assert demos.lengths.tolist() == demos.returns.tolist() == LENGTHS
        assert np.flatnonzero(demos.extras["terminated"]).tolist() == [7]
    np.testing.assert_array_equal(fastrl.load_demonstrations(folder, max_steps=4).observations, rows(dataset)[:4])
    assert fastrl.load_demonstrations(folder, max_episodes=2).lengths.tolist() == [3, 5]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_text_is_left_out_with_a_warning(written, data_format):
    pair = spaces.Tuple([spaces.Text(5), PICTURES])
    dataset, folder = written(spaces.Dict(mission=spaces.Text(9), at=NUMBERS, pair=pair), data_format=data_format)
    with pytest.warns(UserWarning, match=r"left out: observations\['mission'\], observations\['pair'\]\[0\]"):
        demos = fastrl.load_demonstrations(folder)
    expected = {"at": rows(dataset, lambda x: x["at"]), "pair": (rows(dataset, lambda x: x["pair"][1]),)}
    np.testing.assert_equal(demos.observations, expected)


@pytest.mark.parametrize("as_object", [False, True])
def test_actions_keep_their_parts(written, as_object):
    dataset, folder = written(NUMBERS, acts=spaces.Dict(a=spaces.Discrete(9), b=spaces.Tuple([NUMBERS, NUMBERS])))
    actions = fastrl.load_demonstrations(dataset if as_object else folder).actions
    np.testing.assert_array_equal(actions["a"], np.concatenate([episode.actions["a"] for episode in dataset]))
    np.testing.assert_array_equal(actions["b"][1], np.concatenate([episode.actions["b"][1] for episode in dataset]))


def test_nothing_but_text_is_refused(written):
    with pytest.raises(fastrl.FileFormatError, match="only text"):
        fastrl.load_demonstrations(written(spaces.Text(5))[1])


def test_a_filtered_dataset_keeps_its_choice(written):
    chosen = written(NUMBERS)[0].filter_episodes(lambda episode: len(episode) != 3)
    np.testing.assert_array_equal(fastrl.load_demonstrations(chosen).observations, rows(chosen))
    assert fastrl.load_demonstrations(chosen, max_episodes=1).lengths.tolist() == [5]


def edit_metadata(folder, edit):
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    edit(metadata)
    file.write_text(json.dumps(metadata))


def test_plain_arrays_need_no_minari_even_where_it_would_take_them_for_jpeg(written, monkeypatch):
    dataset, folder = written(PICTURES, jpeg_encoding=False)
    expected = rows(dataset)
    edit_metadata(folder, lambda metadata: metadata.pop("jpeg_encoding"))
    monkeypatch.setitem(sys.modules, "minari", None)
    np.testing.assert_array_equal(fastrl.load_demonstrations(folder).observations, expected)


def test_jpeg_without_minari_or_its_metadata_says_what_is_missing(written, tmp_path, monkeypatch):
    _, folder = written(PICTURES, flat=True)
    for name, message in {
        "main_data.hdf5": "needs its .*metadata.json",
        "copy.h5": "give the dataset's folder",
    }.items():
        with pytest.raises(fastrl.FileFormatError, match=message):
            fastrl.load_demonstrations(shutil.copy(folder / "data" / "main_data.hdf5", tmp_path / name))
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(fastrl.FileFormatError, match="the minari extra: pip install"):
        fastrl.load_demonstrations(folder)


def test_an_unknown_id_is_not_downloaded(written):
    with pytest.raises(FileNotFoundError, match="`minari download toy/absent-v0`"):
        fastrl.load_demonstrations("toy/absent-v0")


def test_minari_is_kept_from_importing_what_a_file_names(written, tmp_path, monkeypatch):
    _, folder = written(PICTURES)
    (tmp_path / "named_by_a_file.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    edit_metadata(folder, lambda metadata: metadata.pop("action_space"))
    edit_metadata(folder, lambda metadata: metadata.update(env_spec=EnvSpec("A-v0", "named_by_a_file:A").to_json()))
    with pytest.raises(fastrl.FileFormatError, match="does not give its spaces"):
        fastrl.load_demonstrations(folder)
    assert "named_by_a_file" not in sys.modules


def test_minari_is_kept_from_following_links(written):
    _, folder = written(PICTURES)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/infos/other"] = h5py.ExternalLink("other.h5", "data")
    with pytest.raises(fastrl.FileFormatError, match="is a link"):
        fastrl.load_demonstrations(folder)


def test_the_size_limit_counts_decoded_pictures(written, monkeypatch):
    _, folder = written(PICTURES, flat=True)
    monkeypatch.setattr(archives, "MAX_BYTES", 20_000)
    with pytest.raises(fastrl.FileFormatError, match="over the limit of 20,000 bytes"):
        fastrl.load_demonstrations(folder)
    assert fastrl.load_demonstrations(folder, max_episodes=1).lengths.tolist() == [3]


def test_a_damaged_dataset_is_named(written):
    _, folder = written(NUMBERS, data_format="arrow")
    next((folder / "data" / "1").glob("*.arrow")).write_bytes(b"cut off")
    with pytest.raises(fastrl.FileFormatError, match=r"cannot read .*random-v0.*Minari failed"):
        fastrl.load_demonstrations(folder)

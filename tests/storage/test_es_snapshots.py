"""Snapshots of the ES starter and deep-neuroevolution, whose metadata is a pickle."""

import json
import os
import pickle
import sys
import types
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.cli import main

LOW, HIGH = np.array([-2.0]), np.array([2.0])
OPTIONS = {"ac_noise_std": 0.01, "nonlin_type": "lrelu", "hidden_dims": [5], "connection_type": "ff"}


def old_gym_metadata(protocol, **options):
    """As the starter pickles it, with gym's Box of 2017."""
    module = types.ModuleType("gym.spaces.box")
    module.Box = type("Box", (), {"__module__": module.__name__})
    boxes = module.Box(), module.Box()
    vars(boxes[0]).update(low=np.full(3, -np.inf), high=np.full(3, np.inf))
    vars(boxes[1]).update(low=LOW, high=HIGH.astype(">f8"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("gym", "gym.spaces", module.__name__):
            patch.setitem(sys.modules, name, module)
        return pickle.dumps((boxes, {"ac_bins": "continuous:", **OPTIONS, **options}), protocol)


def write_snapshot(path, metadata, outputs=1, **replaced):
    rng = np.random.default_rng(0)
    shapes = {"ob_mean": 3, "ob_std": 3, "l0/w": (3, 5), "l0/b": 5, "out/w": (5, outputs), "out/b": outputs}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    arrays |= {"ob_std": np.float32([0.1, 1, 2]), **replaced}
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[f"MujocoPolicy/{name}:0"] = array
        file.attrs["name"], file.attrs["args_and_kwargs"] = "MujocoPolicy", np.void(metadata)
    return arrays


def scores(arrays, observations):
    x = np.clip((observations - arrays["ob_mean"]) / arrays["ob_std"], -5, 5) @ arrays["l0/w"] + arrays["l0/b"]
    return np.maximum(x, 0.2 * x) @ arrays["out/w"] + arrays["out/b"]


OBSERVATIONS = np.random.default_rng(1).normal(size=(50, 3))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_continuous_actions_are_neither_squashed_nor_clipped(protocol, tmp_path):
    arrays = write_snapshot(tmp_path / "s.h5", old_gym_metadata(protocol))
    actions = fastrl.load_policy(tmp_path / "s.h5").act(OBSERVATIONS)
    assert_allclose(actions, scores(arrays, OBSERVATIONS), atol=1e-4)
    assert abs(actions).max() > 2
    assert "gym" not in sys.modules


@pytest.mark.parametrize(("bins", "values"), [("uniform:3", [-2, 0, 2]), ("custom:-1,0.25,1", [-2, 0.5, 2])])
def test_binned_actions(bins, values, tmp_path):
    arrays = write_snapshot(tmp_path / "s.h5", old_gym_metadata(4, ac_bins=bins), outputs=3)
    expected = np.take(values, scores(arrays, OBSERVATIONS).argmax(1))
    assert_array_equal(fastrl.load_policy(tmp_path / "s.h5").act(OBSERVATIONS)[:, 0], expected)


def test_a_later_box_with_its_generator_and_untrained_statistics(tmp_path):
    env = gymnasium.make("Pendulum-v1")
    env.action_space.seed(0)
    metadata = pickle.dumps(((env.observation_space, env.action_space, "continuous:"), OPTIONS), 5)
    unset = np.full(3, np.nan, np.float32)
    write_snapshot(tmp_path / "s.h5", metadata, ob_mean=unset, ob_std=unset)
    policy = fastrl.load_policy(tmp_path / "s.h5")
    assert policy.action_space == env.action_space
    assert (policy.observation_mean.tolist(), policy.observation_std.tolist()) == ([0] * 3, [1] * 3)


def test_evaluation_and_a_warm_start(tmp_path, capsys):
    write_snapshot(tmp_path / "s.h5", old_gym_metadata(4))
    policy = fastrl.load_policy(tmp_path / "s.h5")
    main(["eval", str(tmp_path / "s.h5"), "--env", "Pendulum-v1", "--episodes", "3", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == fastrl.evaluate(policy, "Pendulum-v1", episodes=3).mean
    agent = fastrl.ES("Pendulum-v1", initial_policy=tmp_path / "s.h5", noise_table_size=10**4)
    assert_allclose(agent.policy.act(OBSERVATIONS), policy.act(OBSERVATIONS), atol=1e-4)


def test_a_pickle_that_would_run_something_is_refused_and_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_snapshot(tmp_path / "s.h5", old_gym_metadata(4, extra=Maker()))
    with pytest.raises(fastrl.FileFormatError, match=r"mkdir.*not plain data"):
        fastrl.load_policy(tmp_path / "s.h5")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_dims": [10**9]}, "l0/b has shape"),
        ({"hidden_dims": [5, 5]}, "l1/b:0' is missing"),
        ({"ac_bins": "uniform:4"}, "out/w has shape"),
        ({"nonlin_type": "gelu"}, "activation"),
        ({"connection_type": "lstm"}, "connection_type"),
        ({"extra": {1, 2}}, "instruction EMPTY_SET"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(options, message, tmp_path):
    write_snapshot(tmp_path / "s.h5", old_gym_metadata(4, **options))
    with pytest.raises(fastrl.FileFormatError, match=message):
        fastrl.load_policy(tmp_path / "s.h5")


@settings(max_examples=200)
@given(position=st.integers(0, 10**4), byte=st.integers(0, 255))
def test_damaged_metadata_is_refused_or_leaves_the_weights_alone(position, byte, tmp_path):
    metadata = bytearray(old_gym_metadata(4))
    metadata[position % len(metadata)] = byte
    arrays = write_snapshot(tmp_path / "s.h5", bytes(metadata))
    try:
        policy = fastrl.load_policy(tmp_path / "s.h5")
    except fastrl.FileFormatError:
        return
    assert_array_equal(policy.named_weights["out/w"], arrays["out/w"])


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_ubers_humanoid_walks():
    if "FASTRL_TEST_DATA" not in os.environ:
        pytest.skip("FASTRL_TEST_DATA is not set")
    policy = fastrl.load_policy(Path(os.environ["FASTRL_TEST_DATA"], "snapshot_parent_0097.h5"))
    assert policy.weights.size == 166_673
    assert_allclose(policy.act(np.zeros(376))[:4], [-1.22163, 0.99195, -0.40675, 0.36745], atol=2e-5)
    pytest.importorskip("mujoco")
    result = fastrl.evaluate(policy, "Humanoid-v4", episodes=2)
    assert result.lengths.tolist() == [1000, 1000]
    assert result.returns.min() > 5500

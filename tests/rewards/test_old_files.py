"""Files of every format version so far keep working."""

import json

import numpy as np
import pytest

import fastrl
from examples.count_bonus import CountBonus
from fastrl._base.treefile import FORMAT_VERSION, read_tree, write_tree
from tests.rewards.make_fixtures import FOLDER, facts_of

OWN = {"ppo": {"reward_sources": [CountBonus(4)]}, "diverse": {}}
# The files name the thread count that wrote them, which this process may not have.
pytestmark = pytest.mark.filterwarnings("ignore:the run used")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", OWN)
def test_a_stored_run_goes_on_as_it_did(name, version, eager):
    path = FOLDER / f"{name}-format{version}.h5"
    found = facts_of(fastrl.load(path, **OWN[name]))
    for key, expected in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("ppo", "parts/reward_sources/sources/rnd/target", np.zeros(3, np.float32)),
        ("ppo", "parts/reward_sources/sources/autoencoder/network/updates", -1),
        ("ppo", "parts/reward_sources/sources", {}),
        ("ppo", "learner/student/weights", np.zeros(3, np.float32)),
        ("ppo", "settings/reward_sources", [{"kind": "os.system"}]),
        ("diverse", "parts/reward_sources/sources/diversity/carried/frames", np.zeros((2, 9), np.float32)),
        ("diverse", "envs/1", {}),
    ],
)
def test_state_that_does_not_fit_is_refused(name, keys, value, tmp_path):
    node = tree = read_tree(FOLDER / f"{name}-format1.h5", ["agent"])
    *parents, last = keys.split("/")
    for key in parents:
        node = node[key]
    node[last] = value
    write_tree(tmp_path / "agent", "agent", tree)
    with pytest.raises(fastrl.FileFormatError):
        fastrl.load(tmp_path / "agent", **OWN[name])

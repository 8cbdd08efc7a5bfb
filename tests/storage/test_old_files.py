"""Files of every format version so far keep working."""

import json

import numpy as np
import pytest

import fastrl
from fastrl._base.treefile import FORMAT_VERSION
from tests.storage.make_fixtures import FOLDER
from tests.training.support import iterate


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["policy", "es", "ppo"])
def test_a_stored_file_acts_and_trains_as_it_did(name, version):
    path = FOLDER / f"{name}-format{version}.h5"
    facts = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(fastrl.load_policy(path).act(facts["observations"]), facts["actions"], atol=1e-5)
    if name != "policy":
        agent = fastrl.load(path)
        assert agent.steps == facts["steps"]
        # Not bit for bit, since another CPU rounds differently.
        np.testing.assert_allclose(iterate(agent, 1).policy.weights, facts["next_weights"], atol=1e-5)

"""Files of format 1 must always open, act as they did and go on training.

`python -m tests.promises.test_early_imitation_files` writes those that are missing. Never rewrite one.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import fastrl
from tests.algorithms.imitation import small
from tests.storage.demonstrations import files
from tests.training.support import iterate

FOLDER = Path(__file__).parent / "format_1_early"
AGENTS = {"GAIL": {"critic_buffer_size": 40}, "InfoGAIL": {"code_interval": 5}, "HGAIL": {}}
OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 4))


def sampled(policy):
    return policy.step(OBSERVATIONS, rng=np.random.default_rng(0))[0].tolist()


def weights_of(policy):
    return np.concatenate([level.weights for level in getattr(policy, "levels", [policy])]).tolist()


def write_missing():
    if not (FOLDER / "demonstrations.h5").exists():
        files.own(FOLDER / "demonstrations.h5")
    for name, settings in AGENTS.items():
        if not (path := FOLDER / f"{name.lower()}.h5").exists():
            agent = iterate(small(name, **settings), 2)
            agent.save(path)
            if name == "HGAIL":
                agent.policy.save(FOLDER / "coded-policy.h5")
            facts = {"actions": sampled(agent.policy), "next_weights": weights_of(iterate(agent, 2).policy)}
            path.with_suffix(".json").write_text(json.dumps(facts) + "\n")


@pytest.mark.filterwarnings("ignore:.*not bit-exact")
@pytest.mark.parametrize("name", [name.lower() for name in AGENTS])
def test_checkpoints(name):
    facts, path = json.loads((FOLDER / f"{name}.json").read_text()), FOLDER / f"{name}.h5"
    assert sampled(fastrl.load_policy(path)) == facts["actions"]
    # Not bit for bit, since another CPU rounds differently.
    np.testing.assert_allclose(weights_of(iterate(fastrl.load(path), 2).policy), facts["next_weights"], atol=1e-4)


def test_demonstrations_and_a_coded_policy():
    demos = fastrl.load_demonstrations(FOLDER / "demonstrations.h5")
    np.testing.assert_array_equal(demos.observations, files.OBSERVATIONS)
    assert (demos.lengths.tolist(), demos.returns.tolist()) == ([3, 5, 2], [3, 25, 17])
    policy = fastrl.load_policy(FOLDER / "coded-policy.h5")
    assert (policy.intervals, sampled(policy)) == ((5,), json.loads((FOLDER / "hgail.json").read_text())["actions"])


if __name__ == "__main__":
    write_missing()

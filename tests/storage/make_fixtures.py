"""Writes the files that test_old_files.py reads: python -m tests.storage.make_fixtures

Run it after raising the format version. The files of earlier versions stay as they are, so it never overwrites one.
"""

import json
from pathlib import Path

import numpy as np

from fastrl._base.treefile import FORMAT_VERSION
from tests.training.support import iterate, small_es, small_ppo

FOLDER = Path(__file__).with_name("fixtures")


def record(name, saveable, policy, **facts):
    path = FOLDER / f"{name}-format{FORMAT_VERSION}.h5"
    if not path.exists():
        saveable.save(path)
        observations = np.linspace(-1, 1, 12).reshape(4, 3)
        facts |= {"observations": observations.tolist(), "actions": policy.act(observations).tolist()}
        path.with_suffix(".json").write_text(json.dumps(facts) + "\n")


def main():
    for name, build in {"es": small_es, "ppo": small_ppo}.items():
        agent, later = (iterate(build("Pendulum-v1", env_kwargs={"g": 9.0}), count) for count in (2, 3))
        record(name, agent, agent.policy, steps=agent.steps, next_weights=later.policy.weights.tolist())
    record("policy", agent.policy, agent.policy)


if __name__ == "__main__":
    main()

"""Writes the files of format_1/ that are missing.

It must run in a built checkout of the first release, a6b3e87, such as the one that bench/same_bits.py makes:

    cp -r tests/promises bench/.release/tests/
    (cd bench/.release && python -m tests.promises.write_format_1)
    cp -n bench/.release/tests/promises/format_1/* tests/promises/format_1/
"""

import json
import warnings

import fastrl
from tests.product import test_old_files as on_policy
from tests.promises import algorithms
from tests.promises import test_early_off_policy_files as off_policy
from tests.promises.cases import CASES, iterate
from tests.promises.stored import FOLDER, facts_of, names_in, write_facts


def write_cases():
    for name in names_in(CASES):
        checkpoint = FOLDER / f"{name}.h5"
        if not checkpoint.exists():
            with CASES[name].build() as agent:
                iterate(agent, 2).save(checkpoint)
            with CASES[name].load(checkpoint) as agent:
                write_facts(FOLDER / f"{name}.json.xz", facts_of(agent))


def write_facts_of_shipped_files():
    """For the checkpoints that were among the release's own tests."""
    checkpoints = {name: on_policy.FOLDER / f"{name}-format1.h5" for name in on_policy.AGENTS}
    checkpoints |= {path.stem: path for path in off_policy.FOLDER.glob("*.h5")}
    for name, checkpoint in checkpoints.items():
        path = FOLDER / f"shipped-{name}.json.xz"
        if not path.exists():
            with fastrl.load(checkpoint, **off_policy.FUNCTIONS.get(name, {})) as agent:
                write_facts(path, facts_of(agent))


def write_algorithms():
    if not algorithms.PINNED.exists():
        described = {name: algorithms.describe(name) for name in algorithms.NAMES}
        algorithms.PINNED.write_text(json.dumps(described, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    write_cases()
    write_facts_of_shipped_files()
    write_algorithms()

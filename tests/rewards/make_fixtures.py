"""Writes the files that test_old_files.py reads, and never overwrites one: python -m tests.rewards.make_fixtures"""

import json
from pathlib import Path

import fastrl
from examples.count_bonus import CountBonus
from fastrl._base.treefile import FORMAT_VERSION
from fastrl.rewards import RND, Autoencoder
from tests.rewards.support import TINY
from tests.training.support import iterate

FOLDER = Path(__file__).with_name("fixtures")


def ppo():
    sources = [RND(hidden=(4,), target_hidden=(4,), outputs=2, normalize=True), Autoencoder(), CountBonus(4)]
    options = {"relearn_phases": 1, "relearn_start": 0, "relearn_steps": 48, "adversarial_iterations": 1}
    return fastrl.PPO("MountainCar-v0", reward_sources=sources, **options, **TINY)


def diverse():
    return fastrl.Diverse("CartPole-v1", policies=2, diversity_hidden=(4,), diversity_last_rewarded=True, **TINY)


def facts_of(agent):
    """What the next iteration gives. It depends on every part of the state."""
    row = iterate(agent, 1).history[-1]
    streams = {name: value for name, value in row.items() if name.startswith("reward/") or name.endswith("/loss")}
    return streams | {"weights": getattr(agent, "policies", [agent.policy])[-1].weights.tolist()}


def main():
    FOLDER.mkdir(exist_ok=True)
    for build in (ppo, diverse):
        path = FOLDER / f"{build.__name__}-format{FORMAT_VERSION}.h5"
        if not path.exists():
            (agent := iterate(build(), 2)).save(path)
            path.with_suffix(".json").write_text(json.dumps(facts_of(agent)) + "\n")


if __name__ == "__main__":
    main()

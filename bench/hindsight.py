"""Success rates on the goal tasks with the shipped presets, with hindsight and without, as a Markdown table.

    python bench/hindsight.py          # every row
    python bench/hindsight.py sac tqc

A row is met if 4 of its 5 seeds succeed in 90% of the episodes with hindsight, and 4 stay under its limit without.
The exit status is 1 if a row is missed.
"""

import argparse
import sys

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS

TARGET = 0.9
SEEDS = 5
NEEDED = 4
# The task, the most steps allowed, and the limit without hindsight.
ROWS = {
    "dqn": ("BitFlip-v0", 50_000, 0.1),
    "sac": ("PointReach-v0", 20_000, 0.3),
    "tqc": ("PointReach-v0", 20_000, 0.3),
}


def success_rate(name, seed, hindsight):
    env, budget, _ = ROWS[name]
    with ALGORITHMS[name](env, seed=seed, threads=1, hindsight=hindsight) as agent:
        agent.learn()
    if agent.steps > budget:
        raise ValueError(f"{agent!r} took {agent.steps:,} steps, over its budget of {budget:,}")
    return fastrl.evaluate(agent.policy, env, episodes=100, seed=seed, engine="gymnasium").success_rate


def print_row(name, seeds):
    """Returns whether the row is met."""
    env, budget, limit = ROWS[name]
    on, off = ([success_rate(name, seed, hindsight) for seed in seeds] for hindsight in ("future", None))
    met = min(sum(rate >= TARGET for rate in on), sum(rate < limit for rate in off)) >= NEEDED
    rates = (", ".join(f"{rate:.0%}" for rate in each) for each in (on, off))
    print("|", " | ".join([name.upper(), env, f"{budget:,}", *rates, "yes" if met else "**no**"]), "|", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ALGORITHM")
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    options = parser.parse_args()
    for name in set(options.names) - ROWS.keys():
        parser.error(f"no row for {name!r}; expected one of {', '.join(ROWS)}")
    print("| Algorithm | Task | Budget | With hindsight | Without | Met |")
    print("|---|---|--:|---|---|---|", flush=True)
    seeds = range(options.first_seed, options.first_seed + SEEDS)
    results = [print_row(name, seeds) for name in options.names or ROWS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

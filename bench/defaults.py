"""The adapted defaults against the plain ones, on tasks without their presets, as a Markdown table.

    python bench/defaults.py           # every row
    python bench/defaults.py ppo dqn

A score is the median over five seeds of the deterministic policy's mean return in 50 episodes. Taxi has action masks,
and it, FrozenLake and Acrobot reward only a distant goal. The exit status is 1 unless the adapted defaults score
higher in two thirds of the rows.
"""

import argparse
import statistics
import sys

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS

SEEDS = 5
ROWS = [
    ("ppo", "CartPole-v1", 5000),
    ("ppo", "Pendulum-v1", 20_000),
    ("ppo", "Pendulum-v1", 100_000),
    ("ppo", "Acrobot-v1", 20_000),
    ("ppo", "FrozenLake8x8-v1", 200_000),
    ("ppo", "Taxi-v4", 200_000),
    ("ppo", "Hopper-v5", 100_000),
    ("trpo", "CartPole-v1", 5000),
    ("vpg", "CartPole-v1", 5000),
    ("pqn", "Acrobot-v1", 50_000),
    ("dqn", "CartPole-v1", 2000),
    ("dqn", "Taxi-v4", 30_000),
    ("td3", "Pendulum-v1", 3000),
    ("sac", "Pendulum-v1", 3000),
    ("sac", "Acrobot-v1", 30_000),
]


def score(name, env, steps, seed, preset):
    with ALGORITHMS[name](env, total_steps=steps, seed=seed, threads=1, preset=preset) as agent:
        agent.learn()
    return fastrl.evaluate(agent.policy, env, episodes=50, seed=seed).mean


def print_row(name, env, steps, seeds):
    """Returns whether the adapted defaults score higher."""
    plain, adapted = ([score(name, env, steps, seed, preset) for seed in seeds] for preset in ("plain", False))
    digits = 2 if max(map(abs, plain + adapted)) <= 1 else 0
    cells = [
        f"{statistics.median(each):.{digits}f} ({min(each):.{digits}f} to {max(each):.{digits}f})"
        for each in (plain, adapted)
    ]
    print("|", " | ".join([name.upper(), env, f"{steps:,}", *cells]), "|", flush=True)
    return statistics.median(adapted) > statistics.median(plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ALGORITHM")
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    options = parser.parse_args()
    for name in set(options.names) - {row[0] for row in ROWS}:
        parser.error(f"no row for {name!r}")
    print("| Algorithm | Task | Steps | Plain (range) | Adapted (range) |")
    print("|---|---|--:|--:|--:|", flush=True)
    seeds = range(options.first_seed, options.first_seed + SEEDS)
    wins = [print_row(*row, seeds) for row in ROWS if not options.names or row[0] in options.names]
    sys.exit(0 if 3 * sum(wins) >= 2 * len(wins) else 1)


if __name__ == "__main__":
    main()

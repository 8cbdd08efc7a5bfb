"""Reruns the learning rows with the shipped presets, and prints them as a Markdown table.

    python bench/learning.py                   # every row
    python bench/learning.py ppo es:Pendulum   # ALGORITHM or ALGORITHM:START_OF_THE_ID

Each file in bench/learning/ holds one algorithm's rows; `Row` lists their keys. The exit status is 1 if a row is
missed. Rows that need other projects' files find them in the folder FASTRL_TEST_DATA, and are skipped without it.
"""

import argparse
import dataclasses
import os
import sys
import time
import tomllib
from pathlib import Path

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS


@dataclasses.dataclass(frozen=True)
class Row:
    algorithm: str
    env: str
    score: float  # the mean return to reach, with the deterministic policy in Gymnasium's own environment
    steps: int  # the most training steps allowed
    seeds: int = 5
    needed: int = 4  # seeds that must reach the score
    episodes: int = 100
    arguments: dict = dataclasses.field(default_factory=dict)  # for the agent, besides its seed
    files: dict = dataclasses.field(default_factory=dict)  # further arguments, which name files in FASTRL_TEST_DATA

    @property
    def paths(self):
        return {name: Path(os.environ.get("FASTRL_TEST_DATA", ""), file) for name, file in self.files.items()}


def read_rows():
    for file in sorted(Path(__file__).with_suffix("").glob("*.toml")):
        for row in tomllib.loads(file.read_text(encoding="utf-8"))["rows"]:
            yield Row(file.stem, **row)


def is_selected(row, pattern):
    algorithm, _, env = pattern.partition(":")
    return row.algorithm == algorithm and row.env.startswith(env)


def train_and_score(row, seed, threads):
    with ALGORITHMS[row.algorithm](row.env, seed=seed, threads=threads, **row.arguments, **row.paths) as agent:
        agent.learn()
    if agent.steps > row.steps:
        sys.exit(f"{agent!r} took {agent.steps:,} steps, over its budget of {row.steps:,}")
    result = fastrl.evaluate(agent.policy, row.env, episodes=row.episodes, seed=seed, engine="gymnasium")
    return result.mean, agent.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="ALGORITHM[:ENV]")
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    parser.add_argument("--threads", type=int, default=1, help="results depend on TensorFlow's thread count")
    options = parser.parse_args()
    rows = list(read_rows())
    for pattern in options.patterns:
        if not any(is_selected(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}")
    if options.patterns:
        rows = [row for row in rows if any(is_selected(row, pattern) for pattern in options.patterns)]

    print("| Algorithm | Task | Target | Budget | Steps used | Score of each seed | Reached |")
    print("|---|---|--:|--:|--:|---|---|", flush=True)
    missed = 0
    for row in rows:
        if missing := [path.name for path in row.paths.values() if not path.exists()]:
            print(f"skipped {row.algorithm}:{row.env}, since FASTRL_TEST_DATA has no {missing[0]}", file=sys.stderr)
            missed += bool(options.patterns)  # It was asked for by name.
            continue
        started = time.perf_counter()
        seeds = range(options.first_seed, options.first_seed + row.seeds)
        scores, steps = zip(*(train_and_score(row, seed, options.threads) for seed in seeds), strict=True)
        reached = sum(score >= row.score for score in scores)
        missed += reached < row.needed
        verdict = f"{reached} of {row.seeds}" + (", **missed**" if reached < row.needed else "")
        cells = [row.algorithm.upper(), row.env, f"{row.score:g}", f"{row.steps:,}", f"{max(steps):,}"]
        print("|", " | ".join([*cells, ", ".join(f"{score:.1f}" for score in scores), verdict]), "|", flush=True)
        print(f"({time.perf_counter() - started:.0f} s)", file=sys.stderr)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()

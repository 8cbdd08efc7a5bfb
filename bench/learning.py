"""Reruns the learning rows with the shipped presets or defaults, and prints them as a Markdown table.

    python bench/learning.py                   # every row
    python bench/learning.py ppo es:Pendulum   # ALGORITHM or ALGORITHM:START_OF_THE_ID

Each file in bench/learning/ holds one algorithm's rows; `Row` lists their keys. The exit status is 1 if a row is
missed. Rows that need other projects' files find them in the folder FASTRL_TEST_DATA, and are skipped without it.
Seeds run side by side, each in one thread. Scores go to stderr as they come, and a row is printed once it is whole.

BC and GAIL learn from stable-baselines' expert_cartpole.npz and expert_pendulum.npz. GAIL gets neither the
environment's reward nor a start by cloning. The rows with random play add 80,000 steps of uniform actions to the
expert's 20,000.

ES's targets and budgets for InvertedPendulum, Swimmer and HalfCheetah come from Table 3 of Salimans et al. (2017),
where Hopper took 31,600,000 steps to reach 3,403. The comparison is not like for like. The paper used the Gym and
MuJoCo of 2017, and 64x64 networks with binned actions for Swimmer and Hopper.

LunarLander and BipedalWalker need Gymnasium's box2d extra. identity.py has the task of the shortest rows.

Pong has no sticky actions, as in the papers that its target comes from, and takes about an hour of one core. MAPPO's
row takes about 10 minutes. MiniGrid pays 1 for reaching the goal, less a little for each step.
"""

import argparse
import dataclasses
import math
import multiprocessing
import os
import sys
import time
import tomllib
import traceback
import typing
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import gymnasium
import numpy as np

import fastrl
from fastrl._base.threads import thread_count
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
    random_episodes: int = 0  # of uniform Box actions, which join the demonstrations
    below: bool = False  # whether the method is a control, which must stay under the score

    def shown(self, score):
        return f"{score:.{3 if abs(self.score) < 1 else 1}f}"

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


class Result(typing.NamedTuple):
    score: float
    steps: int
    seconds: float


def with_random_play(path, row, seed):
    """The demonstrations in that file, and then the row's random episodes."""
    env = gymnasium.make(row.env)
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(), action_head="uniform:101")
    uniform = policy.with_weights(np.zeros_like(policy.weights))
    played = fastrl.record_demonstrations(
        uniform, row.env, episodes=row.random_episodes, seed=seed, deterministic=False
    )
    both = fastrl.load_demonstrations(path), played
    parts = [(each.observations, each.actions, each.lengths, each.extras["rewards"]) for each in both]
    observations, actions, lengths, rewards = map(np.concatenate, zip(*parts, strict=True))
    return fastrl.Demonstrations(observations, actions, lengths=lengths, extras={"rewards": rewards})


def train_and_score(row, seed, threads):
    started = time.perf_counter()
    files = row.paths
    if row.random_episodes:
        files["demonstrations"] = with_random_play(files["demonstrations"], row, seed)
    with ALGORITHMS[row.algorithm](row.env, seed=seed, threads=threads, **row.arguments, **files) as agent:
        agent.learn()
    if agent.steps > row.steps:
        raise ValueError(f"{agent!r} took {agent.steps:,} steps, over its budget of {row.steps:,}")
    result = fastrl.evaluate(agent.policy, row.env, episodes=row.episodes, seed=seed, engine="gymnasium")
    return Result(result.mean, agent.steps, time.perf_counter() - started)


def results_as_they_come(rows, first_seed, threads, jobs):
    """Each row's number, a seed and its Result. A seed that fails scores NaN, so that the others go on."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        pending = {
            pool.submit(train_and_score, row, seed, threads): (number, seed)
            for number, row in enumerate(rows)
            for seed in range(first_seed, first_seed + row.seeds)
        }
        for future in as_completed(pending):
            if error := future.exception():
                traceback.print_exception(error)
            yield *pending[future], Result(math.nan, 0, 0) if error else future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def print_row(row, results):
    """Returns whether the row is met."""
    reached = sum((result.score >= row.score) != row.below for result in results)
    met = reached >= row.needed and not any(math.isnan(result.score) for result in results)
    cells = [
        row.algorithm.upper() + (", offline" if row.arguments.get("offline") else ""),
        row.env + (", with random play" if row.random_episodes else ""),
        f"{'below ' * row.below}{row.score:g}",
        f"{row.steps:,}",
        f"{max(result.steps for result in results):,}",
        ", ".join(row.shown(result.score) for result in results),
        f"{reached} of {row.seeds}" + ("" if met else ", **missed**"),
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="ALGORITHM[:ENV]")
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    parser.add_argument("--threads", type=int, default=1, help="results depend on TensorFlow's thread count")
    parser.add_argument("--jobs", type=int, help="seeds at once; by default as many as the cores can hold")
    options = parser.parse_args()
    rows = list(read_rows())
    for pattern in options.patterns:
        if not any(is_selected(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}")
    if options.patterns:
        rows = [row for row in rows if any(is_selected(row, pattern) for pattern in options.patterns)]

    missed = 0
    runnable = []
    for row in rows:
        if missing := [path.name for path in row.paths.values() if not path.exists()]:
            print(f"skipped {row.algorithm}:{row.env}, since FASTRL_TEST_DATA has no {missing[0]}", file=sys.stderr)
            missed += bool(options.patterns)  # It was asked for by name.
        else:
            runnable.append(row)

    print("| Algorithm | Task | Target | Budget | Steps used | Score of each seed | Reached |")
    print("|---|---|--:|--:|--:|---|---|", flush=True)
    jobs = options.jobs or max(thread_count(None) // options.threads, 1)
    by_row = [{} for _ in runnable]
    for number, seed, result in results_as_they_come(runnable, options.first_seed, options.threads, jobs):
        row = runnable[number]
        results = by_row[number]
        results[seed] = result
        score = row.shown(result.score)
        print(f"{row.algorithm}:{row.env} seed {seed}: {score} in {result.seconds:.0f} s", file=sys.stderr)
        if len(results) == row.seeds:
            missed += not print_row(row, [results[each] for each in sorted(results)])
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()

"""What the log of episodes costs a fast run: its speed as a share of the same run's without that log.

python bench/episode_log.py [--cpu-time]

The worst case is an episode of one step. With episodes of up to 20 steps, the cost is lost in the noise.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from unittest import mock

import fastrl
from fastrl.storage.episodes import EpisodeLog

ROUNDS = 5
RUNS = {
    "ES": ({"population": 1024, "hidden": (8,), "noise_table_size": 10**6}, 2_000_000),
    "PPO": ({"num_envs": 64, "hidden": (8,), "epochs": 1, "batch_size": 4096}, 2_000_000),
    "DQN": ({"hidden": (8,), "train_every": 64, "gradient_steps": 1}, 200_000),
}


def drop(*_):
    """A Mock would keep its arguments."""


def seconds(algorithm, length, logged, clock):
    settings, steps = RUNS[algorithm]
    agent = getattr(fastrl, algorithm)(
        "CartPole-v1",
        env_kwargs={"max_episode_steps": length},
        preset="plain",
        threads=1,
        total_steps=steps,
        **settings,
    )
    switch = contextlib.nullcontext() if logged else mock.patch.object(EpisodeLog, "add", drop)
    with tempfile.TemporaryDirectory() as folder, switch:
        started = clock()
        agent.learn(out=folder)
        return clock() - started


def main():
    clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
    for algorithm, (_, steps) in RUNS.items():
        for length in (1, 20):
            seconds(algorithm, length, True, clock)
            pairs = [[seconds(algorithm, length, logged, clock) for logged in (False, True)] for _ in range(ROUNDS)]
            share = statistics.median(without / with_log for without, with_log in pairs)
            speed = steps / statistics.median(with_log for _, with_log in pairs)
            print(f"{algorithm}, episodes of at most {length}: {speed:,.0f} steps/s, {share:.0%} of the speed without")


if __name__ == "__main__":
    main()

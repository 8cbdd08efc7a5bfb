"""Start-up time, memory and growth, each beside its bound. Prints a Markdown table; needs Linux.

    python bench/footprint.py

The exit status is 1 if a bound is broken.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

import fastrl

ROUNDS = 3
FIELDS = {"obs": ((17,), "float32"), "act": ((6,), "float32"), "next_obs": ((17,), "float32"), "rew": ((2,), "float32")}


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def time_ratio(first, second):
    """The median over rounds in which the two take turns, after an untimed one."""
    return statistics.median([seconds(first) / seconds(second) for _ in range(ROUNDS + 1)][1:])


def start_up():
    with tempfile.TemporaryDirectory() as folder:

        def process(*arguments):
            return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder)

        return time_ratio(process("-m", "fastrl", "train", "ppo", "CartPole-v1"), process("-c", "import tensorflow"))


def resident():
    """Without mapped files, such as the noise table, whose pages count only once they have been read."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def memory_after_ten_times_the_run(make, steps):
    agent = make()
    before = agent.learn(steps) and resident()
    return agent.learn(9 * steps) and resident() / before


def replay_memory():
    rows = {name: np.ones((10_000, *shape), dtype) for name, (shape, dtype) in FIELDS.items()}
    before, buffer = resident(), fastrl.ReplayBuffer(1_000_000, FIELDS)
    for _ in range(100):
        buffer.add(**rows)
    return (resident() - before) / (100 * sum(column.nbytes for column in rows.values()))


def noise_tables():
    """The tables' worth of memory that four processes hold together. Each counts its share of a shared page."""
    script = "import fastrl; T = fastrl.NoiseTable; input('\\n'); t = T(25_000_000); t.noise.sum(); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    children, totals = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)], []
    for _ in range(2):
        for child in children:
            child.stdout.readline()
        totals.append(sum(psutil.Process(child.pid).memory_full_info().pss for child in children))
        for child in children:
            child.stdin.write(b"\n")
    for child in children:
        child.wait()
    return (totals[1] - totals[0]) / (4 * 25_000_000)


def growth(job_of_size, size):
    return time_ratio(job_of_size(10 * size), job_of_size(size))


def training(agent, steps):
    return lambda: agent.learn(steps)


def ppo(**settings):
    return fastrl.PPO("CartPole-v1", preset=False, batch_size=256, epochs=4, **settings)


def advantages(rows):
    values, ended = np.ones((rows // 16, 16), np.float32), np.zeros((rows // 16, 16), bool)
    return lambda: [fastrl.gae(values, values, values, ended, ended) for _ in range(200)]


def checks():
    yield "`fastrl train ppo CartPole-v1`, over `import tensorflow`", start_up(), 2.5
    yield "Tables in memory when four processes use one", noise_tables(), 1.1
    yield "A full replay buffer of 1M rows, over its payload", replay_memory(), 1.1
    for name, make, steps in (
        ("ES", lambda: fastrl.ES("CartPole-v1"), 1_000_000),
        ("PPO", ppo, 100_000),
        ("DQN", lambda: fastrl.DQN("CartPole-v1", preset=False, buffer_size=10_000), 15_000),
    ):
        yield f"{name}'s memory after ten times {steps:,} steps", memory_after_ten_times_the_run(make, steps), 1.05
    for title, job_of_size, size in (
        ("steps of PPO", lambda steps: training(ppo(), steps), 10_240),
        ("environments of PPO", lambda count: training(ppo(num_envs=count), 4 * 256 * count), 8),
        ("members of ES", lambda count: training(fastrl.ES("Pendulum-v1", population=count), 800 * count), 512),
        ("rows of `gae`", advantages, 32_768),
    ):
        yield f"Time for ten times {size:,} {title}", growth(job_of_size, size), 12


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Start-up is that of an ordinary install.
    print("| Ratio | Measured | Bound |\n|---|--:|--:|")
    broken = False
    for title, figure, bound in checks():
        print(f"| {title} | {figure:.2f} | {bound:g}{', **missed**' * (figure > bound)} |", flush=True)
        broken |= figure > bound
    sys.exit(int(broken))


if __name__ == "__main__":
    main()

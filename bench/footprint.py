"""Start-up, seeds, memory and growth, each beside its bound. Prints a Markdown table; needs Linux.

    python bench/footprint.py                      # every check
    python bench/footprint.py start growth-steps   # a group, or a single check

The group `memory` measures no time, so it needs no quiet machine. The exit status is 1 if a bound is broken.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation

import fastrl

ROUNDS = 3
FIELDS = {"obs": ((17,), "float32"), "act": ((6,), "float32"), "next_obs": ((17,), "float32"), "rew": ((2,), "float32")}
TRAIN = ("train", "ppo", "CartPole-v1", "--quiet")

# The peak from wait4 would include that of the parent, from which the process was forked.
_TRAIN_AND_REPORT = """
import re, sys
from fastrl.cli import main

main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(int("tensorflow" in sys.modules), int(peak) * 1024 / 1e6)
"""
_FIRST_ITERATION = """
import logging, logging.handlers, sys, time
sys.path.append({bench!r})
import fastrl
from workloads.convolutional import Slides

log = logging.getLogger("fastrl.kernels")
log.setLevel(logging.INFO)
log.addHandler(heard := logging.handlers.BufferingHandler(10_000))
fastrl.PPO({arguments}, preset="plain").learn(callback=lambda *_: False)
print(sum("compiling the kernel" in record.getMessage() for record in heard.buffer), time.time())
"""


def python(*arguments, **variables):
    """The last line that a new process prints, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *map(str, arguments)]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)
    return output.splitlines()[-1]


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def time_ratio(first, second):
    """The median over rounds in which the two take turns. `second` is the shorter, and compiles what both need."""
    second()
    return statistics.median(seconds(first) / seconds(second) for _ in range(ROUNDS))


def second_run():
    python("-c", _TRAIN_AND_REPORT, *TRAIN)
    imported, peak = map(float, python("-c", _TRAIN_AND_REPORT, *TRAIN).split())
    yield "Imports of TensorFlow in a second `fastrl train ppo CartPole-v1`", imported, 0
    yield "Its peak memory, in MB", peak, 350


def first_iteration(kind, arguments):
    """With no program on disk. A run that had to compile a Numba kernel does not count."""
    script = _FIRST_ITERATION.format(bench=str(Path(__file__).resolve().parent), arguments=arguments)
    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache:
            started = time.time()
            compiled, trained = map(float, python("-c", script, FASTRL_CACHE_DIR=cache).split())
        if not compiled:
            break
    yield f"Seconds until a first run of PPO with {kind} has done an iteration", trained - started, 20


def seeds(title, *flags):
    train = functools.partial(python, "-m", "fastrl", *TRAIN)
    train("--threads", 1)  # Puts kernels and programs on disk.
    in_turn = sum(seconds(functools.partial(train, *flags, "--seed", seed, "--threads", 1)) for seed in range(4))
    together = seconds(lambda: train(*flags, "--seeds", "0-3"))
    yield f"`--seeds 0-3` over four runs in turn on one thread: {title}", together / in_turn, 0.6


def resident():
    """Without mapped files, such as the noise table, whose pages count only once they have been read."""
    gc.collect()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def long_run(name, steps, **settings):
    agent = getattr(fastrl, name)("CartPole-v1", **settings).learn(steps)
    before = resident()
    agent.learn(9 * steps)
    yield f"{name}'s memory after ten times {steps:,} steps", resident() / before, 1.05


def many_agents():
    """Each trains once, so that it needs a program of its own."""
    shapes = itertools.product(range(4, 29), range(4, 24))
    sizes = {"num_envs": 1, "rollout_steps": 32, "batch_size": 32, "epochs": 1}
    memory = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FASTRL_CACHE_DIR"] = cache
        for count, hidden in enumerate(shapes, 1):
            with fastrl.PPO("CartPole-v1", preset="plain", hidden=hidden, **sizes) as agent:
                agent.learn(32)
            if count in (100, 500):
                memory.append(resident())
    yield "Memory after 500 agents of different shapes, over that after 100", memory[1] / memory[0], 1.05


def replay_memory():
    rows = {name: np.ones((10_000, *shape), dtype) for name, (shape, dtype) in FIELDS.items()}
    fastrl.ReplayBuffer(1, FIELDS)  # Its imports are not its memory.
    before = resident()
    buffer = fastrl.ReplayBuffer(1_000_000, FIELDS)
    for _ in range(100):
        buffer.add(**rows)
    payload = 100 * sum(column.nbytes for column in rows.values())
    yield "A full replay buffer of 1M rows, over its payload", (resident() - before) / payload, 1.1


class Static(gymnasium.Env):
    """Frames of noise, none of which comes twice, in episodes of 200 steps."""

    observation_space = spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = spaces.Discrete(2)

    def observe(self):
        return self.np_random.bit_generator.random_raw(84 * 84 // 8).view(np.uint8).reshape(84, 84)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 0.0, self.time == 200, False, {}


def stacked():
    return FrameStackObservation(Static(), 4, padding_type="zero")


def stacked_in_dict():
    env = stacked()
    space = spaces.Dict(image=env.observation_space, speed=spaces.Box(0, 1, (3,)))
    return TransformObservation(env, lambda image: {"image": image, "speed": env.np_random.random(3)}, space)


def frame_replay(title, env, steps=20_000, **settings):
    """The growth of the whole process, while DQN fills its replay and overwrites half of it. It takes no updates."""
    settings |= {
        "preset": "plain",
        "convolutions": "1:8:8",
        "hidden": (),
        "num_envs": 8,
        "train_every": 8,
        "threads": 1,
    }
    agent = fastrl.DQN(env, buffer_size=steps, learning_starts=10**9, total_steps=10**9, **settings).learn(8)
    before = resident()
    agent.learn(steps * 3 // 2)
    title = f"A replay of stacks of four 84x84 frames, over one frame a step: {title}"
    yield title, (resident() - before) / (steps * 84 * 84), 1.15
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.h5"))
        yield "Its checkpoint, over the same", path.stat().st_size / (steps * 84 * 84), 1.15


def noise_tables():
    """The tables' worth of memory that four processes hold together. Each counts its share of a shared page."""
    table = f"T(25_000_000, seed={os.getpid()})"  # One that no other process on the machine shares.
    script = f"import fastrl; T = fastrl.NoiseTable; input('\\n'); t = {table}; t.noise.sum(); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    children = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    totals = []
    for _ in range(2):
        for child in children:
            child.stdout.readline()
        totals.append(sum(psutil.Process(child.pid).memory_full_info().pss for child in children))
        for child in children:
            child.stdin.write(b"\n")
    for child in children:
        child.wait()
    yield "Tables in memory when four processes use one", (totals[1] - totals[0]) / (4 * 25_000_000), 1.1


def growth(title, job_of_size, size):
    yield f"Time for ten times {size:,} {title}", time_ratio(job_of_size(10 * size), job_of_size(size)), 12


def ppo(**settings):
    return fastrl.PPO("CartPole-v1", preset="plain", batch_size=256, epochs=4, **settings)


def ppo_steps(steps):
    return lambda: ppo().learn(steps)


def ppo_environments(count):
    return functools.partial(ppo(num_envs=count).learn, 4 * 256 * count)


def es_members(count):
    return functools.partial(fastrl.ES("Pendulum-v1", population=count).learn, 800 * count)


def learn_calls(count, with_folder=False):
    """Of a new agent each time, since a cost that grows with the history is what this looks for."""

    def job():
        agent = ppo(num_envs=1, total_steps=10**9)
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(count):
                agent.learn(1024, out=folder if with_folder else None)

    return job


def gae_rows(rows):
    values = np.ones((rows // 16, 16), np.float32)
    ended = np.zeros((rows // 16, 16), bool)
    return lambda: [fastrl.gae(values, values, values, ended, ended) for _ in range(200)]


check = functools.partial
CHECKS = {
    "start-second-run": second_run,
    "start-memory": check(first_iteration, "an LSTM", '"CartPole-v1", recurrent="lstm"'),
    "start-convolutions": check(first_iteration, "convolutions", 'Slides, convolutions="nature", rollout_steps=16'),
    "seeds-short": check(seeds, "PPO's preset for CartPole-v1"),
    "seeds-long": check(seeds, "the same for 1M steps", "--total-steps", "1e6"),
    "memory-noise": noise_tables,
    "memory-replay": replay_memory,
    "memory-frame-stack": check(frame_replay, "`frame_stack=4`", Static, frame_stack=4),
    "memory-frame-wrapper": check(frame_replay, "`FrameStackObservation`", stacked),
    "memory-frame-dict": check(frame_replay, "the same in a Dict with floats", stacked_in_dict),
    "memory-es": check(long_run, "ES", 1_000_000),
    "memory-ppo": check(long_run, "PPO", 100_000, preset="plain", batch_size=256, epochs=4),
    "memory-dqn": check(long_run, "DQN", 15_000, preset="plain", buffer_size=10_000, total_steps=200_000),
    "memory-agents": many_agents,
    "growth-steps": check(growth, "steps of PPO", ppo_steps, 20_480),
    "growth-calls": check(growth, "calls of `learn`", learn_calls, 20),
    "growth-calls-out": check(growth, "calls of `learn(out=...)`", check(learn_calls, with_folder=True), 20),
    "growth-environments": check(growth, "environments of PPO", ppo_environments, 8),
    "growth-population": check(growth, "members of ES", es_members, 512),
    "growth-rows": check(growth, "rows of `gae`", gae_rows, 32_768),
}


def figures_of(name):
    """(title, figure, bound) for each line of the check."""
    return list(CHECKS[name]())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"default: {', '.join(CHECKS)}")
    chosen = []
    for wanted in parser.parse_args().names or CHECKS:
        if not (names := [name for name in CHECKS if wanted in (name, name.partition("-")[0])]):
            parser.error(f"unknown check {wanted!r}; expected {', '.join(CHECKS)}")
        chosen += names
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Start-up is that of an ordinary install.
    print("| Figure | Measured | Bound |\n|---|--:|--:|", flush=True)
    broken = False
    # A process for each check, so that none fills memory that an earlier one has freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in chosen:
            for title, figure, bound in pool.submit(figures_of, name).result():
                shown = f"{figure:.2f}" if 0 < figure < 100 else f"{figure:.0f}"
                print(f"| {title} | {shown} | {bound:g}{', **missed**' * (figure > bound)} |", flush=True)
                broken |= figure > bound
    sys.exit(int(broken))


if __name__ == "__main__":
    main()

"""What a generation of ES costs its coordinator on Ray, and what follows for 1,000 cores. Prints Markdown tables.

    python bench/cluster.py

The work is that of the ES paper: Humanoid, a 256x256 network and 10,000 episodes. A local Ray runs the very tasks that
25 machines of 40 cores would be dealt. Neither their messages nor the coordinator's work depend on an episode's
length, so episodes are cut after one step, and a step's cost is measured apart.
"""

import dataclasses
import time

import numpy as np

import fastrl
from fastrl.rollouts.cluster.engine import seating

ENV, POPULATION, ROUNDS = "Humanoid-v5", 10_000, 5
MACHINES, CORES_EACH, BYTES_PER_SECOND = 25, 40, 1.25e9
SETTINGS = {"hidden": (256, 256), "activation": "tanh", "sigma": 0.02, "observation_stats_rate": 0.01, "preset": False}


def generation_costs(seats=None):
    """Medians of tasks, bytes (broadcast, sent, received) and the coordinator's CPU seconds, with all its threads."""
    agent = fastrl.ES(ENV, cluster="local", population=POPULATION, max_episode_steps=1, **SETTINGS)
    if seats:
        agent.run.envs._seating = lambda: (seats, 1)
    totals = []
    for _ in range(ROUNDS + 1):
        agent.learn(1)
        totals.append([*dataclasses.astuple(agent.run.envs.traffic), time.process_time()])
    return np.median(np.diff(totals, axis=0), axis=0)


def seconds_per_step():
    agent = fastrl.ES(ENV, threads=1, population=256, **SETTINGS).learn(1)
    steps, started = agent.steps, time.process_time()
    agent.learn(30_000)
    return (time.process_time() - started) / (agent.steps - steps)


def main():
    step, cores = seconds_per_step(), MACHINES * CORES_EACH
    print("| Dealt for | Tasks | To each machine | To all tasks | Back from all tasks | Coordinator's CPU time |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, seats in {"This machine": None, f"{cores:,} cores": seating([CORES_EACH] * MACHINES, True)[0]}.items():
        tasks, *sizes, coordinator = generation_costs(seats)
        kilobytes = " | ".join(f"{size / 1000:,.0f} kB" for size in sizes)
        print(f"| {title} | {tasks:.0f} | {kilobytes} | {coordinator:.2f} s |", flush=True)

    network = (MACHINES * sizes[0] + sizes[1] + sizes[2]) / BYTES_PER_SECOND
    print(f"\nA step takes {step * 1e6:.0f} us on one core, and the messages {network:.3f} s. Projection:\n")
    print(f"| Steps in an episode | One core | {cores:,} cores | Speed-up |\n|--:|--:|--:|--:|")
    for length in (100, 1000):
        alone = POPULATION * length * step
        together = alone / cores + length * step + coordinator + network  # The last episode may end alone.
        print(f"| {length:,} | {alone:,.0f} s | {together:.1f} s | {alone / together:.0f}x |")


if __name__ == "__main__":
    main()

"""Sets ES with `noise_rank=1` against ordinary noise: the speed of whole generations, and the scores of the presets.

python bench/low_rank.py

Speeds are medians of seven rounds on Pendulum-v1, and scores are for seeds 0 to 4.
"""

import statistics
import time

import fastrl

ROUNDS = 7
RANKS = (None, 1)
# By the width of two hidden layers.
POPULATIONS = {64: 1024, 256: 128, 512: 128, 1024: 128}
TASKS = ("CartPole-v1", "MountainCarContinuous-v0", "Pendulum-v1")


def speed(agent):
    """Steps a second in one generation."""
    before = agent.steps
    started = time.perf_counter()
    agent.learn(1)
    return (agent.steps - before) / (time.perf_counter() - started)


def print_speeds():
    print("| Hidden layers | Ordinary noise, steps/s | `noise_rank=1`, steps/s | Ratio (range) |\n|---|--:|--:|--:|")
    for width, population in POPULATIONS.items():
        settings = {"preset": False, "hidden": (width, width), "population": population, "total_steps": 10**9}
        agents = [fastrl.ES("Pendulum-v1", noise_rank=rank, **settings).learn(1) for rank in RANKS]
        rounds = [[speed(agent) for agent in agents] for _ in range(ROUNDS)]
        ordinary, low_rank = map(statistics.median, zip(*rounds, strict=True))
        ratios = [after / before for before, after in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {width}x{width} | {ordinary:,.0f} | {low_rank:,.0f} | {ratio} |", flush=True)


def print_scores():
    print("\n| Task | `noise_rank=1`, score of each seed |\n|---|---|")
    for env in TASKS:
        policies = [fastrl.ES(env, noise_rank=1, seed=seed).learn().policy for seed in range(5)]
        results = [fastrl.evaluate(policy, env, episodes=100, engine="gymnasium") for policy in policies]
        print(f"| {env} | {', '.join(f'{result.mean:.1f}' for result in results)} |", flush=True)


if __name__ == "__main__":
    print_speeds()
    print_scores()

"""Shows each off-policy option at its job, beside the same agent without it, over five seeds.

python bench/off_policy_options.py [chain] [teacher] [expert] [players]
"""

import argparse
import math
import sys
from pathlib import Path

import fastrl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.tasks import off_policy as tasks


def steps_to_reach(agent, env, score, every):
    """The first multiple of `every` steps at which the deterministic policy has that mean return."""
    while agent.steps < agent.settings.total_steps:
        agent.learn(every)
        if fastrl.evaluate(agent.policy, env, episodes=50, seed=agent.settings.seed).mean >= score:
            return agent.steps
    return math.inf


def chain(seed):
    env, title = tasks.chain(60), "Chain of 60, return after 40,000 steps (near end 6.9, far end 12)"
    shared = {"hidden": (16, 16), "total_steps": 40_000, "train_every": 128, "n_step": 3, "seed": seed, "threads": 1}
    noisy = {"param_noise": True, "param_noise_target": 0.05, "param_noise_adapt_every": 4}
    for name, options in {"epsilon-greedy": {}, "parameter noise": noisy}.items():
        agent = fastrl.DQN(env, learning_rate=1e-3, **shared, **options).learn()
        yield f"{title}: {name}", fastrl.evaluate(agent.policy, env).mean


def teacher(seed):
    env, title = "MountainCar-v0", "MountainCar, steps to -130"
    yield (
        f"{title}: DQN alone",
        steps_to_reach(fastrl.DQN(env, total_steps=200_000, seed=seed, threads=1), env, -130, 2048),
    )
    taught = fastrl.DQN(env, total_steps=200_000, seed=seed, threads=1, feedback=tasks.push_along)
    yield f"{title}: with a teacher on one step in ten", steps_to_reach(taught, env, -130, 2048)


def expert(seed):
    env, title = "Pendulum-v1", "Pendulum, steps to -200"
    alone = fastrl.DDPG(env, total_steps=20_000, seed=seed, threads=1)
    yield f"{title}: DDPG alone", steps_to_reach(alone, env, -200, 256)
    guided = fastrl.DDPG(
        env, total_steps=20_000, seed=seed + 1000, threads=1, expert=alone.learn(max(0, 8_000 - alone.steps))
    )
    yield f"{title}: with that agent after 8,000 steps as expert", steps_to_reach(guided, env, -200, 256)


def players(seed):
    agent = fastrl.DDPG(tasks.TwoPlayers, players=2, action_noise_std=0.5, seed=seed, threads=1).learn(6_000)
    error, payoff = tasks.payoff_errors(agent)
    yield "Two players: the joint critic's RMS error over the payoff's deviation", error
    yield "Two players: the actors' payoff (best 0, random play -0.83)", payoff


def main():
    experiments = {experiment.__name__: experiment for experiment in (chain, teacher, expert, players)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(experiments))
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    options = parser.parse_args()
    print("| Experiment | Each seed |\n|---|---|")
    for name in options.names:
        runs = [dict(experiments[name](options.first_seed + i)) for i in range(5)]
        for title in runs[0]:
            cells = (f"{run[title]:,}" if isinstance(run[title], int) else f"{run[title]:.3g}" for run in runs)
            print(f"| {title} | {'; '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Sets users' functions against the built-in 64x64 network: the speed of whole training, as a ratio in one run.

python bench/own_network.py

One function is the built-in network as a user would write it. The other computes the same, but is no plain chain of
layers, so it shows the speed of the general way. It exits with 1 if the first is below 90%.

The three take turns for 15 rounds.
"""

import statistics
import sys
import time

import tensorflow as tf

import fastrl

ROUNDS = 15
TARGET = 0.9
# Each with the steps of a round.
RUNS = (
    (fastrl.PPO, "CartPole-v1", 100_000),
    (fastrl.PPO, "Pendulum-v1", 100_000),
    (fastrl.SAC, "Pendulum-v1", 2_000),
    (fastrl.DQN, "CartPole-v1", 20_000),
    (fastrl.ES, "Pendulum-v1", 3_000_000),
)


def functions_like(settings):
    activation = getattr(tf.nn, settings.activation)

    def chain(layers, observation):
        x = observation
        for name in ("first", "second"):
            x = layers.dense(name, x, 64)
            x = activation(layers.layer_norm(f"{name}_norm", x) if getattr(settings, "layer_norm", False) else x)
        return x

    return chain, lambda layers, observation: tf.identity(chain(layers, observation))


def speed(agent, steps):
    before = agent.steps
    started = time.perf_counter()
    agent.learn(steps)
    return (agent.steps - before) / (time.perf_counter() - started)


def main():
    print("| Run | Built-in, steps/s | A user's chain (range) | The general way (range) |\n|---|--:|--:|--:|")
    shares = []
    for algorithm, env, steps in RUNS:
        settings = {"preset": "plain", "total_steps": 10**9}
        built_in = algorithm(env, **settings)
        agents = [built_in, *(algorithm(env, network=own, **settings) for own in functions_like(built_in.settings))]
        assert [bool(agent.run.actor.spec.torso.chain) for agent in agents[1:]] == [True, False]
        rounds = [[speed(agent, steps) for agent in agents] for _ in range(1 + ROUNDS)][1:]
        ratios = [[each[i] / each[0] for each in rounds] for i in (1, 2)]
        cells = [f"{statistics.median(own):.2f} ({min(own):.2f}-{max(own):.2f})" for own in ratios]
        usual = statistics.median(each[0] for each in rounds)
        print(f"| {algorithm.__name__}, {env} | {usual:,.0f} | {' | '.join(cells)} |", flush=True)
        shares.append(statistics.median(ratios[0]))
    return min(shares) < TARGET


if __name__ == "__main__":
    sys.exit(main())

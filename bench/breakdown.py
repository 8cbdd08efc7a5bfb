"""Where the time of each training workload goes, and how near each part is to this machine's limit.

    python bench/breakdown.py [WORKLOAD ...]

Collection is the time in the engine, and the update that in TensorFlow or in ES's sum of noise. Preparation is that in
the array kernels and in passes for values. Python is all the rest. A part's rate counts only the multiplications of
its networks' layers, and is set against a large float32 matrix product on all cores.
"""

import collections
import functools
import sys
import time

import numpy as np
from peers import load_workload

import fastrl
from fastrl.algorithms.core.agent import Agent
from fastrl.arrays import RunningStats, TransitionBuffer
from fastrl.graphs.runtime import tf
from fastrl.policies.network import NetworkSpec
from fastrl.policies.policy import actor_of
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.stepped_engine import SteppedEngine

ROUNDS = 5
# An update's work on its minibatch, in forward passes of a network of the policy's size. A backward pass counts as two.
PASSES = {
    "es": 0,
    **dict.fromkeys(("ppo-default", "ppo-wide", "ppo-pendulum", "python-env"), 6),
    "convolutional": 3,
    "dqn": 4,
    **dict.fromkeys(("ddpg", "ddpg-large"), 10),
    "sac-large": 16,
}
spent, agents, _running = collections.Counter(), [], []


def book(part, owner, *names):
    """From now on, the outermost calls of these functions count as that part."""

    def timed(function, *arguments, **keywords):
        _running.append(time.perf_counter())
        try:
            return function(*arguments, **keywords)
        finally:
            started = _running.pop()
            spent[part] += 0 if _running else time.perf_counter() - started

    for name in names:
        setattr(owner, name, functools.wraps(own := getattr(owner, name))(lambda *a, _f=own, **k: timed(_f, *a, **k)))


def instrument():
    from fastrl.algorithms.on_policy import learner
    from fastrl.graphs.tables import Table

    for engine in (CompiledEngine, SteppedEngine):
        book("collection", engine, "collect", "play")
    book("update", type(tf.function(lambda: 0).get_concrete_function().inference_fn), "call_flat")
    book("update", fastrl.NoiseTable, "weighted_sum")
    book("preparation", learner, "gae", "center_advantages")
    book("preparation", NetworkSpec, "trace")
    book("preparation", Table, "shuffled")
    book("preparation", RunningStats, "update", "merge_moments")
    book("preparation", TransitionBuffer, "add", "sample")
    learn = Agent.learn
    Agent.learn = lambda agent, steps: agents.append(agent) or learn(agent, steps)


def matrix_product_rate():
    matrix, times = np.ones((2048, 2048), np.float32), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def main():
    limit = matrix_product_rate()
    instrument()
    print(f"The matrix product runs at {limit / 1e9:.0f} GFLOP/s.\n")
    print("| Workload | Collection | Preparation | Update | Python | Collection's rate | Update's rate |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or PASSES:
        rounds = load_workload(name).ours()
        before = [next(rounds) for _ in range(2)][-1]
        spent.clear()
        started = time.perf_counter()
        steps, updates = np.subtract([next(rounds) for _ in range(ROUNDS)][-1], before)
        total, agent = time.perf_counter() - started, agents[-1]
        spent["python"] = total - spent.total()
        flops = 2 * actor_of(agent.policy).spec.multiplications
        rows = updates * getattr(agent.settings, "batch_size", 0) * PASSES[name]
        shares = [f"{spent[part] / total:.0%}" for part in ("collection", "preparation", "update", "python")]
        rates = [
            f"{flops * count / spent[part] / limit:.0%}" if count else ""
            for count, part in ((steps, "collection"), (rows, "update"))
        ]
        print("|", " | ".join([name, *shares, *rates]), "|", flush=True)


if __name__ == "__main__":
    main()

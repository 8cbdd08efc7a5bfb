"""Where the time of each workload goes, and how near each part is to this machine's limit.

    python bench/breakdown.py [WORKLOAD ...]

Collection is the time in the engine, and the update that in the runner or in ES's sum of noise. Preparation is that in
the array kernels and in passes for values. An off-policy burst collects and updates in one call, which counts as the
update. Python is all the rest. A part's rate counts only the multiplications of its networks' layers, and is set
against a large float32 matrix product on all cores. The array workloads are set against one core's copy of a large
array, by the bytes that they must read and write.

Small networks cannot reach the limit. Their activations and Adam take time but do not count, and a small step stays on
one core because handing it over would cost more. Replay sampling waits for scattered rows rather than for bandwidth,
and in `gae` each step waits for the next. The shares hold within a few points from run to run, but on shared cores a
rate can double.
"""

import collections
import functools
import statistics
import sys
import time
import timeit

import numpy as np
from peers import load_workload

import fastrl
from fastrl.arrays import RunningStats, TransitionBuffer
from fastrl.graphs.library import tf
from fastrl.graphs.runner import Runner
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.policy import actor_of
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.stepped_engine import SteppedEngine
from fastrl.training import advantages, bursts
from fastrl.training.agent import Agent
from fastrl.updates.tables import Table

ROUNDS = 5
# An update's work on its minibatch, in forward passes of a network of the policy's size. A backward pass counts as two.
PASSES = {
    "es": 0,
    **dict.fromkeys(("ppo-default", "ppo-wide", "ppo-pendulum", "python-env"), 6),
    "convolutional": 2.65,  # The image needs no gradient, and the first layer is 35% of a pass.
    "trpo": 0,  # Not counted, since its line search varies.
    "dqn": 4,
    **dict.fromkeys(("ddpg", "ddpg-large"), 10),
    "sac-large": 16,
}
# The bytes read and written for each unit of work: a sample of 256 rows, or one element.
BYTES = {
    "uniform": 256 * 2 * 168,
    "prioritized": 256 * 2 * (168 + 8),
    "gae": 3 * 4 + 2 + 2 * 4,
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
    for engine in (CompiledEngine, SteppedEngine):
        book("collection", engine, "collect", "play")
    book("update", Runner, "scan")
    book("update", bursts._Burst, "play")
    book("update", fastrl.NoiseTable, "weighted_sum")
    book("preparation", advantages, "gae", "center_advantages")
    book("preparation", NetworkSpec, "trace")
    book("preparation", Table, "shuffled")
    book("preparation", RunningStats, "update", "merge_moments")
    book("preparation", TransitionBuffer, "add", "sample")
    learn = Agent.learn
    Agent.learn = lambda agent, steps: agents.append(agent) or learn(agent, steps)


def matrix_product_rate():
    """Of the faster library, since NumPy's BLAS does not use the widest vectors of every CPU."""
    matrices = np.ones((2048, 2048), np.float32), tf.ones((2048, 2048))
    seconds = [min(timeit.repeat(lambda each=each: each @ each, number=1, repeat=16)) for each in matrices]
    return 2 * 2048**3 / min(seconds)


def copying_rate():
    source, target = np.ones((2, 2**28), np.uint8)
    return 2 * source.nbytes / min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=8))


def show_arrays(names):
    limit = copying_rate()
    print(f"A copy reads and writes {limit / 1e9:.0f} GB/s.\n\n| Workload | Its rate |\n|---|--:|")
    for name in names:
        rounds = load_workload(name).ours()
        units, _ = next(rounds)
        seconds = statistics.median(timeit.repeat(rounds.__next__, number=1, repeat=ROUNDS))
        print(f"| {name} | {BYTES[name] * units / seconds / limit:.0%} |", flush=True)
    print()


def show_training(names):
    limit = matrix_product_rate()
    instrument()
    print(f"The matrix product runs at {limit / 1e9:.0f} GFLOP/s.\n")
    print("| Workload | Collection | Preparation | Update | Python | Collection's rate | Update's rate |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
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
            f"{flops * count / spent[part] / limit:.0%}" if count and spent[part] else ""
            for count, part in ((steps, "collection"), (rows, "update"))
        ]
        print("|", " | ".join([name, *shares, *rates]), "|", flush=True)


def main():
    chosen = sys.argv[1:] or [*BYTES, *PASSES]
    if unknown := set(chosen) - {*BYTES, *PASSES}:
        sys.exit(f"unknown workload {min(unknown)!r}; expected {', '.join([*BYTES, *PASSES])}")
    for show, known in ((show_arrays, BYTES), (show_training, PASSES)):
        if names := [name for name in chosen if name in known]:
            show(names)


if __name__ == "__main__":
    main()

"""Replay sampling against cpprb and GAE against Stable-Baselines3, taking turns in one run.

pip install cpprb stable-baselines3 && python bench/kernel_peers.py
"""

import statistics
import time

import numpy as np

import fastrl

ROWS = 1_000_000
BATCH = 256
SHAPES = {"obs": (17,), "act": (6,), "rew": (1,), "next_obs": (17,), "done": (1,)}


def filled(prioritized):
    import cpprb

    name = "PrioritizedReplayBuffer" if prioritized else "ReplayBuffer"
    ours = getattr(fastrl, name)(ROWS, {key: (shape, "float32") for key, shape in SHAPES.items()})
    peer = getattr(cpprb, name)(ROWS, {key: {"shape": shape, "dtype": np.float32} for key, shape in SHAPES.items()})
    rng = np.random.default_rng(0)
    for _ in range(10):
        rows = {key: rng.random((ROWS // 10, *shape), np.float32) for key, shape in SHAPES.items()}
        ours.add(**rows)
        peer.add(**rows)
    return ours, peer


def uniform():
    ours, peer = filled(prioritized=False)
    return lambda: ours.sample(BATCH), lambda: peer.sample(BATCH), 1


def prioritized():
    ours, peer = filled(prioritized=True)
    priorities = np.random.default_rng(1).uniform(0.1, 2, ROWS)
    for buffer in (ours, peer):
        buffer.update_priorities(np.arange(ROWS), priorities)
    fresh = priorities[:BATCH].astype(np.float32)
    return (
        lambda: ours.update_priorities(ours.sample(BATCH, beta=0.4)["indices"], fresh),
        lambda: peer.update_priorities(peer.sample(BATCH, beta=0.4)["indexes"], fresh),
        1,
    )


def gae():
    import torch
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    torch.set_num_threads(1)
    rng, steps, envs = np.random.default_rng(0), 2048, 16
    rewards, values = rng.random((steps, envs), np.float32), rng.random((steps + 1, envs), np.float32)
    ended, never = rng.random((steps, envs)) < 0.01, np.zeros((steps, envs), bool)
    peer = RolloutBuffer(steps, Discrete(2), Discrete(2), "cpu", gae_lambda=0.95, gamma=0.99, n_envs=envs)
    peer.rewards[:], peer.values[:], peer.episode_starts[1:] = rewards, values[:-1], ended[:-1]
    last_values = torch.from_numpy(values[-1])

    def ours():
        return fastrl.gae(rewards, values[:-1], values[1:], ended, never, gamma=0.99, gae_lambda=0.95)

    def theirs():
        peer.compute_returns_and_advantage(last_values, ended[-1])

    theirs()
    np.testing.assert_allclose(ours(), (peer.advantages, peer.returns), atol=1e-3)
    return ours, theirs, steps * envs


def calls_per_second(call, seconds=0.25):
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        calls += 1
    return calls / elapsed


def main():
    print("| Workload | fastrl, per second | Peer, per second | Ratio (range) | Target |\n|---|---|---|---|---|")
    for workload, target in ((uniform, 5), (prioritized, 4), (gae, 50)):
        *calls, work = workload()
        _warm_up, *rounds = ([work * calls_per_second(call) for call in calls] for _ in range(8))
        ours, peer = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        ratios = [own / other for own, other in rounds]
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
        print(f"| {workload.__name__} | {ours:,.0f} | {peer:,.0f} | {spread} | {target}x |", flush=True)


if __name__ == "__main__":
    main()

"""HalfCheetah in fastrl beside bare mj_step on the same cores, taking turns. Prints a Markdown table.

python bench/mujoco_limit.py

What physics costs depends on the contacts, so the bare side plays actions of the same kind as the other.
"""

import statistics
import time

import gymnasium
import mujoco
import numpy as np
from mujoco import rollout

import fastrl
from fastrl._base.threads import run_on_threads, thread_count

ENV, ROUNDS, STEPS, NUM_ENVS = "HalfCheetah-v5", 7, 500, 32
ORIGINAL = gymnasium.make(ENV).unwrapped


def bare(actions):
    """Plays (environments, steps, 6) actions in MuJoCo's own C loop, a share on each core, with no rewards."""
    model, threads = ORIGINAL.model, thread_count(None)
    controls = actions.repeat(ORIGINAL.frame_skip, axis=1)
    starts = np.array([[0, *(ORIGINAL.reset(seed=i), ORIGINAL.state_vector())[1]] for i in range(len(actions))])
    simulators = [mujoco.MjData(model) for _ in range(threads)]
    runners = [rollout.Rollout(nthread=0) for _ in range(threads)]

    def run(thread):
        runners[thread].rollout(model, simulators[thread], starts[thread::threads], controls[thread::threads])

    return lambda: run_on_threads(run, threads)


def stepping():
    envs, actions = fastrl.make_vec(ENV, NUM_ENVS), np.random.default_rng(0).uniform(-1, 1, (STEPS, NUM_ENVS, 6))

    def run():
        envs.reset(seed=0)
        for action in actions:
            envs.step(action)

    return run, bare(actions.swapaxes(0, 1))


def evolution():
    agent = fastrl.ES(ENV, preset=False, population=NUM_ENVS, max_episode_steps=STEPS, learning_rate=1e-9)
    agent.learn(3 * NUM_ENVS * STEPS)  # The observation statistics settle; the weights stay put.
    rng, envs, policy = np.random.default_rng(0), fastrl.make_vec(ENV, NUM_ENVS), agent.policy
    members = [policy.with_weights(rng.normal(policy.weights, agent.settings.sigma)) for _ in range(NUM_ENVS)]
    observations, actions = envs.reset(seed=0)[0], []
    for _ in range(STEPS):
        actions.append([member.act(row) for member, row in zip(members, observations, strict=True)])
        observations = envs.step(actions[-1])[0]
    return lambda: agent.learn(1), bare(np.array(actions, np.float64).swapaxes(0, 1))


def rate(run):
    started = time.perf_counter()
    run()
    return NUM_ENVS * STEPS / (time.perf_counter() - started)


def main():
    print("| Workload | fastrl, steps/s | Bare `mj_step`, steps/s | Share (range) |\n|---|--:|--:|---|")
    for title, workload in {"`make_vec`, 32 environments": stepping, "ES, 64x64 policy": evolution}.items():
        sides = workload()
        ours, limit = np.array([[rate(side) for side in sides] for _ in range(ROUNDS + 1)])[1:].T
        shares = ours / limit
        share = f"{statistics.median(shares):.0%} ({shares.min():.0%}-{shares.max():.0%})"
        print(f"| {title} | {np.median(ours):,.0f} | {np.median(limit):,.0f} | {share} |", flush=True)


if __name__ == "__main__":
    main()

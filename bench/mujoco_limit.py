"""HalfCheetah and the example's dog in fastrl beside bare mj_step on the same cores, taking turns. Prints a table.

python bench/mujoco_limit.py

What physics costs depends on the contacts, so the bare side plays actions of the same kind from the same poses.

The figures are from seven rounds. The dog's reset, observation and reward are a user's Python functions. A vector step
must wait for its slowest thread and then return to Python, which neither the bare loop nor the ES kernel does.
"""

import ctypes
import dataclasses
import runpy
import statistics
import time
from pathlib import Path

import gymnasium
import mujoco
import numba
import numpy as np

import fastrl
from fastrl._base.threads import run_on_threads, thread_count
from fastrl.envs.mujoco.library import bind
from fastrl.envs.mujoco.models import state_size

ROUNDS, STEPS, NUM_ENVS = 7, 500, 32
MJ_STEP = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(bind()["mj_step"])


def cheetah():
    original = gymnasium.make("HalfCheetah-v5").unwrapped
    return "HalfCheetah-v5", original.model, original.frame_skip


def dog():
    """Factors of 1 cost as much as any, and leave the physics as on the bare side. Both go on after a fall."""
    env = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "legged_robot.py"))["dog"]
    env = dataclasses.replace(env, mass_scale=(1, 1), friction_scale=(1, 1), terminated=None)
    return env, env.model, env.frame_skip


@numba.njit(nogil=True)
def play(mj_step, model, data, ctrl, actions, frame_skip):
    for action in actions:
        ctrl[:] = action
        for _ in range(frame_skip):
            mj_step(model, data)


def bare(model, frame_skip, starts, actions):
    """Plays (steps, environments, controls) actions in a compiled loop, a share on each core, and reads nothing."""
    threads = thread_count(None)
    simulators = [mujoco.MjData(model) for _ in range(threads)]
    episodes = np.array(actions, np.float64).swapaxes(0, 1).copy()

    def run(thread):
        data = simulators[thread]
        for env in range(thread, NUM_ENVS, threads):
            mujoco.mj_setState(model, data, starts[env, : state_size(model)], mujoco.mjtState.mjSTATE_INTEGRATION)
            play(MJ_STEP, model._address, data._address, data.ctrl, episodes[env], frame_skip)

    return lambda: run_on_threads(run, threads)


def stepping(env, *physics):
    envs = fastrl.make_vec(env, NUM_ENVS)
    space = envs.action_space
    actions = np.random.default_rng(0).uniform(space.low, space.high, (STEPS, *space.shape))

    def run():
        envs.reset(seed=0)
        for action in actions:
            envs.step(action)

    envs.reset(seed=0)
    return run, bare(*physics, envs.states.copy(), actions)


def evolution(env, *physics):
    agent = fastrl.ES(env, preset=False, population=NUM_ENVS, max_episode_steps=STEPS, learning_rate=1e-9)
    agent.learn(3 * NUM_ENVS * STEPS)  # The observation statistics settle; the weights stay put.
    rng, envs, policy = np.random.default_rng(0), fastrl.make_vec(env, NUM_ENVS), agent.policy
    members = [policy.with_weights(rng.normal(policy.weights, agent.settings.sigma)) for _ in range(NUM_ENVS)]
    observations, actions = envs.reset(seed=0)[0], []
    starts = envs.states.copy()
    for _ in range(STEPS):
        rows = gymnasium.vector.utils.iterate(envs.observation_space, observations)
        actions.append([member.act(row) for member, row in zip(members, rows, strict=True)])
        observations = envs.step(actions[-1])[0]
    return lambda: agent.learn(1), bare(*physics, starts, actions)


def rate(run):
    started = time.perf_counter()
    run()
    return NUM_ENVS * STEPS / (time.perf_counter() - started)


def main():
    print("| Model | Workload | fastrl, steps/s | Bare `mj_step`, steps/s | Share (range) |\n|---|---|--:|--:|---|")
    for name, task in {"HalfCheetah-v5": cheetah, "The example's dog": dog}.items():
        for title, workload in {"`make_vec`, 32 environments": stepping, "ES, 64x64 policy": evolution}.items():
            sides = workload(*task())
            ours, limit = np.array([[rate(side) for side in sides] for _ in range(ROUNDS + 1)])[1:].T
            shares = ours / limit
            share = f"{statistics.median(shares):.0%} ({shares.min():.0%}-{shares.max():.0%})"
            print(f"| {name} | {title} | {np.median(ours):,.0f} | {np.median(limit):,.0f} | {share} |", flush=True)


if __name__ == "__main__":
    main()

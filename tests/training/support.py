import numpy as np

import fastrl

# Tests share these shapes, and so their compiled updates.
SMALL = {
    "ES": {"preset": False, "hidden": (8,), "num_envs": 2, "population": 8, "noise_table_size": 100_000},
    "PPO": {"preset": False, "hidden": (8,), "num_envs": 2, "rollout_steps": 32, "batch_size": 32, "epochs": 2},
}


def small_es(env="CartPole-v1", **settings):
    return fastrl.ES(env, **SMALL["ES"] | settings)


def small_ppo(env="CartPole-v1", **settings):
    return fastrl.PPO(env, **SMALL["PPO"] | settings)


def iterate(agent, count, **arguments):
    last = len(agent.history) + count
    return agent.learn(callback=lambda _, metrics: metrics["iteration"] < last, **arguments)


def assert_same_run(first, second):
    """Equal bit for bit, timings aside."""

    def contents(agent):
        rows = [{name: value for name, value in row.items() if "second" not in name} for row in agent.history]
        return agent.state_dict() | {"history": rows, "settings": agent.settings}

    np.testing.assert_equal(contents(first), contents(second))

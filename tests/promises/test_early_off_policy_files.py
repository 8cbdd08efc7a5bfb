"""Checkpoints of format 1 must always open, act as they did and go on training.

`python -m tests.promises.test_early_off_policy_files` writes those that are missing. Never rewrite one.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import fastrl
from tests.promises.stored import check_shipped
from tests.tasks import off_policy as tasks

FOLDER = Path(__file__).parent / "format_1_early"
SMALL = {"hidden": (4,), "buffer_size": 40, "learning_starts": 0, "train_every": 16, "gradient_steps": 2}
FUNCTIONS = {"dqn": {"feedback": tasks.push_along}}


def observations_for(policy):
    return np.linspace(policy.observation_space.low, policy.observation_space.high, 5)


def write_missing():
    makers = {
        "dqn": lambda: fastrl.DQN("MountainCar-v0", prioritized_replay=True, **FUNCTIONS["dqn"], **SMALL),
        "ddpg": lambda: fastrl.DDPG("Pendulum-v1", param_noise=True, action_noise="ou", **SMALL),
        "sac": lambda: fastrl.SAC("Pendulum-v1", **SMALL),
        "td3": lambda: fastrl.TD3("Pendulum-v1", expert=fastrl.load(FOLDER / "sac.h5"), **SMALL),
    }
    for name, make in makers.items():
        if not (FOLDER / f"{name}.h5").exists():
            agent = make().learn(64)
            agent.save(FOLDER / f"{name}.h5")
            results = agent.act(observations_for(agent.policy), return_q=True)
            (FOLDER / f"{name}.json").write_text(json.dumps([part.tolist() for part in results]) + "\n")


@pytest.mark.filterwarnings("ignore:.*not bit-exact")
@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac"])
def test_format_1_opens(name):
    actions, q = json.loads((FOLDER / f"{name}.json").read_text())
    policy, agent = (
        fastrl.load_policy(FOLDER / f"{name}.h5"),
        fastrl.load(FOLDER / f"{name}.h5", **FUNCTIONS.get(name, {})),
    )
    np.testing.assert_allclose(policy.act(observations_for(policy)), actions, atol=1e-5)
    np.testing.assert_allclose(agent.q_values(observations_for(policy), actions), q, atol=1e-5)
    assert (agent.steps, agent.updates) == (64, 8)
    check_shipped(name, agent)


if __name__ == "__main__":
    write_missing()

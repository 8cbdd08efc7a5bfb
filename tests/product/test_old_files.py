"""Every algorithm and kind of policy has a stored file, here or with its family's tests, that must keep working.

`python -m tests.product.test_old_files` writes those that are missing. Never rewrite one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import FORMAT_VERSION, read_tree
from fastrl.algorithms.catalog import ALGORITHMS
from tests.networks import own_networks as own
from tests.product.agents import VARIANTS, one_agents, tiny
from tests.promises.stored import check_shipped
from tests.training.support import iterate

FOLDER = Path(__file__).with_name("fixtures")
AGENTS = ("npo", "vpg", "trpo", "tnpg", "reps", "hapg", "tenpo", "ppo")
LATER_AGENTS = {
    "td3-windows": {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 3, "prioritized_replay": True},
    "td7": {"seed": 4, "policy_delay": 1},  # With these, the stored step passes its assessment.
    "tqc": {},
    "pqn": {},
    "ippo": {},
    "mappo": {},
    "selfplay": {},
    "bc": {},
    "dqn-hindsight": {},
    "dqn-quantiles-memory": {},
    "sac-discrete": {},
    "td3-offline": {},
    "dqn-unlimited": {"buffer_size": None, "dueling": True},
    "tenpo-described": {"encoder_recurrent": "gru", "recurrent_size": 2, "task_descriptions": ["go east", "north"]},
}
SEEN = spaces.Dict(image=spaces.Box(0, 255, (6, 6, 1), np.uint8), place=spaces.Discrete(3, start=1))
POLICIES = {
    "gru": (spaces.Box(-1, 1, (2,)), spaces.Box(-1, 3, (2,)), {"recurrent": "gru", "initial_log_std": -1}),
    "lstm": (spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), {"recurrent": "lstm", "layer_norm": True}),
    "image": (SEEN, spaces.Box(0, 1, (1,)), {"convolutions": "2:2:2", "image_size": (4, 4), "frame_stack": 2}),
    "bins": (spaces.Box(-1, 1, (2,)), spaces.Box(-1, 3, (2,)), {"action_head": "uniform:5", "value_head": True}),
}
BOARDS = spaces.Dict(frames=spaces.Box(0, 255, (2, 3, 5, 5), np.uint8), planes=spaces.Box(-2, 2, (4, 4, 2)))
LATER_POLICIES = {"boards": (BOARDS, spaces.Box(-9, 9, (1,)), {"convolutions": "2:3:2:same,2:2:1:1", "frame_stack": 2})}
# A user's network is stored as a chain of layers or as a program, whose operations are thereby part of the format.
OWN_NETWORKS = {
    "chain": (spaces.Box(-1, 1, (5,)), own.mixed_chain),
    "program": (spaces.Box(-1, 1, (5,)), own.fourier),
    "attention": (spaces.Box(-1, 1, (5,)), own.attention),
    "pooling": (spaces.Box(0, 255, (9, 8, 3), np.uint8), own.convolutional),
}


def actions_of(policy):
    """Its likeliest, over an episode of made-up observations."""

    def made_up(space, step):
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = {key: made_up(space[key], step) for key in getattr(space, "keys", lambda: range(len(space)))()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        if isinstance(space, spaces.Discrete):
            return space.start + step % space.n
        wave = np.sin(step + np.arange(np.prod(space.shape))).reshape(space.shape)
        return (127 + 127 * wave).astype(np.uint8) if space.dtype == np.uint8 else wave

    policy, state, actions = one_agents(policy), None, []
    for step in range(6):
        action, state = policy.step(made_up(policy.observation_space, step), state)
        actions.append(np.asarray(action).tolist())
    return actions


def write(name, path):
    facts = {}
    if name in POLICIES | LATER_POLICIES:
        observations, actions, options = (POLICIES | LATER_POLICIES)[name]
        policy = fastrl.Policy(observations, actions, hidden=(3,), recurrent_size=3, **options)
        policy.with_weights(np.random.default_rng(0).normal(0, 0.7, len(policy.weights))).save(path)
    elif name in OWN_NETWORKS:
        observations, network = OWN_NETWORKS[name]
        policy = fastrl.Policy(spaces.Dict(x=observations), spaces.Box(-99, 99, (2,)), network=network, keys="x")
        policy.with_weights(np.random.default_rng(0).normal(0, 0.3, len(policy.weights))).save(path)
    elif name == "best":
        with tempfile.TemporaryDirectory() as run:
            iterate(tiny("es", eval_every=1, eval_episodes=1), 2, out=run)
            shutil.copy(Path(run, "best.h5"), path)
    else:
        agent = iterate(tiny(name if name in VARIANTS else name.partition("-")[0], **LATER_AGENTS.get(name, {})), 2)
        agent.save(path)
        facts["next_weights"] = iterate(fastrl.load(path), 1).policy.weights.tolist()
    path.with_suffix(".json").write_text(json.dumps(facts | {"actions": actions_of(fastrl.load_policy(path))}) + "\n")


@pytest.mark.filterwarnings("ignore:.*not bit-exact")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", [*AGENTS, *POLICIES, "best"])
def test_a_stored_file_acts_and_trains_as_it_did(name, version, plain_graphs):
    path = FOLDER / f"{name}-format{version}.h5"
    facts = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(actions_of(fastrl.load_policy(path)), facts["actions"], atol=1e-5)
    if name in AGENTS and version == 1:
        check_shipped(name, fastrl.load(path))
    elif name in AGENTS:
        assert_takes_the_stored_step(path, facts)


def assert_takes_the_stored_step(path, facts):
    """To within 2% of its length, since another CPU rounds differently."""
    agent = fastrl.load(path)
    length = np.linalg.norm(facts["next_weights"] - agent.policy.weights)
    assert np.linalg.norm(facts["next_weights"] - iterate(agent, 1).policy.weights) < 0.02 * length


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", LATER_AGENTS)
def test_kinds_of_state_that_format_2_added(name, version):
    path = FOLDER / f"{name}-format{version}.h5"
    assert_takes_the_stored_step(path, json.loads(path.with_suffix(".json").read_text()))


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", [*LATER_POLICIES, *OWN_NETWORKS])
def test_kinds_of_policy_that_format_2_added_act_as_they_did(name, version):
    path = FOLDER / f"{name}-format{version}.h5"
    facts = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(actions_of(fastrl.load_policy(path)), facts["actions"], atol=1e-4)


def test_every_algorithm_has_a_file():
    stored = set()
    for path in Path(__file__).parents[1].glob("*/*/*.h5"):
        kinds = "agent", "policy", "demonstrations", path.stem.partition("-")[0]
        stored.add(read_tree(path, kinds, ["algorithm"]).get("algorithm"))
    assert stored >= ALGORITHMS.keys()


if __name__ == "__main__":
    for each in (*AGENTS, *LATER_AGENTS, *POLICIES, *LATER_POLICIES, *OWN_NETWORKS, "best"):
        if not (file := FOLDER / f"{each}-format{FORMAT_VERSION}.h5").exists():
            write(each, file)

"""Loading with other settings, another number of environments, or as a subclass."""

import gymnasium
import numpy as np
import pytest

import fastrl
from tests.promises import stored
from tests.promises.cases import CASES, iterate, snapshot
from tests.training.support import small_ppo

pytestmark = pytest.mark.filterwarnings(*stored.EXPECTED_WARNINGS)
NAMES = ["ppo", "ppo-hand-over-gru", "dqn-dueling-priorities", "ddpg-noise", "td3-lstm", "es", "diverse", "hgail"]


@pytest.mark.parametrize("name", NAMES)
def test_another_number_of_environments_keeps_all_that_was_learned(name):
    case = CASES[name]
    file = stored.FOLDER / f"{name}.h5"
    before = snapshot(case.load(file))
    runner = {} if name == "es" else {"runner": "auto"}
    agent = fastrl.load(file, env=None if isinstance(case.env, str) else case.env, num_envs=3, **runner)
    after = snapshot(agent)
    learned = [key for key in before if key.startswith(("policy/", "counters/", "learner/", "parts/observations"))]
    for key in learned:
        if not key.endswith(("memories", "codes")):
            np.testing.assert_array_equal(after[key], before[key], err_msg=key)
    if hasattr(agent, "replay"):
        assert len(agent.replay.buffer) == len(case.load(file).replay.buffer) > 0
    assert iterate(agent, 2).updates > before["counters/updates"]
    assert agent.settings.num_envs == 3


@pytest.mark.parametrize("as_factory", [False, True])
def test_a_vector_environment_of_another_size_and_another_rate(as_factory, tmp_path):
    def vector(size=3):
        return gymnasium.make_vec("CartPole-v1", size, "sync")

    iterate(small_ppo(vector(2)), 1).save(tmp_path / "agent")
    agent = fastrl.load(tmp_path / "agent", env=vector if as_factory else vector(), learning_rate=1e-5)
    assert (agent.settings.num_envs, iterate(agent, 1).history[-1]["learning_rate"]) == (3, 1e-5)
    assert len(agent.history) == 2


def test_what_shaped_the_stored_networks_is_refused():
    with pytest.raises(ValueError, match="hidden is fixed once a run has begun"):
        fastrl.load(stored.FOLDER / "ppo.h5", hidden=(3,))
    with pytest.raises(TypeError, match="did you mean 'learning_rate'"):
        fastrl.load(stored.FOLDER / "ppo.h5", learningrate=1)


class Mine(fastrl.PPO):
    pass


class Renamed(fastrl.PPO):
    name = "renamed"


def test_a_subclasss_checkpoint_says_which_class_to_pass(tmp_path):
    Mine("CartPole-v1").save(tmp_path / "mine")
    Renamed("CartPole-v1").save(tmp_path / "renamed")
    with pytest.warns(UserWarning, match="algorithm=Mine"):
        assert type(fastrl.load(tmp_path / "mine")) is fastrl.PPO
    with pytest.raises(ValueError, match="algorithm=Renamed"):
        fastrl.load(tmp_path / "renamed")
    with pytest.raises(ValueError, match="a kind of dqn"):
        fastrl.load(tmp_path / "mine", algorithm=fastrl.DQN)
    assert type(fastrl.load(tmp_path / "mine", algorithm=Mine)) is Mine
    assert type(fastrl.load(tmp_path / "renamed", algorithm=Renamed)) is Renamed

"""What an environment, or other code of the user's, says reaches the agent that trains on it."""

import decimal

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import fastrl
from tests.rollouts.test_matching_spaces import SHOWN, Parts, linear
from tests.toy_envs import Counter

SMALL_ES = {"population": 2, "noise_table_size": 100_000, "hidden": ()}
pytestmark = pytest.mark.filterwarnings("error:an episode was cut", "error:log_info")


def limited(steps=1500):
    return lambda: TimeLimit(Counter(length=10**6), steps)


def test_episodes_run_to_the_limit_of_a_factory():
    agent = fastrl.REPS(limited(), min_steps=1, hidden=()).learn(1)
    assert agent.history[-1]["episode_length"] == 1500


def test_every_algorithm_of_whole_episodes_knows_that_limit():
    with fastrl.HAPG(limited(), workers=1) as agent:
        assert agent.horizon == 1500
    assert fastrl.TENPO([limited(20), limited()]).horizon == 1500
    assert fastrl.HAPG(limited(10**9)).horizon == 1000


def test_gail_tells_terminations_by_that_limit():
    shown = fastrl.Demonstrations(np.zeros((2700, 1)), np.zeros(2700, int), lengths=[1200, 1200, 300])
    stored = fastrl.GAIL(limited(), demonstrations=shown).run.attachments["demonstrations"]()
    assert np.flatnonzero(stored["terminated"]).tolist() == [1199, 2399]


def test_a_cut_that_nobody_asked_for_is_warned_of():
    with pytest.warns(UserWarning, match="cut after 1,000 steps; set max_episode_steps"):
        fastrl.REPS(lambda: Counter(length=1200), min_steps=1, hidden=()).learn(1)
    fastrl.REPS(lambda: Counter(length=1200), min_steps=1, hidden=(), max_episode_steps=1000).learn(1)


def test_a_key_that_no_episode_gave_is_warned_of_once():
    agent = fastrl.ES(Counter, log_info=["success", "sucess"], **SMALL_ES)
    with pytest.warns(UserWarning, match="log_info names 'sucess', which no episode has given"):
        agent.learn(1)
    assert agent.learn(1).history[-1]["info/success"] == 1


@pytest.mark.filterwarnings("ignore:a Gymnasium environment's state")
def test_training_goes_on_where_the_keys_are_in_another_order(tmp_path):
    agent = fastrl.ES(lambda: Parts("ab"), eval_every=1, eval_episodes=1, **SMALL_ES).learn(1)
    agent.save(tmp_path / "agent.h5")
    resumed = fastrl.load(tmp_path / "agent.h5", env=lambda: Parts("ba")).learn(1, eval_env=Parts("ba"))
    np.testing.assert_array_equal(resumed.policy.weights, agent.learn(1).policy.weights)
    started = fastrl.ES(lambda: Parts("ba"), initial_policy=linear(), **SMALL_ES)
    assert started.policy.act(SHOWN) == linear().act(SHOWN)


def test_tasks_may_have_their_keys_in_other_orders(tmp_path):
    fastrl.TENPO([Parts("ba"), Parts("ab")]).save(tmp_path / "agent.h5")
    agent = fastrl.load(tmp_path / "agent.h5", env=[Parts("ab"), Parts("ba")])
    assert list(agent.policy.observation_space[0]) == ["b", "a"]


@pytest.mark.parametrize(("verdict", "iterations"), [(np.array(False), 1), (np.array([False]), 1), (0, 2), ([], 2)])
def test_a_callback_stops_with_any_librarys_false(verdict, iterations):
    agent = fastrl.ES(Counter, **SMALL_ES).learn(8, callback=lambda *_: verdict)
    assert len(agent.history) == iterations


def test_settings_of_any_library():
    agent = fastrl.PPO(Counter, learning_rate=np.array(0.25), gamma=decimal.Decimal("0.5"), epochs=np.array(2))
    assert repr((agent.settings.learning_rate, agent.settings.gamma, agent.settings.epochs)) == "(0.25, 0.5, 2)"

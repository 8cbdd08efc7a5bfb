import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from bench.identity import Identity
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.training.defaults import UNTRIED, all_rules, kind_of
from fastrl.training.fields import Change, declared

POLE = "CartPole-v1"
SWING = "Pendulum-v1"
COPY = "IdentityBox-v0"


def adapted(agent):
    """The settings that differ from the plain defaults."""
    plain = vars(type(agent.settings)())
    return {
        name: value for name, value in vars(agent.settings).items() if value != plain[name] and name != "total_steps"
    }


@pytest.mark.parametrize("name", all_rules())
def test_a_rule_has_valid_settings_and_can_be_dropped_during_a_run(name):
    rule = all_rules()[name]
    for algorithm in rule.algorithms:
        settings_class = ALGORITHMS[algorithm].settings_class
        fields = declared(settings_class)
        values = rule.values(8)
        assert settings_class(**values) != settings_class()
        assert set(rule.unless) <= fields.keys()
        if rule.follows_budget:
            assert {fields[each].metadata["change"] for each in values} == {Change.ANY_TIME}


def test_what_switches_the_rules_off_is_a_setting():
    assert set(UNTRIED) <= declared(fastrl.SAC.settings_class).keys()


@pytest.mark.parametrize(("name", "steps"), [("TD3", 400), ("PPO", 1792)])
def test_a_short_run_learns_only_with_them(name, steps, recwarn):
    def score(preset):
        agent = getattr(fastrl, name)(COPY, threads=1, preset=preset).learn(steps)
        return fastrl.evaluate(agent.policy, COPY, episodes=5).mean

    assert score(True) > 90
    assert score("plain") < 80


def test_a_run_that_ends_before_its_first_update_is_warned_of():
    with pytest.warns(UserWarning, match="learning_starts=100 is never reached"):
        fastrl.TD3(SWING, preset=False).learn(32)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (2500, {"rollout_steps": 32, "batch_size": 64, "learning_rate": 1e-3}),
        (20_000, {"rollout_steps": 64, "batch_size": 64, "learning_rate": 1e-3}),
        (20_001, {"learning_rate": "linear:1e-3,1e-4"}),
        (10**6, {"rollout_steps": 1024, "batch_size": 256, "learning_rate": "linear:1e-3,1e-5"}),
    ],
)
def test_they_follow_the_budget(steps, expected):
    assert adapted(fastrl.PPO(SWING, preset=False, total_steps=steps)) == expected


def test_they_follow_the_task():
    assert adapted(fastrl.PPO(POLE, preset=False)) == {"entropy_coef": 0.01}
    long_episodes = fastrl.PPO(SWING, preset=False, env_kwargs={"max_episode_steps": 1000})
    assert adapted(long_episodes) == {"gamma": 0.995, "gae_lambda": 0.98}
    assert adapted(fastrl.DQN(POLE, preset=False)) == {}
    assert adapted(fastrl.DQN("FrozenLake-v1", preset=False)) == {"hidden": (128, 128)}
    assert fastrl.SAC(POLE, preset=False).settings.target_entropy == 0.4
    assert fastrl.SAC(lambda: Identity(spaces.Discrete(1))).settings.target_entropy is None


def test_kinds_of_nested_spaces():
    choice = spaces.Discrete(2)
    assert kind_of(spaces.Dict(a=choice, b=spaces.Tuple([spaces.MultiBinary(2)]))) == "discrete"
    assert kind_of(spaces.Tuple([choice, spaces.Box(0, 1)])) == "mixed"


def test_an_iteration_is_shared_among_the_environments():
    assert fastrl.PPO(gymnasium.make(SWING), preset=False, total_steps=1000).settings.rollout_steps == 256
    assert fastrl.PPO(SWING, preset=False, total_steps=1000, num_envs=64).settings.rollout_steps == 16


def test_a_users_values_and_a_preset_go_first():
    short = {"preset": False, "total_steps": 1000}
    assert fastrl.PPO(SWING, learning_rate=3e-4, **short).settings.learning_rate == 3e-4
    assert adapted(fastrl.PPO(SWING, batch_size=512, **short)) == {"batch_size": 512}
    assert adapted(fastrl.PPO(SWING, recurrent="gru", **short)) == {"recurrent": "gru"}
    assert adapted(fastrl.PPO(POLE, preset="plain", total_steps=1000)) == {}
    assert adapted(fastrl.TD3(SWING, total_steps=1000)) == adapted(fastrl.TD3(SWING))


def cheap_td3():
    return fastrl.TD3(SWING, preset=False, threads=1, hidden=(4,), batch_size=4)


def test_a_run_that_outgrows_its_budget_drops_them_but_not_what_the_user_has_set():
    agent = cheap_td3().learn(112)
    assert (agent.settings.train_every, agent.changes) == (16, [])
    agent.set(learning_starts=50)
    agent.learn(5000, callback=lambda *_: False)
    assert (agent.settings.train_every, agent.settings.learning_starts) == (64, 50)
    assert [(each["name"], each["new"]) for each in agent.changes] == [("learning_starts", 50), ("train_every", 64)]


def test_a_loop_of_learn_calls_is_not_left_at_the_end_of_a_schedule():
    agent = fastrl.PPO(SWING, preset=False, threads=1, hidden=(4,), epochs=1).learn(20_480)
    assert agent.settings.learning_rate == "linear:1e-3,1e-4"
    assert agent.learn(2048).settings.learning_rate == 3e-4


@pytest.mark.parametrize("before", [0, 112])
def test_a_loaded_run_follows_them_as_the_unbroken_one_does(before, tmp_path):
    agent = cheap_td3().learn(before)
    agent.save(tmp_path / "agent.h5")
    loaded = fastrl.load(tmp_path / "agent.h5")
    for steps in (128, 4800):
        assert loaded.learn(steps).settings == agent.learn(steps).settings
        np.testing.assert_array_equal(loaded.policy.weights, agent.policy.weights)


def test_a_setting_given_to_load_stays(tmp_path):
    cheap_td3().learn(112).save(tmp_path / "agent.h5")
    loaded = fastrl.load(tmp_path / "agent.h5", train_every=32)
    assert loaded.learn(5000, callback=lambda *_: False).settings.train_every == 32


def test_a_refused_learn_leaves_the_settings_as_they_were(tmp_path):
    agent = cheap_td3()
    before = agent.settings
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError)):
        agent.learn(112, out=tmp_path / "file")
    assert agent.settings == before
    assert agent.learn(112).settings.train_every == 16

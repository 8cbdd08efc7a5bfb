import pytest

import fastrl
from fastrl._base.schedules import starting_at
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.cli.config_arguments import setting_value
from fastrl.training.fields import declared
from fastrl.tuning.dimensions import Choices, dimension_of
from fastrl.tuning.space import built_in_entries, space_for
from fastrl.tuning.task import require_score
from tests.product.agents import tiny


def space_of(agent, table=None, fixed=()):
    with agent:
        return space_for(agent, table or {}, fixed, setting_value)


def ppo(env="CartPole-v1", **settings):
    return fastrl.PPO(env, **{"preset": False, "threads": 1} | settings)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_has_a_space_that_holds_its_untuned_settings_and_a_score(name):
    fields = declared(ALGORITHMS[name].settings_class)
    for setting, entry in built_in_entries(ALGORITHMS[name]).items():  # A study would pass over a faulty one.
        dimension_of(fields[setting], entry, setting_value, None)
    agent = tiny(name, threads=1)
    require_score(agent, "eval_return")
    space = space_of(agent)
    assert len(space.dimensions) >= 4
    assert space.settings_of(space.untuned_draws()).keys() == space.untuned.keys()


@pytest.mark.parametrize(
    ("name", "having", "lacking"),
    [
        ("initial_log_std", lambda: ppo("Pendulum-v1"), ppo),
        ("initial_log_std", lambda: ppo("Pendulum-v1"), lambda: ppo("Pendulum-v1", action_head="uniform:3")),
        ("entropy_coef", ppo, lambda: ppo(entropy_method="no_entropy", entropy_coef=0)),
        ("max_kl", lambda: tiny("npo"), lambda: tiny("npo", optimizer="adam", lbfgs_iterations=20)),
        ("cloning_coef", lambda: tiny("td3-offline"), lambda: tiny("td3")),
        ("action_noise_std", lambda: tiny("td3"), lambda: tiny("td3-offline")),
        ("hidden", lambda: tiny("es"), lambda: tiny("es", initial_policy=tiny("es").policy)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing")
def test_a_setting_that_does_not_apply_is_not_searched(name, having, lacking):
    assert name in space_of(having()).dimensions
    assert name not in space_of(lacking()).dimensions


def test_a_table_adds_replaces_and_removes():
    table = {"hidden": [8, [16, 16]], "epochs": {"low": 2, "high": 1e1}, "gamma": False, "target_kl": ["none", 0.02]}
    dimensions = space_of(ppo(), table, fixed=["clip_range"]).dimensions
    assert dimensions["hidden"] == Choices(((8,), (16, 16)))
    assert dimensions["target_kl"] == Choices((None, 0.02))
    assert (dimensions["epochs"].samples, dimensions["epochs"].is_whole) == ((2, 10), True)
    assert {"gamma", "clip_range", "learning_rate"} & dimensions.keys() == {"learning_rate"}
    assert list(space_of(ppo(), {"built_in": False, "epochs": [1, 2]}).dimensions) == ["epochs"]


def test_a_range_scales_an_untuned_schedule():
    space = space_of(ppo(learning_rate="linear:1e-3,1e-4"))
    assert space.settings_of({"learning_rate": 0.002}) == {"learning_rate": "linear:0.002,0.0002"}
    assert space.untuned_draws()["learning_rate"] == 1e-3
    assert starting_at("cosine:2,1,0.5", 1) == "cosine:1,0.5,0.5"
    assert starting_at("stepwise:0=2,0.5=1", 4) == "stepwise:0=4,0.5=2"


def test_a_setting_may_depend_on_another_that_is_searched():
    table = {"priority_alpha": [0.4, 0.8]}
    with pytest.raises(ValueError, match="does nothing without prioritized_replay"):
        space_of(tiny("sac"), table)
    assert "priority_alpha" in space_of(tiny("sac"), table | {"prioritized_replay": [False, True]}).dimensions


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"gama": [0.9, 1]}, "did you mean 'gamma'"),
        ({"tau": False}, "belongs to"),
        ({"gamma": 0.9}, "list of choices"),
        ({"gamma": [0.9, 0.9]}, "two different"),
        ({"gamma": [0.9, 1.1]}, "at most 1"),
        ({"gamma": {"low": 0.9}}, "both low and high"),
        ({"gamma": {"low": 0.9, "high": 0.8}}, "low below high"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"gamma": {"low": 0, "high": 1, "step": 0.1}}, "'step'"),
        ({"epochs": {"low": 1.5, "high": 4}}, "integer"),
        ({"hidden": {"low": 8, "high": 64}}, "list of choices"),
        ({"total_steps": [10, 20]}, "all trials must share it"),
        ({"network": ["os:getcwd", "os:getpid"]}, "names a file or code"),
        ({"initial_log_std": [-1, 0]}, "no Gaussian actions"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        space_of(ppo(), table)


def test_self_play_needs_a_fixed_opponent():
    with tiny("selfplay", opponents=("self",)) as agent, pytest.raises(ValueError, match="against itself"):
        require_score(agent, "eval_return")

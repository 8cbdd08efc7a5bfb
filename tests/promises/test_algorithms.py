"""Defaults, presets, subclass relations and flags stay as the first release wrote them down. More may be added."""

import functools
import json

import numpy as np
import pytest

import fastrl
from tests.promises import algorithms
from tests.promises.cases import CASES, POLE, SWING, pole_expert, swing_expert
from tests.promises.stored import EXPECTED_WARNINGS

RELEASE = json.loads(algorithms.PINNED.read_text(encoding="utf-8"))
# The release's was chosen on the reported seeds, and missed its target on others. Stored runs keep their own settings.
RELEASE["REPS"]["presets"][SWING] |= {"total_steps": 400_000, "min_steps": 16_000, "max_kl": 0.3, "gamma": 0.95}
each_algorithm = pytest.mark.parametrize("name", RELEASE)
describe = functools.cache(algorithms.describe)
pytestmark = pytest.mark.filterwarnings(*EXPECTED_WARNINGS)


def only(keys, values):
    return {key: values[key] for key in keys if key in values}


@each_algorithm
@pytest.mark.parametrize("part", ["defaults", "flags"])
def test_none_is_removed_or_changed(name, part):
    pinned = RELEASE[name][part]
    assert only(pinned, describe(name)[part]) == pinned


@each_algorithm
def test_names_and_relations_stay(name):
    parts = ["name", "subclass_of", "instance_of"]
    now = describe(name)
    assert only(parts, now) == only(parts, RELEASE[name])
    assert set(RELEASE[name]["attributes"]) - set(now["attributes"]) == set()


@each_algorithm
def test_a_preset_may_gain_only_new_settings(name):
    pinned = RELEASE[name]
    now = only(pinned["presets"], describe(name)["presets"])
    assert {env: only(pinned["defaults"], preset) for env, preset in now.items()} == pinned["presets"]


@pytest.mark.parametrize(
    ("name", "env"), [(name, env) for name in RELEASE for env in (POLE, SWING) if env in RELEASE[name]["presets"]]
)
def test_a_preset_replaces_the_defaults(name, env):
    expert = pole_expert() if env == POLE else swing_expert()
    expected = RELEASE[name]["defaults"] | RELEASE[name]["presets"][env]
    with getattr(fastrl, name)(env, **expert if "GAIL" in name else {}) as agent:
        assert agent.preset == env
        assert only(expected, algorithms.settings_of(agent)) == expected


@each_algorithm
def test_default_settings_rebuild_an_agent(name):
    with algorithms.default_agent(name) as agent, type(agent)(algorithms.env_of(name), **vars(agent.settings)) as twin:
        assert twin.settings == agent.settings


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.prepare])
def test_chosen_settings_rebuild_an_agent(name):
    case = CASES[name]
    with case.build() as agent, type(agent)(case.env, **case.code() | vars(agent.settings)) as twin:
        assert twin.settings == agent.settings
        np.testing.assert_array_equal(twin.policy.weights, agent.policy.weights)

"""Every way to write the parts of obs and info, and the message for each way to get them wrong."""

import dataclasses
import inspect
import traceback

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import fastrl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPACE = spaces.Dict(
    {
        "action_mask": spaces.MultiBinary(5),
        "dice": spaces.MultiDiscrete([3, 4], start=[1, -2]),
        "grid": spaces.Box(-9, 9, (2, 2)),
        "pair": spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-9, 9, ())]),
    }
)
FAULTS = [
    "none",
    "index",
    "size",
    "shape",
    "choice",
    "fraction",
    "entry",
    "blocked",
    "flag",
    "together",
    "nan",
    "silent",
]


def reset(state, obs, rng, info):
    obs["action_mask"] = 1
    if state[0] < 0:
        obs["action_mask"][2:] = 0


def step(state, action, obs, rng, info):
    fault = state[0]
    obs["grid"][2 * (fault == 1), 0] = 1  # index
    obs["grid"] = state[: 3 if fault == 2 else 4]  # size
    obs["grid"] = state.reshape(1, 4) if fault == 3 else state.reshape(2, 2)  # shape
    obs["pair"][0] = 8 if fault == 4 else 7  # choice
    obs["dice"] = [2.5 if fault == 5 else 2.0, 1.0]  # fraction
    obs["dice"][2 if fault == 6 else 0] += 1  # entry
    obs["pair"][1] = obs["pair"][0] - obs["dice"][1] + obs["pair"][1]
    info["action_mask"] = (fault != 7, 0, 1, 2 if fault == 8 else 1, 1)
    obs["action_mask"] = (fault != 9, True, False, True, False)
    info["score"] += 1
    obs["grid"][0, 1] = np.nan if fault == 10 else 1
    if fault != 11:
        return 0.0, False


def probe(fault=0):
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[fault, 1, 2, 3],
        observation_space=SPACE,
        action_space=spaces.MultiDiscrete([2, 3]),
        max_episode_steps=3,
        info_keys=["action_mask", "score"],
    )


def rest(state, action, obs, rng, info):
    return 0.0, False


def stepped(env):
    envs = fastrl.make_vec(env)
    envs.reset()
    return envs.step([[0, 1]])


def test_each_kind_of_part_is_read_and_written():
    first = fastrl.make_vec(probe()).reset()[0]
    assert_equal((first["dice"], first["pair"]), ([[1, -2]], ([5], [0])))
    expected = {"action_mask": [[1, 1, 0, 1, 0]], "dice": [[3, 1]], "grid": [[[0, 1], [2, 3]]], "pair": ([7], [6])}
    assert_equal(stepped(probe())[0], expected)


def test_an_action_must_be_allowed_by_both_masks():
    policy = fastrl.Policy(SPACE, probe().action_space, hidden=(8,))
    actions = fastrl.record_demonstrations(policy, probe(), episodes=30, deterministic=False).actions.reshape(30, 3, 2)
    assert len(np.unique(actions[:, 0], axis=0)) == 6
    assert (actions[:, 1:] == (0, 1)).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("index", "IndexError in env 0: index 2 is out of bounds"),
        ("size", r"obs\['grid'\] has shape \(2, 2\), but is given \(3,\)"),
        ("shape", r"obs\['grid'\] has shape \(2, 2\), but is given \(1, 4\)"),
        ("choice", r"obs\['pair'\]\[0\] must be a whole number from 5 to 7, got 8"),
        ("fraction", r"obs\['dice'\]\[0\] must be a whole number from 1 to 3, got 2.5"),
        ("entry", r"obs\['dice'\] has the entries 0 to 1, got 2"),
    ],
)
def test_a_wrong_value_is_traced_to_its_line(fault, message):
    with pytest.raises(fastrl.EnvError, match=message) as caught:
        stepped(probe(FAULTS.index(fault)))
    assert f"  # {fault}\n" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("fault", "function", "message"),
    [
        (FAULTS.index("blocked"), step, "forbids every action"),
        (FAULTS.index("together"), step, "forbids every action"),
        (FAULTS.index("flag"), step, "must hold only 0 and 1"),
        (-1, reset, "forbids every action"),
    ],
)
def test_a_mask_that_cannot_be_followed(fault, function, message):
    policy = fastrl.Policy(SPACE, probe().action_space, hidden=(8,))
    place = rf"{function.__name__} \(.*mistakes.py, line {function.__code__.co_firstlineno}\)"
    for use in (stepped, lambda env: fastrl.evaluate(policy, env)):
        with pytest.raises(ValueError, match=f"{place} left .*action_mask.*{message}"):
            use(probe(fault))


def test_what_shows_only_after_the_step_names_the_function():
    place = rf"step \(.*mistakes.py, line {step.__code__.co_firstlineno}\)"
    with pytest.raises(fastrl.NonFiniteError, match=rf"observation\['grid'\] = \[10. nan  2.  3.\]; .*{place}"):
        stepped(probe(FAULTS.index("nan")))
    with pytest.raises(fastrl.EnvError, match=f"{place} ended without returning"):
        stepped(probe(FAULTS.index("silent")))
    with pytest.raises(TypeError, match=r"step \(.*mistakes.py, line \d+\) returns .*Parts.* fills obs in place"):
        fastrl.make_vec(dataclasses.replace(probe(), step=lambda state, action, obs, rng, info: (obs, 0.0, False)))


def test_what_has_no_effect_is_warned_of():
    def start(s, seen, rng, info):
        s = s + 1
        s += 1
        s = s[:2]
        seen["grid"] = s[0]
        info = 0  # noqa: F841

    first = start.__code__.co_firstlineno
    with pytest.warns(UserWarning, match="mistakes.py") as caught:
        fastrl.make_vec(dataclasses.replace(probe(), reset=start, step=rest))
    messages = [str(each.message) for each in caught]
    assert len(messages) == 3
    assert f"line {first + 1}: s = s + 1); write into it" in messages[0]
    assert f"line {first + 5}: info = 0" in messages[1]
    assert messages[2].endswith(
        "writes obs['action_mask'], obs['dice'], obs['pair'], info['score'], info['action_mask']"
    )


def misspelt(state, obs, rng, info):
    obs["gird"][0, 0] = 1


def undeclared(state, obs, rng, info):
    info["is_success"] = True


def by_place(state, obs, rng, info):
    obs[0] = 1


def by_variable(state, obs, rng, info):
    obs["dice" if state[0] else "grid"] = 1


def by_attribute(state, obs, rng, info):
    info.update({"score": 1})


def as_text(state, obs, rng, info):
    info["score"] = "high"


def as_array(state, obs, rng, info):
    info["score"] = state


def as_whole(state, obs, rng, info):
    obs["pair"] = (5, 1)


def as_rows(state, obs, rng, info):
    obs["grid"] = ((1, 2), (3, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (misspelt, "obs has no part 'gird'; it has 'action_mask', 'dice', 'grid', 'pair'"),
        (undeclared, "info has no part 'is_success'; it has 'score', 'action_mask'. Add the key to info_keys"),
        (by_place, "obs has no part 0"),
        (by_variable, "a part of obs must be named by a constant"),
        (by_attribute, "info has no attribute 'update'; read and write it as in info['score']"),
        (as_text, "info['score'] takes one number"),
        (as_array, "info['score'] takes one number"),
        (as_whole, "obs['pair'] has parts of its own; assign to each, as in obs['pair'][0] = ..."),
        (as_rows, "obs['grid'] takes an array, a flat tuple or a flat list of numbers"),
    ],
)
def test_what_cannot_compile_names_its_line(function, message):
    with pytest.raises(TypeError) as caught:
        fastrl.make_vec(dataclasses.replace(probe(), reset=function, step=rest))
    line = inspect.getsourcelines(function)[0][1].strip()
    assert f"mistakes.py, line {function.__code__.co_firstlineno + 1}: {line}): {message}" in str(caught.value)


def test_arguments_that_do_not_fit_info_keys():
    with pytest.raises(TypeError, match=r"reset \(.*mistakes.py, line \d+\) takes .*name its keys in info_keys"):
        fastrl.make_vec(dataclasses.replace(probe(), info_keys=()))
    with pytest.raises(TypeError, match=r"mistakes.py, line \d+\) takes .* It needs reset\(state, obs, rng, info\)"):
        fastrl.make_vec(dataclasses.replace(probe(), reset=lambda state, obs, rng: None))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"info_keys": {"score": 0}}, "must be a list of names"),
        ({"info_keys": ["final_obs"]}, "cannot have 'final_obs'"),
        ({"action_space": spaces.Discrete(4)}, "a flag for each of the 4 choices"),
        ({"action_space": spaces.Box(0, 1)}, "needs a Discrete, MultiDiscrete or MultiBinary action space"),
        ({"action_space": spaces.Box(0, 1), "observation_space": spaces.Box(0, 1)}, "info_keys has 'action_mask'"),
        ({"observation_space": spaces.Dict({"name": spaces.Text(3)})}, "observations must be Box"),
        ({"observation_space": spaces.Dict({(1, 2): spaces.Box(0, 1)})}, "must be named by text"),
    ],
)
def test_a_wrong_declaration(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(probe(), **changes)

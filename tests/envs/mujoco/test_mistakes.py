"""Each mistake in a MujocoEnv's functions gets a message with the user's line."""

import functools
import math
import re

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.tasks.robot import XML

pytest.importorskip("mujoco")


def made(model=XML, **changes):
    return fastrl.MujocoEnv(model, **{"observe": lambda sim: sim.time, "reward": lambda sim: 0.0} | changes)


def written(tmp_path, role, line, guard="True"):
    """The arguments for a function whose third line is `line`."""
    ending = {"reward": "return 0.0", "terminated": "return False", "observe": "return sim.qpos"}.get(role, "return")
    file = tmp_path / "mine.py"
    file.write_text(f"def function(sim):\n    if {guard}:\n        {line}\n    {ending}\n")
    scope = {"np": np, "math": math, "TABLE": {"a": 1}}
    exec(compile(file.read_text(), str(file), "exec"), scope)
    return {role: scope["function"]}


# A function, its line, what the message says, and whether it names that line rather than the function's first.
ANYWHERE = [
    ("reward", 'return sim.body("crat").xpos[0]', "no body 'crat'; did you mean 'cart'", True),
    ("reward", 'return sim.sensor("gyros")[0]', "no sensor 'gyros'; did you mean 'gyro'", True),
    ("reward", 'return sim.body("").xpos[0]', "no body ''", True),
    ("reward", 'return sim.body("cart").pos[0]', "a body has no 'pos'; did you mean 'xpos'", True),
    ("reward", "return sim.qpose[0]", "sim has no 'qpose'; did you mean 'qpos'", True),
    ("reward", 'return getattr(sim, "xpos")[0, 0]', "getattr", True),
    ("reward", "return sim.rng.random()", "rng has only uniform", True),
    ("reward", "return missing", "missing", True),
    ("reset", 'sim.body("cart").xpos[2] = 1', "read-only", True),
    ("reset", "sim.action[0] = 1", "read-only", True),
    ("reset", "sim.time = 1.0", "sim.state", True),
    ("reset", "sim.goal = 1.0", "sim has no 'goal'", True),
    ("control", 'sim.body("cart").mass[0] = 1', "reset alone", True),
    ("control", "sim.body_mass *= 2", "reset alone", True),
    ("reset", "return sim.qpos", "must return nothing", False),
    ("reward", "return", "must return one number", False),
    ("observe", "return", "must return a number, an array or a tuple", False),
]
AT_ONCE = [
    ("reward", 'return sim.joint("shoulder").qvel', r"one number.*as in \[0\]", False),
    ("reward", "return 1.0, False", "must return one number", False),
    ("reward", "return sim.qpos[8]", "index 8 is out of bounds", True),
    ("reward", "return sim.state[0]", "index 0 is out of bounds", True),
    ("reward", "return sim.body(4).xpos[0]", "no body number 4; it has 4", True),
    ("reward", 'return sim.body["cart"].xpos[0]', "by calling", True),
    ("reward", 'return sim.joint("shoulder") * 2', "one of its arrays", True),
    ("reward", "return np.sqrt(sim.time - 1)", "returned nan.*invalid value", True),
    ("terminated", "return sim.qpos > 1", "True or False", False),
    ("terminated", "return sim.qpos[0]", "True or False", False),
    ("observe", 'return sim.qpos, sim.body("cart")', "a body, which has xpos", False),
    ("observe", 'return {"a": sim.qpos}', "dict of functions", False),
    ("observe", "return ()", "no numbers", False),
    ("observe", "return sim.qpos[: 1 + (sim.time > 0)]", "returned 2 numbers, and must always return 1", False),
    ("observe", "return sim.qpos, 1e40", r"1e\+40 as entry 8", False),
    ("control", "sim.ctrl = sim.qpos", "broadcast", True),
    ("control", "sim.ctrl[1] = 1 / sim.time", r"sim.ctrl\[1\] at inf", True),
    ("reset", "sim.body_mass[1] = 0", r"sim.body_mass\[1\] at 0.0", False),
    ("reset", "sim.geom_friction[0, 0] = -1", r"sim.geom_friction\[0, 0\] at -1.0", False),
]
ONLY_COMPILED = [
    ("reward", 'return TABLE["a"]', "Numba", True),
    ("reward", "import os", "Numba", True),
]


def assert_blamed(error, message, has_line):
    assert re.search(message, str(error), re.DOTALL)
    assert f"mine.py, line {3 if has_line else 1}" in str(error)


@pytest.mark.parametrize(("role", "line", "message", "has_line"), ANYWHERE + AT_ONCE)
def test_a_mistake_is_refused_as_the_environment_is_made(role, line, message, has_line, tmp_path):
    with pytest.raises((TypeError, ValueError)) as caught:
        made(**written(tmp_path, role, line))
    assert_blamed(caught.value, message, has_line)


@pytest.mark.parametrize(("role", "line", "message", "has_line"), ANYWHERE + ONLY_COMPILED)
def test_a_mistake_in_a_rare_branch_is_refused_as_it_is_compiled(role, line, message, has_line, tmp_path):
    env = made(**written(tmp_path, role, line, guard="sim.time > 9"))
    with pytest.raises(TypeError) as caught:
        fastrl.make_vec(env)
    assert_blamed(caught.value, message, has_line)


def misbehave(sim):
    which = sim.state[0] if sim.time > 0.003 else 0
    if which == 1:
        sim.ctrl[0] = sim.qpos[int(1e4 * sim.time)]
    elif which == 2:
        sim.ctrl[0] = sim.body(int(-1e3 * sim.time)).xpos[0]
    elif which == 3:
        sim.qvel[:6] += sim.ctrl
    elif which == 4:
        sim.ctrl[0] = sim.qpos.flat[int(1e4 * sim.time)]
    elif which == 5:
        sim.ctrl[0] = np.log(-sim.time)
    elif which == 6:
        sim.state[1] = np.log(sim.state[1])
    elif which == 7:
        np.add(sim.qvel, sim.ctrl, sim.qvel)
    elif which == 8:
        sim.body("cart").mocap_pos[0] = 1


def late_observation(sim):
    return sim.qpos[: 2 + (sim.state[0] == 9 and sim.time > 0.007)]


def late_reward(sim):
    return 1 / sim.state[1] if sim.state[0] == 10 and sim.time > 0.007 else 0.0


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (1, r"control raised IndexError .*sim.qpos\[int.*index 50 is out of bounds"),
        (2, r"sim.body\(int.*no body number -5"),
        (3, r"sim.qvel\[:6\] \+= sim.ctrl.*broadcast"),
        (4, r"sim.qpos.flat.*out of bounds"),
        (5, r"sim.ctrl\[0\] at nan.*np.log\(-sim.time\)"),
        (6, r"sim.state\[1\] at -inf.*np.log\(sim.state"),
        (7, r"np.add.*broadcast"),
        (8, r"mocap_pos.*size 0"),
        (9, "observe .* returned 3 numbers, and must always return 2"),
        (10, r"reward .* returned inf.*1 / sim.state"),
    ],
)
def test_a_mistake_that_shows_later_stops_the_step(which, message):
    envs = fastrl.make_vec(made(control=misbehave, observe=late_observation, reward=late_reward, state=[which, 0]))
    envs.reset(seed=0)
    envs.step(np.zeros((1, 2)))
    with pytest.raises(fastrl.EnvError, match=f"a step of env 0, .*{message}") as caught:
        envs.step(np.zeros((1, 2)))
    assert "test_mistakes.py, line" in str(caught.value)
    assert isinstance(caught.value, fastrl.NonFiniteError) == (which in (5, 6, 10))


def test_numpys_generator_is_warned_of():
    with pytest.warns(UserWarning, match=r"np.random.*test_mistakes.py, line"):
        fastrl.make_vec(made(reward=lambda sim: np.random.rand()))  # noqa: NPY002


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reset": lambda sim, rng: None}, r"reset \(.*test_mistakes.py, line \d+\) takes \(sim, rng\).*sim alone"),
        ({"reward": functools.partial(max, 1)}, "reward must be a plain function"),
        ({"observe": {}}, "observe must be a plain function"),
        ({"observe": {"a": 1}}, r"observe\['a'\] must be a plain function"),
        ({"info": ["speed"]}, "info must be a dict"),
        ({"info": {"pose": lambda sim: sim.qpos}}, r"info\['pose'\].*one number"),
        ({"state": [[1.0]]}, "state must be a flat list"),
        ({"frame_skip": 0}, "frame_skip"),
        ({"mass_scale": (0, 1)}, "mass_scale must be a pair"),
        ({"friction_scale": 0.5}, "friction_scale must be a pair"),
        ({"keyframe": "bend"}, "did you mean 'bent'"),
        ({"camera": "side"}, "camera 'side'"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"action_space": spaces.Discrete(3)}, "needs a control function"),
        ({"observation_space": spaces.Box(0, 1, (3,))}, "returned 1 numbers, where its space needs 3"),
        ({"observation_space": spaces.Discrete(3)}, "observation_space must be a Box"),
        ({"model": "nowhere.xml"}, "No such file.*nowhere.xml"),
        ({"model": 3}, "model must be the path"),
        ({"model": XML.replace("<light", "<lamp")}, "cannot load the model.*lamp.*line 5"),
        ({"model": XML.replace(' ctrlrange="-2 1"', "")}, "the actuator servo has no ctrlrange"),
        ({"model": "<mujoco/>"}, "no actuator"),
        ({"model": XML.replace('0.005"/>', '0.005"><flag sleep="enable"/></option>')}, "sleep"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        made(**changes)

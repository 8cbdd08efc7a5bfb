"""The files themselves: their names, layout and needs, and what is refused."""

import re
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import fastrl
from tests.export.support import (
    STRICT,
    InC,
    InOnnx,
    assert_agrees,
    assert_close,
    box,
    compile_c,
    pixels,
    random_policy,
    samples,
)

HOSTILE = [
    "*/ int x = ; /*",
    "a\n#error\n",
    "??/",
    "q\"'\\",
    "größe\u202e",
    "a b",
    "a_b",
    "$body {0}",
    "action",
    "state",
]
PROGRAM = """
#include <stdio.h>
#define POLICY_DECLARATIONS_ONLY
#include "policy.c"

int main(void)
{
    float observation[POLICY_OBSERVATION_SIZE] = {1.0f, -2.0f}, action[POLICY_ACTION_SIZE];
    policy_act(observation, action);
    printf("%.7f", action[0]);
    return 0;
}
"""


def test_users_names_stay_text(tmp_path):
    def network(layers, x):
        return layers.dense(HOSTILE[0], x, 3) * layers.weight(HOSTILE[1], 3) + layers.weight("action", 3)

    observations = Dict([(key, box(1)) for key in HOSTILE] + [("n/m", box(1)), ("n", Dict(m=box(1)))])
    actions = Dict([(key, box(1)) for key in HOSTILE])
    in_c, in_onnx = assert_agrees(random_policy(observations, actions, network=network), tmp_path)
    text = in_c.path.read_text("ascii")
    assert "observation[5] is observation['a b'], a Box" in text
    assert "int x" in text
    assert not re.search("int x|#error", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))
    assert in_onnx.inputs == [*HOSTILE[:-2], "action_", "state", "n/m", "n/m_"]


def test_a_part_named_state_keeps_its_name(tmp_path):
    policy = random_policy(Dict(state=box(2)), box(1), recurrent="gru", recurrent_size=3)
    observations = samples(policy.observation_space)
    state = samples(box(3))
    assert_close(
        InOnnx(policy, tmp_path).run(observations, state_=state)["action"], policy.step(observations, state)[0]
    )


@pytest.mark.parametrize("actions", [Discrete(3), MultiDiscrete([[2, 3]]), box(2, 2)])
def test_onnx_has_one_input_and_the_actions_own_shape(actions, tmp_path, capfd):
    policy = random_policy(Discrete(4), actions)
    exported = InOnnx(policy, tmp_path)
    assert not capfd.readouterr().err
    assert exported.inputs == ["observation"]
    for rows in (0, 1, 4):
        ((name, action),) = exported.run(np.arange(rows)).items()
        expected = policy.act(np.arange(rows))
        assert (name, action.shape, action.dtype) == ("action", expected.shape, expected.dtype)


def test_onnx_also_gives_each_part_of_an_action(tmp_path):
    policy = random_policy(box(2), Dict(aim=box(2), keys=Tuple([Discrete(3), MultiBinary(2)])))
    outputs = InOnnx(policy, tmp_path).run(samples(box(2)))
    expected = policy.act(samples(box(2)))
    assert list(outputs) == ["action", "action/aim", "action/keys/0", "action/keys/1"]
    assert_close(outputs["action/aim"], expected["aim"])
    assert outputs["action/keys/0"].tolist() == expected["keys"][0].tolist()


def test_a_program_in_cpp_uses_the_file_as_its_header(tmp_path):
    policy = random_policy(box(2), box(1))
    policy.export(tmp_path / "policy.c")
    (tmp_path / "main.cpp").write_text(PROGRAM)
    compile_c(*STRICT, "-O2", "-c", tmp_path / "policy.c", "-o", tmp_path / "policy.o")
    compile_c(tmp_path / "main.cpp", tmp_path / "policy.o", "-o", tmp_path / "main", compiler="c++")
    assert_close(float(subprocess.check_output(tmp_path / "main")), policy.act(np.array([1.0, -2.0])))


def test_a_large_network_needs_only_libm_and_little_stack(tmp_path):
    policy = random_policy(pixels(60, 60, 3), box(2), convolutions="4:8:8", layer_norm=True)
    exported = InC(policy, tmp_path, ["-Wframe-larger-than=1024"])
    assert exported.sizes["WORK"] > 10_000
    observation = samples(policy.observation_space, rows=1)
    assert_close(exported.act(observation), policy.act(observation)[0])
    compile_c("-fno-stack-protector", "-c", exported.path, "-o", tmp_path / "policy.o")
    needed = subprocess.check_output(["nm", "-u", tmp_path / "policy.o"], text=True)
    assert {line.split()[-1].lstrip("_") for line in needed.splitlines()} <= {"sqrtf", "tanhf"}


def with_nan():
    policy = fastrl.Policy(box(2), box(1))
    return policy._changed(weights=np.full_like(policy.weights, np.nan))


REFUSED = {
    "must end in .onnx or .c": (lambda: fastrl.Policy(box(2), box(1)), "policy.h5", {}),
    "mask needs a Discrete": (lambda: fastrl.Policy(box(2), box(1)), "policy.onnx", {"mask_input": True}),
    "weights 'l0/w' are NaN": (with_nan, "policy.c", {}),
    "action, a Discrete.*float32": (lambda: fastrl.Policy(box(2), Discrete(2, start=2**24)), "policy.c", {}),
    "observation, a Discrete.*float32": (lambda: fastrl.Policy(Discrete(2, start=-(2**30)), box(1)), "policy.onnx", {}),
    "expert is a Python function": (
        lambda: fastrl.Policy(box(2), box(1, low=0, high=1), action_head="tanh", guided=True).with_expert(np.sum),
        "policy.c",
        {},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_leaves_no_file(message, tmp_path):
    make, name, options = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        make().export(tmp_path / "new" / name, **options)
    assert not list(tmp_path.iterdir())


def test_only_onnx_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    policy = fastrl.Policy(box(2), box(1))
    with pytest.raises(ValueError, match=r"needs onnx, from the onnx extra: pip install"):
        policy.export("~/policy.onnx")
    policy.export("~/policy.c")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.c"]


def test_the_attributes_are_enough_to_rebuild_a_forward_pass():
    policy = random_policy(box(3), box(2, low=-2, high=2), activation="relu", action_head="tanh", hidden=(5,))
    assert (policy.activation, policy.action_head, policy.observation_clip) == ("relu", "tanh", 1.5)
    weights = policy.named_weights
    observations = samples(box(3))
    x = (observations - policy.observation_mean) / policy.observation_std
    x = np.maximum(x.clip(-policy.observation_clip, policy.observation_clip) @ weights["l0/w"] + weights["l0/b"], 0)
    assert_close(2 * np.tanh(x @ weights["out/w"] + weights["out/b"]), policy.act(observations))
    plain = fastrl.Policy(box(3), Discrete(2))
    assert (plain.activation, plain.action_head, plain.observation_clip) == ("tanh", None, None)
    with pytest.raises(AttributeError):
        plain.activation = "relu"

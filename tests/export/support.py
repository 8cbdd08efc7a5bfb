"""Exported files as their users run them: in ONNX Runtime, and through a C compiler."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import fastrl
from fastrl.envs.spaces import nested, unnested

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
STRICT = [
    "-std=c99",
    "-pedantic",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wconversion",
    "-Wdouble-promotion",
    "-Wvla",
    "-Werror",
]


def box(*shape, low=-np.inf, high=np.inf, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def pixels(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


def shaken(policy, seed=0):
    """With weights and statistics of which each one matters."""
    rng = np.random.default_rng(seed)
    spreads = [
        np.full(w.size, (w.size / w.shape[-1]) ** -0.5 if w.ndim > 1 else 0.5) for w in policy.named_weights.values()
    ]
    policy = policy.with_weights(rng.standard_normal(policy.weights.size) * np.concatenate(spreads))
    size = policy.observation_mean.size
    return policy.with_observation_stats(rng.normal(0, 0.3, size), rng.uniform(0.4, 1.5, size), clip=1.5)


def random_policy(observations, actions, **settings):
    hidden = {} if "network" in settings else {"hidden": (7, 5)}
    return shaken(fastrl.Policy(observations, actions, **hidden | settings))


def leaves(value):
    if isinstance(value, dict | tuple):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [np.asarray(value)]


def as_rows(batch):
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves(batch)], dtype=np.float32)


def compile_c(*arguments, compiler="cc"):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    done = subprocess.run([compiler, *map(str, arguments), "-lm"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


def address(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


class InC:
    def __init__(self, policy, folder, flags=()):
        self.path = Path(tempfile.mkdtemp(dir=folder)) / "policy.c"  # A library is loaded once for each name.
        policy.export(self.path)
        compile_c(*STRICT, *flags, "-shared", "-fPIC", self.path, "-o", self.path.with_suffix(".so"))
        self.library = ctypes.CDLL(str(self.path.with_suffix(".so")))
        self.sizes = {name: int(n) for name, n in re.findall(r"#define POLICY_(\w+)_SIZE (\d+)", self.path.read_text())}

    def act(self, observation):
        row = np.hstack([leaf.ravel() for leaf in leaves(observation)], dtype=np.float32)
        action = np.zeros(self.sizes["ACTION"], np.float32)
        self.library.policy_act(address(row), address(action))
        return action

    def step(self, observations, state=None, mask=None):
        rows = as_rows(observations)
        assert rows.shape[1] == self.sizes["OBSERVATION"]
        actions = np.zeros((len(rows), self.sizes["ACTION"]), np.float32)
        state = np.zeros((len(rows), self.sizes["STATE"]), np.float32) if state is None else state.copy()
        masks = [None] * len(rows) if mask is None else np.array(mask, np.float32)
        for arrays in zip(rows, masks, state, actions, strict=True):
            # What is left in the scratch space must not matter, and nothing beyond it may be touched.
            work = np.full(self.sizes["WORK"] + 64, np.nan, np.float32)
            status = self.library.policy_step(*map(address, arrays), address(work))
            assert np.isnan(work[-64:]).all()
            assert status == np.isnan(arrays[-1]).any()
        return actions, state


class InOnnx:
    def __init__(self, policy, folder, mask=False):
        self.path = Path(tempfile.mkdtemp(dir=folder)) / "policy.onnx"
        policy.export(self.path, mask_input=mask)
        onnx.checker.check_model(self.path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.path, options)
        self.inputs = [each.name for each in self.session.get_inputs()][: -1 if mask else None]

    def run(self, observations, **optional):
        given = dict(zip(self.inputs, leaves(observations), strict=True))
        given |= {name: value for name, value in optional.items() if value is not None}
        feed = {name: np.array(value, np.float32) for name, value in given.items()}
        return dict(zip([each.name for each in self.session.get_outputs()], self.session.run(None, feed), strict=True))

    def step(self, observations, state=None, mask=None):
        outputs = self.run(observations, state=state, mask=mask)
        action = outputs["action"]
        return as_rows(np.where(action == np.iinfo(np.int64).min, np.nan, action)), outputs.get("next_state")


def both(policy, folder, mask=False):
    return InC(policy, folder), InOnnx(policy, folder, mask)


def samples(space, rows=24, seed=0):
    batched = batch_space(space, rows)
    batched.seed(seed)
    return nested(space, unnested("batch", space, batched.sample()))  # In the space's own order.


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def assert_agrees(policy, folder, steps=1, masks=None, observations=None):
    """Over that many steps, each with a state of its own making. Returns the two exports."""
    exports = both(policy, folder, masks is not None)
    state = None
    states = [None, None]
    for step in range(steps):
        batch = samples(policy.observation_space, seed=step) if observations is None else observations
        actions, state = policy.step(batch, state, mask=masks)
        assert len(np.unique(as_rows(actions), axis=0)) > 1, "the test would pass with a constant"
        for i, exported in enumerate(exports):
            own, states[i] = exported.step(batch, states[i], masks)
            assert_close(own, as_rows(actions))
            if state.size:
                assert_close(states[i][:, : state.shape[1]], state)
    return exports

"""The checkpoints in format_1/, and the facts beside each: what the first release did with it.

The release wrote them all, through write_format_1.py. Never rewrite one.
"""

import json
import lzma
from pathlib import Path

import numpy as np

import fastrl
from tests.promises.cases import CASES, TIMINGS, iterate, made_up, snapshot

FOLDER = Path(__file__).with_name("format_1")
# The share of an array's change by which another CPU may miss it.
TOLERANCE = 0.01
# The process has one number of TensorFlow threads, which an earlier test may have fixed.
THREADS = "threads"
EXPECTED_WARNINGS = ("ignore:.*not bit-exact", "ignore:.*goes on with new episodes", "ignore:episodes vary in length")
# Whose update was wrong in that release. All that does not follow from the weights must still go on as it did.
CORRECTED = ("reps", "reps-gru", "td3-lstm", "tenpo-trust-region")
LEARNED = ("policy/weights", "learner/", "metrics/")
# tests/training/test_windows.py checks what becomes of these.
MIGRATED = ("parts/replay/finished/", "parts/replay/open/")


def names_in(*groups):
    return [name for group in groups for name, case in group.items() if case.stored]


def actions_of(policy):
    """Its likeliest and some drawn ones, over an episode of made-up observations."""
    rng = np.random.default_rng(0)
    state = None
    actions = []
    for step in range(8):
        observation = made_up(policy.observation_space, step)
        drawn, _ = policy.step(observation, state, rng=rng)
        likeliest, state = policy.step(observation, state)
        actions.append([likeliest, drawn])
    return np.array(actions, np.float64)


def behaviour_of(agent):
    """The actions of each of its policies, and any values of its critic."""
    found = {f"actions/{i}": actions_of(policy) for i, policy in enumerate(agent.policies)}
    found |= {f"best_actions/{i}": actions_of(policy) for i, policy in enumerate(agent.best_policies)}
    settings = vars(agent.settings)
    if hasattr(agent, "q_values") and not settings.get("recurrent") and settings["frame_stack"] == 1:
        space = agent.policy.observation_space
        found["q_values"] = np.array([agent.q_values(made_up(space, step)) for step in range(8)])
    return found


def write_facts(path, facts):
    """`facts` is a dict of dicts of arrays."""
    plain = {
        part: {key: [array.dtype.str, array.shape, array.ravel().tolist()] for key, array in arrays.items()}
        for part, arrays in facts.items()
    }
    path.write_bytes(lzma.compress(json.dumps(plain).encode()))


def read_facts(path):
    plain = json.loads(lzma.decompress(path.read_bytes()))
    return {
        part: {
            key: np.array(values, dtype).reshape(shape)
            for key, (dtype, shape, values) in arrays.items()
            if not key.startswith(MIGRATED)
        }
        for part, arrays in plain.items()
    }


def facts_of(agent):
    """Trains the agent for one iteration."""
    facts = {"behaviour": behaviour_of(agent), "loaded": snapshot(agent)}
    return facts | {"next": snapshot(iterate(agent, 1))}


def assert_same_layout(state, expected):
    """Later releases may store and log more."""
    layout = {key: (array.dtype, array.shape) for key, array in state.items()}
    assert {key: layout.get(key) for key in expected} == {
        key: (each.dtype, each.shape) for key, each in expected.items()
    }


def assert_acts_the_same(agent, facts):
    behaviour = behaviour_of(agent)
    assert behaviour.keys() == facts["behaviour"].keys()
    for key, expected in facts["behaviour"].items():
        np.testing.assert_allclose(behaviour[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)


def assert_loaded(agent, facts):
    state = snapshot(agent)
    assert_same_layout(state, facts["loaded"])
    for key, expected in facts["loaded"].items():
        if not key.endswith(THREADS):
            np.testing.assert_array_equal(state[key], expected, err_msg=key)


def miss(actual, expected, before):
    """How far an array is from where the release's iteration took it, as a share of the way."""
    known = np.isfinite(expected)
    if not np.array_equal(actual[~known], expected[~known], equal_nan=True):
        return np.inf
    target = expected[known].astype(np.float64)
    has_start = before is not None and before.shape == expected.shape and np.isfinite(before[known]).all()
    way = np.linalg.norm(target - before[known]) if has_start else np.linalg.norm(target)
    rounding = 1e-4 * np.linalg.norm(target) + 1e-12
    return np.linalg.norm(actual[known] - target) / (way + rounding)


def missed_keys(state, facts, tolerance=TOLERANCE):
    """Where a state is not the one that the release had after the next iteration."""
    missed = []
    for key, expected in facts["next"].items():
        if key in TIMINGS or key.endswith(THREADS):
            continue
        if key not in state or state[key].shape != expected.shape:
            same = False
        elif key.startswith("metrics/"):
            same = np.allclose(state[key], expected, rtol=tolerance, atol=1e-4, equal_nan=True)
        elif expected.dtype.kind == "f":
            same = miss(state[key], expected, facts["loaded"].get(key)) <= tolerance
        else:
            same = np.array_equal(state[key], expected)
        if not same:
            missed.append(key)
    return missed


def assert_goes_on(agent, facts, corrected):
    """Not bit for bit, since another CPU rounds differently. bench/same_bits.py checks that on one machine."""
    assert_acts_the_same(agent, facts)
    assert_loaded(agent, facts)
    state = snapshot(iterate(agent, 1))
    assert_same_layout(state, facts["next"])
    missed = missed_keys(state, facts)
    assert [key for key in missed if not (corrected and key.startswith(LEARNED))] == []
    assert not corrected or not np.array_equal(state["policy/weights"], facts["loaded"]["policy/weights"])


def check_shipped(name, agent):
    """For an agent loaded from a checkpoint that was among the release's own tests."""
    with agent:
        assert_goes_on(agent, read_facts(FOLDER / f"shipped-{name}.json.xz"), name in CORRECTED)


def check_case(name):
    facts = read_facts(FOLDER / f"{name}.json.xz")
    with CASES[name].load(FOLDER / f"{name}.h5") as agent:
        assert type(agent) is getattr(fastrl, CASES[name].algorithm)
        assert_goes_on(agent, facts, name in CORRECTED)

import numpy as np
from numpy.testing import assert_allclose

from fastrl.networks.spec import InputScaling
from fastrl.updates.adam import AdamState
from fastrl.updates.transitions import OnTransitions
from tests.references import off_policy as reference
from tests.updates.support import RUNNER

NO_UPDATES = {"learning_starts": 10**9, "buffer_size": 50_000}
ROWS, INPUTS, ACTIONS = 7, 5, 2


def stored(agent):
    """Every transition in the agent's replay buffer, oldest first."""
    return agent.replay.buffer.get(np.arange(len(agent.replay.buffer)))


def nets(agent):
    return agent.state_dict()["learner"]["nets"]


def set_outputs(agent, name, outputs):
    """Make a network give these outputs whatever it sees."""
    state = agent.state_dict()
    state["learner"]["nets"][name][:] = 0
    state["learner"]["nets"][name][-len(outputs) :] = outputs
    agent.load_state_dict(state)


def random_problem(sizes):
    rng = np.random.default_rng(0)
    nets = {}
    for name, size in sizes.items():
        nets |= {name: rng.normal(0, 0.5, size), f"{name}_mean": np.zeros(size), f"{name}_square": np.zeros(size)}
        nets[f"{name}_target"] = rng.normal(0, 0.5, size)
    rows = {name: rng.normal(size=(ROWS, INPUTS)) for name in ("observations", "next_observations")}
    rows |= {name: rng.uniform(size=ROWS) for name in ("rewards", "discounts", "weights")}
    rows |= {name: rng.uniform(-1, 1, (ROWS, ACTIONS)) for name in ("actions", "noise", "target_noise")}
    return nets, rows, rng


def assert_gradient(changed, nets, name, loss):
    # From zero moments, Adam's first mean is a tenth of the gradient.
    assert_allclose(10 * changed[f"{name}_mean"], reference.finite_differences(loss, nets[name]), atol=1e-4, rtol=1e-3)


def take_step(step, state_class, nets, rows, scalars):
    """The first update, on networks that are named as a checkpoint names them. Returns them, and the outputs.

    In place of a `state_class`, a name says that this one network is the state.
    """
    names = [state_class] if isinstance(state_class, str) else state_class._fields
    parts = [
        nets[name] if name.endswith(("target", "plain_q", "_encoders", "range")) else AdamState.start(nets[name])
        for name in names
    ]
    state = parts[0] if isinstance(state_class, str) else state_class(*parts)
    columns = {name: np.asarray(column)[None] for name, column in (rows | {"number": 1}).items()}
    scaling = InputScaling.identity(rows["observations"].shape[-1])
    state, outputs = RUNNER.scan(OnTransitions(step), state, columns, np.zeros(1, int), (scaling, scalars), xla=False)
    changed = {}
    for name, part in zip(names, [state] if isinstance(state_class, str) else state, strict=True):
        is_trained = isinstance(part, AdamState)
        changed |= {name: part.weights, f"{name}_mean": part.mean} if is_trained else {name: part}
    return {name: flat.astype(float) for name, flat in changed.items()}, {name: x[0] for name, x in outputs.items()}

"""The losses and their gradients, against NumPy and finite differences."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.algorithms.on_policy import updates
from fastrl.graphs.descent import Adam, batch_slope
from fastrl.graphs.npo import Surrogate, ValueLoss
from fastrl.graphs.tables import Table
from fastrl.networks.spec import InputScaling
from tests.on_policy import support
from tests.on_policy.support import MODELS, mean
from tests.references import networks as reference

pytestmark = pytest.mark.usefixtures("eager")
KNOBS = {"clip_range": 0.1, "entropy_coef": 0.3, "value_coef": 0.7}


def expected_loss(objective, flat, table):
    columns, size = table.columns, objective.policy.size
    actions, advantages = support.distribution(objective.policy, flat, table), columns["advantages"]
    log_prob = actions.log_prob(columns["samples"])
    ratio = np.exp(log_prob - columns["log_probs"])
    gain = {
        "vanilla": log_prob * advantages,
        "surrogate": ratio * advantages,
        "surrogate_clip": np.minimum(ratio * advantages, ratio.clip(0.9, 1.1) * advantages),
    }[objective.kind]
    bonus = -log_prob if objective.sampled_entropy else actions.entropy()
    bonus = np.log1p(np.exp(bonus)) if objective.softplus_entropy else bonus
    loss = -gain - 0.3 * bonus * (ratio if objective.sampled_entropy else 1)
    if objective.value == "shared":
        loss += 0.7 * (support.outputs(objective.policy.spec, flat, table)[..., -1] - columns["returns"]) ** 2
    elif objective.value:
        values = support.outputs(objective.value, flat[size:], table, "value_memories")[..., 0]
        loss += 0.7 * (values - columns["returns"]) ** 2
    return mean(loss, table)


@pytest.mark.parametrize(
    ("name", "kind", "sampled", "softplus", "value"),
    [
        ("gaussian", "vanilla", False, False, None),
        ("gaussian", "surrogate", True, False, None),
        ("gaussian", "surrogate_clip", False, True, "network"),
        ("masked", "vanilla", True, True, None),
        ("masked", "surrogate_clip", False, False, "shared"),
        ("gru", "surrogate", False, False, "network"),
        ("lstm", "surrogate_clip", False, False, "shared"),
        ("image", "surrogate", False, False, "network"),
    ],
)
def test_surrogates_and_their_gradients(name, kind, sampled, softplus, value):
    rng, model = np.random.default_rng(0), MODELS[name]
    if value == "shared":
        spec = dataclasses.replace(model.spec, outputs=model.spec.outputs + 1, value_head=True)
        model = dataclasses.replace(model, spec=spec)
    own = dataclasses.replace(model.spec, outputs=1, log_stds=0)
    objective = Surrogate(model, kind, sampled, softplus, own if value == "network" else value)
    flat = support.random_weights(model.size + own.size * (value == "network"), rng)
    table = support.random_table(model, flat, rng)
    ruined = support.with_ruined_padding(table)

    gradient, figures = ruined.run(batch_slope, objective, ruined.in_order(), KNOBS, flat)
    assert figures[0] == pytest.approx(expected_loss(objective, flat, table), rel=1e-5)
    np.testing.assert_allclose(
        gradient, reference.gradient(lambda x: expected_loss(objective, x, table), flat), atol=2e-5
    )
    entropy = figures[1 + objective.figures.index("entropy")]
    assert entropy == pytest.approx(mean(support.distribution(model, flat, table).entropy(), table), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_logged_kl_is_the_mean_and_maximum_over_valid_steps(name):
    rng, model = np.random.default_rng(1), MODELS[name]
    old, new = support.random_weights((2, model.size), rng)
    table = support.random_table(model, old, rng)
    kl = support.distribution(model, old, table).kl(support.distribution(model, new, table))[table.valid]
    metrics = updates.measure_kl(Surrogate(model, "surrogate"), support.with_ruined_padding(table), old, new)
    assert metrics == pytest.approx({"mean_kl": kl.mean(), "largest_kl": kl.max()}, rel=1e-4)


def test_predictions_are_not_broadcast_against_targets():
    spec = dataclasses.replace(MODELS["gaussian"].spec, inputs=1, hidden=(), outputs=1, log_stds=0)
    targets = np.array([[1.0], [2.0]], np.float32)
    table = Table(targets[..., None], InputScaling.identity(1), np.ones((2, 1), bool), {"returns": targets})
    assert table.run(batch_slope, ValueLoss(spec), table.in_order(), {}, np.float32([1, 0]))[1][0] == 0


def test_adam_steps_match_numpy():
    rng, model = np.random.default_rng(2), MODELS["gaussian"]
    flat, objective = support.random_weights(model.size, rng), Surrogate(model, "surrogate")
    table = support.random_table(model, flat, rng)
    order = table.shuffled(rng, 8, 1)
    adam = Adam(np.zeros((2, model.size), np.float32), 0, 0.01, 0.1)
    moved, _ = adam.descend(objective, table, flat, KNOBS, order)
    moved, _ = adam.descend(objective, table, moved, KNOBS)

    expected, first, second = flat.astype(float), 0, 0
    parts = [np.isin(np.arange(table.valid.size), rows).reshape(table.valid.shape) for rows in order[:2]]
    for step, valid in enumerate([*parts, table.valid], 1):
        part = dataclasses.replace(table, valid=valid)
        slope = reference.gradient(lambda x, part=part: expected_loss(objective, x, part), expected)
        slope *= min(1, 0.1 / np.linalg.norm(slope))
        first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
        expected = expected - 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * first / (np.sqrt(second) + 1e-5)
    np.testing.assert_allclose(moved, expected, atol=1e-5)
    assert adam.updates == 3


def table_of(valid, sequence_length=None):
    return Table(np.zeros((*valid.shape, 1), np.float32), InputScaling.identity(1), valid, {}, sequence_length)


def test_rows_are_dealt_evenly():
    order = table_of(np.ones((65, 1), bool)).shuffled(np.random.default_rng(0), 64, 1)
    assert (order >= 0).sum(axis=(1, 2)).tolist() == [33, 32]


@given(
    steps=st.integers(1, 12),
    envs=st.integers(1, 4),
    length=st.none() | st.integers(1, 50),
    batch_size=st.integers(1, 20),
    seed=st.integers(0, 99),
)
def test_each_epoch_reads_each_valid_row_once_whatever_the_padding(steps, envs, length, batch_size, seed):
    rng = np.random.default_rng(seed)
    valid = rng.random((steps, envs)) < 0.7
    valid[0, 0] = True
    order = table_of(valid, length).shuffled(rng, batch_size, 2)
    assert order.shape == table_of(np.ones_like(valid), length).shuffled(rng, batch_size, 2).shape
    assert sorted(order[order >= 0]) == sorted(2 * np.flatnonzero(valid).tolist())
    used = order[:, 0, 0] >= 0
    assert (order[~used] == -1).all()
    assert used[: used.sum()].all()
    rank = np.cumsum(valid.T).reshape(envs, steps).T.ravel()  # A sequence goes through time, then on to the next env.
    assert (np.diff(rank[order], axis=1)[order[:, 1:] >= 0] == 1).all()

"""The losses and their gradients, against NumPy and finite differences."""

import dataclasses

import numpy as np
import pytest

from fastrl.algorithms.npo import LOSSES
from fastrl.algorithms.ppo import PPOScalars
from fastrl.networks.spec import InputScaling
from fastrl.training.baselines import ValueLoss
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import DescentScalars, adam_scalars, descend, descend_once
from fastrl.updates.divergence import measure_kl
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import EntropyBonus
from fastrl.updates.tables import Table
from tests.references import networks as reference
from tests.updates import support
from tests.updates.support import MODELS, mean

pytestmark = pytest.mark.usefixtures("eager")
SCALARS = PPOScalars(clip_range=0.1, entropy_coef=0.3, value_coef=0.7)


def expected_loss(loss, flat, table):
    model = loss.model
    columns = table.columns
    actions = support.distribution(model.policy, flat, table)
    advantages = columns["advantages"]
    log_prob = actions.log_prob(columns["actions"])
    ratio = np.exp(log_prob - columns["log_probs"])
    gain = {
        LOSSES["vanilla"]: log_prob * advantages,
        LOSSES["surrogate"]: ratio * advantages,
        LOSSES["surrogate_clip"]: np.minimum(ratio * advantages, ratio.clip(0.9, 1.1) * advantages),
    }[type(loss)]
    bonus = -log_prob if loss.bonus.sampled else actions.entropy()
    bonus = np.log1p(np.exp(bonus)) if loss.bonus.softplus else bonus
    rows = -gain - 0.3 * bonus * (ratio if loss.bonus.sampled else 1)
    if model.value_head:
        rows += 0.7 * (support.outputs(model.policy.spec, flat, table)[..., -1] - columns["returns"]) ** 2
    elif model.value_network:
        values = support.outputs(model.value_network, flat[model.policy.size :], table, "value_memories")[..., 0]
        rows += 0.7 * (values - columns["returns"]) ** 2
    return mean(rows, table)


@pytest.mark.parametrize(
    ("name", "kind", "sampled", "softplus", "value"),
    [
        ("gaussian", "vanilla", False, False, None),
        ("gaussian", "surrogate", True, False, None),
        ("gaussian", "surrogate_clip", False, True, "network"),
        ("masked", "vanilla", True, True, None),
        ("masked", "surrogate_clip", False, False, "shared"),
        ("mixed", "surrogate_clip", False, False, "shared"),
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
    both = PolicyAndValue(model, own if value == "network" else None, value == "shared")
    loss = LOSSES[kind](both, EntropyBonus(sampled, softplus))
    flat = support.random_weights(model.size + own.size * (value == "network"), rng)
    table = support.random_table(model, flat, rng)
    ruined = support.with_ruined_padding(table)

    gradient = support.gradient_of(loss, ruined, flat, SCALARS)
    assert gradient.loss == pytest.approx(expected_loss(loss, flat, table), rel=1e-5)
    expected = reference.gradient(lambda x: expected_loss(loss, x, table), flat)
    np.testing.assert_allclose(gradient.vector, expected, atol=2e-5)
    entropy = gradient.metrics["entropy"]
    assert entropy == pytest.approx(mean(support.distribution(model, flat, table).entropy(), table), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_logged_kl_is_the_mean_and_maximum_over_valid_steps(name):
    rng, model = np.random.default_rng(1), MODELS[name]
    old, new = support.random_weights((2, model.size), rng)
    table = support.random_table(model, old, rng)
    kl = support.distribution(model, old, table).kl(support.distribution(model, new, table))[table.valid]
    metrics = measure_kl(support.RUNNER, model, support.with_ruined_padding(table), old, new)
    assert metrics == pytest.approx({"mean_kl": kl.mean(), "largest_kl": kl.max()}, rel=1e-4)


def test_predictions_are_not_broadcast_against_targets():
    spec = dataclasses.replace(MODELS["gaussian"].spec, inputs=1, hidden=(), outputs=1, log_stds=0)
    targets = np.array([[1.0], [2.0]], np.float32)
    table = Table(targets[..., None], InputScaling.identity(1), np.ones((2, 1), bool), {"returns": targets})
    assert support.gradient_of(ValueLoss(spec), table, [1, 0]).loss == 0


def test_adam_steps_match_numpy():
    rng, model = np.random.default_rng(2), MODELS["gaussian"]
    flat = support.random_weights(model.size, rng)
    loss = LOSSES["surrogate"](PolicyAndValue(model), EntropyBonus())
    table = support.random_table(model, flat, rng)
    pieces = table.shuffled(rng, 8, 1)
    scalars = DescentScalars(adam_scalars(0.01, 0.1), 0, SCALARS)
    state, _ = descend(support.RUNNER, loss, table, pieces, AdamState.start(flat), scalars)
    state, _ = descend_once(support.RUNNER, loss, table, state, scalars._replace(updates_before=pieces.count))

    expected, first, second = flat.astype(float), 0, 0
    parts = [np.isin(np.arange(table.valid.size), rows).reshape(table.valid.shape) for rows in pieces.order[:2]]
    for step, valid in enumerate([*parts, table.valid], 1):
        part = dataclasses.replace(table, valid=valid)
        slope = reference.gradient(lambda x, part=part: expected_loss(loss, x, part), expected)
        slope *= min(1, 0.1 / np.linalg.norm(slope))
        first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
        expected = expected - 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * first / (np.sqrt(second) + 1e-5)
    np.testing.assert_allclose(state.weights, expected, atol=1e-5)

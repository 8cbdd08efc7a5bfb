"""Adversarial observations."""

import dataclasses
import types

import numpy as np
import pytest

import fastrl
from fastrl._base import seeds
from fastrl.graphs.library import tf
from fastrl.options.adversary import Adversary, adversarial_gradient
from fastrl.policies.policy import actor_of
from fastrl.training.advantages import Estimate
from fastrl.updates.adam import AdamState
from fastrl.updates.tables import Minibatch
from tests.options.support import GRU, predictions, problem
from tests.references import networks as reference
from tests.rewards.support import TINY, assert_resumes_exactly
from tests.training.support import iterate
from tests.updates import support


def independent(table):
    """Each step from its stored memory."""
    if not table.sequence_length:
        return table
    return dataclasses.replace(table.with_columns(starts=np.ones_like(table.valid)), sequence_length=1)


def expected_gradient(objective, flat, table, inputs, penalty):
    def total(inputs):
        moved = dataclasses.replace(independent(table), observations=inputs.reshape(table.observations.shape))
        actions, values = predictions(objective, flat, moved)
        gain = actions.log_prob(table.columns["actions"]) * (table.columns["returns"] - values)
        return gain[table.valid].sum() + penalty * np.square(moved.observations - table.observations).sum()

    return reference.gradient(total, inputs.astype(float).ravel()).reshape(inputs.shape)


def test_the_adversarial_gradient_matches_finite_differences_and_the_penalty_has_none_at_the_start(eager):
    objective, flat, table = problem("gaussian")
    columns = {"inputs": table.observations, **table.columns}
    batch = Minibatch(**{name: tf.constant(column[table.valid], tf.float32) for name, column in columns.items()})

    def found(offset, penalty):
        return adversarial_gradient(objective.model, tf.constant(flat), batch, batch.inputs + offset, penalty)

    offset = np.float32([0.3, -0.3, 0.1])  # Squaring their sum would nearly cancel.
    expected = expected_gradient(objective, flat, table, table.observations + offset, 2)
    np.testing.assert_allclose(found(offset, 2), expected[table.valid], atol=1e-4)
    np.testing.assert_array_equal(found(0, 2), found(0, 0))


def blend(loss, flat, table, values, **settings):
    """The inputs and the values that the update would see."""
    run = fastrl.PPO("CartPole-v1", **TINY, normalize_advantages=False, **settings).run
    adversary = Adversary(run, loss.model, types.SimpleNamespace(state=AdamState.start(flat)))
    table = adversary.perturb(Estimate(table, None, values, {})).table
    return table.observations, table.columns["returns"] - table.columns["advantages"]


@pytest.mark.parametrize("name", ["masked", "gru", "image"])
def test_each_row_descends_until_its_gradient_is_small_and_is_then_blended(name, eager):
    objective, flat, table = problem(name)
    valid, inputs, values = table.valid, table.observations.astype(float), np.ones(table.valid.shape)
    tolerance = np.median(np.abs(expected_gradient(objective, flat, table, inputs, 1)[valid]).mean(axis=1))
    for _ in range(2):
        gradient = expected_gradient(objective, flat, table, inputs, 1)
        inputs = inputs - 0.1 * gradient * (np.abs(gradient).mean(axis=2, keepdims=True) >= tolerance)
    moved = predictions(objective, flat, dataclasses.replace(independent(table), observations=inputs))[1]
    descent = {"adversarial_iterations": 2, "adversarial_step_size": 0.1, "adversarial_penalty": 1}
    descent |= {"adversarial_tolerance": tolerance, "adversarial_share": 0.25}
    blended, blended_values = blend(objective, flat, support.with_ruined_padding(table), values, **descent)
    np.testing.assert_allclose(blended[valid], (0.75 * table.observations + 0.25 * inputs)[valid], atol=1e-5)
    np.testing.assert_allclose(blended_values[valid], (0.75 * values + 0.25 * moved)[valid], atol=1e-5)
    assert (blended == table.observations)[valid].all(axis=1).sum() == 3


def test_beta_draws_a_share_for_each_step_also_beside_pieces_of_padding(eager):
    objective, flat, table = problem("gaussian")
    table = support.random_table(objective.model.policy, flat, np.random.default_rng(0), lengths=(6, 1))
    values = np.zeros(table.valid.shape)
    _, whole = blend(objective, flat, table, values, adversarial_iterations=1, adversarial_share=1)
    _, drawn = blend(objective, flat, table, values, adversarial_iterations=1, adversarial_beta=0.5)
    shares = seeds.generator(0, "adversarial shares", 0).beta(0.5, 0.5, (6, 2))
    np.testing.assert_allclose(drawn, whole * shares, atol=1e-6)


@pytest.mark.parametrize("values_too", [True, False])
def test_the_update_sees_the_blend_with_the_original_returns_and_likelihoods(values_too, eager, monkeypatch):
    seen = []
    perturb = Adversary.perturb

    def watched(adversary, estimate):
        perturbed = perturb(adversary, estimate)
        seen.extend([estimate.table, perturbed.table])
        return perturbed

    monkeypatch.setattr(Adversary, "perturb", watched)
    options = {"adversarial_iterations": 1, "adversarial_share": 1, "adversarial_values": values_too}
    agent = fastrl.PPO("CartPole-v1", **TINY, **options, normalize_advantages=False)
    weights, spec = agent.baseline.weights, agent.baseline.spec
    assert not actor_of(agent.policy).scaling.shift.any()
    iterate(agent, 1)
    original, used = seen
    distance = np.linalg.norm(used.observations - original.observations, axis=2).mean()
    assert 0 < agent.history[0]["adversarial_distance"] == pytest.approx(distance, rel=1e-4)
    values = reference.forward(spec, weights, seen[values_too].observations.reshape(16, 4))[0].reshape(8, 2)
    np.testing.assert_allclose(used.columns["advantages"], original.columns["returns"] - values, atol=1e-5)
    for name in ("returns", "log_probs", "actions"):
        np.testing.assert_array_equal(used.columns[name], original.columns[name])


def test_both_options_resume_exactly_across_a_hand_over(tmp_path, eager):
    settings = (
        TINY | GRU | {"baseline": "shared", "adversarial_iterations": 1, "adversarial_beta": 0.2, "rollout_steps": 2}
    )
    phases = {"relearn_phases": 2, "relearn_start": 0, "relearn_steps": 8}
    agent = assert_resumes_exactly(lambda: fastrl.PPO("CartPole-v1", **settings, **phases), tmp_path / "agent", 1, 2)
    assert agent.history[-1]["handovers"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adversarial_iterations": 1, "baseline": "linear"}, "needs a value network"),
        ({"adversarial_step_size": 0.5, "adversarial_penalty": 2}, "swings"),
        ({"adversarial_share": 2}, "at most 1"),
    ],
)
def test_bad_settings_are_refused_before_any_training(settings, message):
    with pytest.raises(ValueError, match=message):
        fastrl.PPO("CartPole-v1", **settings).learn(4096)

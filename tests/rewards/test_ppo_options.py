"""Iterated relearning and adversarial observations."""

import dataclasses

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.on_policy import adversary
from fastrl.algorithms.on_policy.adversary import AdversarySettings
from fastrl.algorithms.on_policy.learner import Learner
from fastrl.graphs.adversary import adversarial_gradient
from fastrl.graphs.descent import slope
from fastrl.graphs.npo import Surrogate
from fastrl.graphs.relearning import StudentLoss
from fastrl.graphs.tables import Table
from fastrl.policies.policy import actor_of
from tests.on_policy import support
from tests.on_policy.support import MODELS
from tests.on_policy.test_losses import KNOBS, expected_loss
from tests.references import networks as reference
from tests.rewards.support import TINY, assert_resumes_exactly
from tests.training.support import iterate, small_ppo

GRU = {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2}


def problem(name):
    """An objective with a value network, weights for both, and a table."""
    rng, model = np.random.default_rng(0), MODELS[name]
    objective = Surrogate(model, "surrogate_clip", value=dataclasses.replace(model.spec, outputs=1, log_stds=0))
    flat = support.random_weights(model.size + objective.value.size, rng)
    return objective, flat, support.random_table(model, flat, rng, lengths=(4, 2))


def predictions(objective, flat, table):
    values = support.outputs(objective.value, flat[objective.policy.size :], table, "value_memories")[..., 0]
    return support.distribution(objective.policy, flat, table), values


def student_slope(objective, table, teacher, student, weight):
    def program(objective, pieces, teacher, student):
        return slope(objective, student, pieces.minibatch(0), pieces.knobs | {"teacher": teacher})

    knobs = KNOBS | {"distillation_coef": weight}
    return table.run(program, StudentLoss(objective), table.in_order(), knobs, teacher, student)


@pytest.mark.parametrize("name", ["gaussian", "masked", "gru"])
def test_the_students_loss_and_its_gradient(name, eager):
    (objective, teacher, table), rng = problem(name), np.random.default_rng(1)
    student = teacher + support.random_weights(len(teacher), rng) / 4
    names = table.columns.keys() & {"advantages", "returns", "memories", "value_memories"}
    own = {name: rng.normal(size=table.columns[name].shape) for name in sorted(names)}
    own_table, (taught, taught_values) = support.changed(table, **own), predictions(objective, teacher, table)

    def expected(flat):
        actions, values = predictions(objective, flat, own_table)
        distillation = support.mean(taught.kl(actions) + 0.5 * (taught_values - values) ** 2, table)
        return expected_loss(objective, flat, own_table) + 0.4 * distillation

    both = support.changed(table, **{f"student_{name}": column for name, column in own.items()})
    gradient, figures = student_slope(objective, both, teacher, student, 0.4)
    assert figures[0] == pytest.approx(expected(student), rel=1e-4)
    np.testing.assert_allclose(gradient, reference.gradient(expected, student), atol=2e-4)


def test_equal_networks_give_no_distillation_loss(eager):
    objective, flat, table = problem("gaussian")
    (gradient, figures), (plain, _) = (student_slope(objective, table, flat, flat, weight) for weight in (1, 0))
    assert figures[-2:].tolist() == [0, 0]
    np.testing.assert_allclose(gradient, plain, atol=1e-6)


def test_the_teacher_learns_as_without_a_student_until_a_fresh_one_takes_over(eager):
    agent = fastrl.PPO("CartPole-v1", **TINY, relearn_phases=2, relearn_start=16, relearn_steps=32)
    first = agent.state_dict()["learner"]["student"]["weights"]
    iterate(agent, 2)
    np.testing.assert_allclose(
        agent.policy.weights, iterate(fastrl.PPO("CartPole-v1", **TINY), 2).policy.weights, atol=1e-7
    )
    iterate(agent, 1)
    assert 0 < np.abs(agent.policy.weights - first).max() < 1e-3  # The student, two small steps from its start.
    second = agent.state_dict()["learner"]["student"]
    assert np.abs(second["weights"] - first).max() > 0.1
    assert not second["adam"].any()
    history = iterate(agent, 3).history
    assert [row["handovers"] for row in history] == [0, 0, 1, 1, 2, 2]
    np.testing.assert_equal([row["student/distillation_coef"] for row in history], [np.nan, 1, 0.5, 1, 0.5, np.nan])


@pytest.mark.parametrize(("done", "total_steps", "weight"), [(3, 1000, 1), (2, 32, np.nan)])
def test_a_new_total_steps_neither_pauses_a_phase_nor_crowns_an_untaught_student(
    done, total_steps, weight, tmp_path, eager
):
    iterate(fastrl.PPO("CartPole-v1", **TINY, relearn_phases=1, total_steps=77), done).save(tmp_path / "agent")
    row = fastrl.load(tmp_path / "agent", total_steps=total_steps).learn(1).history[-1]
    np.testing.assert_equal([row["handovers"], row.get("student/distillation_coef", np.nan)], [0, weight])


def test_the_phases_fit_the_steps_given_to_learn(eager):
    history = fastrl.PPO("CartPole-v1", **TINY, relearn_phases=1).learn(48).history
    assert [row["handovers"] for row in history] == [0, 0, 1]


def test_the_default_phases_have_the_papers_proportions():
    chosen = fastrl.PPO("CartPole-v1", relearn_phases=2, total_steps=190_000).settings
    assert [chosen._phase(0), chosen._phase(1)] == [(50_000, 120_000), (120_000, 190_000)]


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_recurrent_students_memory_advances_ends_with_episodes_and_takes_over(engine, eager, monkeypatch):
    settings = TINY | GRU | {"rollout_steps": 4, "learning_rate": 1e-30, "normalize_observations": False}
    phase = {"relearn_phases": 1, "relearn_start": 0, "relearn_steps": 16}
    agent = fastrl.PPO("CartPole-v1", env_kwargs={"max_episode_steps": 3}, engine=engine, **settings, **phase)
    student, tables = agent.policy.with_weights(agent._state["student"]["weights"]), []
    monkeypatch.setattr(Learner, "minibatches", lambda _, table, done: tables.append(table) or table.in_order())
    iterate(agent, 3)
    state, seen = None, []
    for step, observations in enumerate(np.concatenate([table.observations for table in tables])):
        fresh = step % 3 == 0 if step < 8 or engine == "compiled" else step in (8, 11)  # Gymnasium starts anew.
        seen.append(np.zeros((2, 2)) if fresh else state)
        state = student.step(observations, seen[-1])[1]
    names = "student_memories", "student_memories", "memories"
    found = np.concatenate([table.columns[name] for table, name in zip(tables, names, strict=True)])
    assert np.abs(found[4]).min() > 0
    np.testing.assert_allclose(found, seen, atol=1e-6)


def test_the_student_keeps_the_teachers_score_and_resumes_exactly(tmp_path):
    def new_agent():
        phase = {"relearn_phases": 1, "relearn_start": 128, "relearn_steps": 24_960, "total_steps": 25_088}
        return small_ppo(learning_rate="linear:0.005,0.001", **phase)

    agent = assert_resumes_exactly(new_agent, tmp_path / "agent", 4, 2).learn()
    assert [row["handovers"] for row in agent.history[-2:]] == [0, 1]
    assert fastrl.evaluate(agent.policy, "CartPole-v1", episodes=20).mean > 200  # It never acted. Chance gets 22.


def independent(table):
    """Each step from its stored memory."""
    if not table.sequence_length:
        return table
    return dataclasses.replace(support.changed(table, starts=np.ones_like(table.valid)), sequence_length=1)


def expected_gradient(objective, flat, table, inputs, penalty):
    def total(inputs):
        moved = dataclasses.replace(independent(table), observations=inputs.reshape(table.observations.shape))
        actions, values = predictions(objective, flat, moved)
        gain = actions.log_prob(table.columns["samples"]) * (table.columns["returns"] - values)
        return gain[table.valid].sum() + penalty * np.square(moved.observations - table.observations).sum()

    return reference.gradient(total, inputs.astype(float).ravel()).reshape(inputs.shape)


def test_the_adversarial_gradient_matches_finite_differences_and_the_penalty_has_none_at_the_start(eager):
    objective, flat, table = problem("gaussian")
    order = table.in_order()[:, :, : table.valid.sum()]

    def found(offset, penalty):
        def program(objective, pieces, flat):
            rows = pieces.steps(0)
            return [adversarial_gradient(objective, flat, rows, rows["inputs"] + offset, pieces.knobs)]

        return table.run(program, objective, order, {"penalty": penalty}, flat)[0]

    offset = np.float32([0.3, -0.3, 0.1])  # Squaring their sum would nearly cancel.
    expected = expected_gradient(objective, flat, table, table.observations + offset, 2)
    np.testing.assert_allclose(found(offset, 2), expected[table.valid], atol=1e-4)
    np.testing.assert_array_equal(found(0, 2), found(0, 0))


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
    chosen = AdversarySettings(**descent, adversarial_tolerance=tolerance, adversarial_share=0.25)
    blend = adversary.blend(chosen, objective, flat, support.with_ruined_padding(table), values, None)
    np.testing.assert_allclose(blend.inputs[valid], (0.75 * table.observations + 0.25 * inputs)[valid], atol=1e-5)
    np.testing.assert_allclose(blend.values[valid], (0.75 * values + 0.25 * moved)[valid], atol=1e-5)
    assert (blend.inputs == table.observations)[valid].all(axis=1).sum() == 3


def test_beta_draws_a_share_for_each_step_also_beside_pieces_of_padding(eager):
    objective, flat, table = problem("gaussian")
    table = support.random_table(objective.policy, flat, np.random.default_rng(0), lengths=(6, 1))
    values, chosen = np.zeros(table.valid.shape), AdversarySettings(adversarial_iterations=1, adversarial_share=1)
    whole = adversary.blend(chosen, objective, flat, table, values, None)
    chosen = dataclasses.replace(chosen, adversarial_beta=0.5)
    drawn = adversary.blend(chosen, objective, flat, table, values, np.random.default_rng(3))
    np.testing.assert_allclose(drawn.values, whole.values * np.random.default_rng(3).beta(0.5, 0.5, (6, 2)), rtol=1e-5)


@pytest.mark.parametrize("values_too", [True, False])
def test_the_update_sees_the_blend_with_the_original_returns_and_likelihoods(values_too, eager, monkeypatch):
    seen, run = [], Table.run
    monkeypatch.setattr(Table, "run", lambda table, *arguments: seen.append(table) or run(table, *arguments))
    options = {"adversarial_iterations": 1, "adversarial_share": 1, "adversarial_values": values_too}
    agent = fastrl.PPO("CartPole-v1", **TINY, **options, normalize_advantages=False)
    weights, spec = agent._state["value_weights"], agent._learner.baseline.spec
    assert not actor_of(agent.policy).scaling.shift.any()
    iterate(agent, 1)
    original, used = seen
    distance = np.linalg.norm(used.observations - original.observations, axis=2).mean()
    assert 0 < agent.history[0]["adversarial_distance"] == pytest.approx(distance, rel=1e-4)
    values = reference.forward(spec, weights, seen[values_too].observations.reshape(16, 4))[0].reshape(8, 2)
    np.testing.assert_allclose(used.columns["advantages"], original.columns["returns"] - values, atol=1e-5)
    for name in ("returns", "log_probs", "samples"):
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
        ({"relearn_steps": 5000}, "need relearn_phases"),
        ({"relearn_phases": 1, "baseline": "linear"}, "needs a value network"),
        ({"relearn_phases": 1, "relearn_steps": 10}, "would last 10 steps"),
        ({"relearn_phases": 1, "relearn_start": 5000}, "would last 0 steps"),
        ({"adversarial_iterations": 1, "baseline": "linear"}, "needs a value network"),
        ({"adversarial_step_size": 0.5, "adversarial_penalty": 2}, "swings"),
        ({"adversarial_share": 2}, "at most 1"),
    ],
)
def test_bad_settings_are_refused_before_any_training(settings, message):
    with pytest.raises(ValueError, match=message):
        fastrl.PPO("CartPole-v1", **settings).learn(4096)

"""Iterated relearning."""

import numpy as np
import pytest

import fastrl
from fastrl.options.relearning import StudentLoss, StudentScalars, phase_of
from fastrl.training.policy_gradient import PolicyAdam
from tests.algorithms.test_policy_losses import SCALARS, expected_loss
from tests.options.support import GRU, predictions, problem
from tests.references import networks as reference
from tests.rewards.support import TINY, assert_resumes_exactly
from tests.training.support import iterate, small_ppo
from tests.updates import support


def student_gradient(loss, table, teacher, student, weight):
    return support.gradient_of(StudentLoss(loss), table, student, StudentScalars(SCALARS, weight, teacher))


@pytest.mark.parametrize("name", ["gaussian", "masked", "gru"])
def test_the_students_loss_and_its_gradient(name, eager):
    (objective, teacher, table), rng = problem(name), np.random.default_rng(1)
    student = teacher + support.random_weights(len(teacher), rng) / 4
    names = table.columns.keys() & {"advantages", "returns", "memories", "value_memories"}
    own = {name: rng.normal(size=table.columns[name].shape) for name in sorted(names)}
    own_table, (taught, taught_values) = table.with_columns(**own), predictions(objective, teacher, table)

    def expected(flat):
        actions, values = predictions(objective, flat, own_table)
        distillation = support.mean(taught.kl(actions) + 0.5 * (taught_values - values) ** 2, table)
        return expected_loss(objective, flat, own_table) + 0.4 * distillation

    both = table.with_columns(**{f"student_{name}": column for name, column in own.items()})
    gradient, loss, _ = student_gradient(objective, both, teacher, student, 0.4)
    assert loss == pytest.approx(expected(student), rel=1e-4)
    np.testing.assert_allclose(gradient, reference.gradient(expected, student), atol=2e-4)


def test_equal_networks_give_no_distillation_loss(eager):
    objective, flat, table = problem("gaussian")
    taught, plain = (student_gradient(objective, table, flat, flat, weight) for weight in (1, 0))
    assert taught.metrics["teacher_kl"] == taught.metrics["teacher_value_loss"] == 0
    np.testing.assert_allclose(taught.vector, plain.vector, atol=1e-6)


def test_the_teacher_learns_as_without_a_student_until_a_fresh_one_takes_over(eager):
    agent = fastrl.PPO("CartPole-v1", **TINY, learning_rate=3e-4, relearn_phases=2, relearn_start=16, relearn_steps=32)
    first = agent.state_dict()["learner"]["student"]["weights"]
    iterate(agent, 2)
    np.testing.assert_allclose(
        agent.policy.weights,
        iterate(fastrl.PPO("CartPole-v1", **TINY, learning_rate=3e-4), 2).policy.weights,
        atol=1e-7,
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
    assert [phase_of(chosen, 190_000, index) for index in (0, 1)] == [(50_000, 120_000), (120_000, 190_000)]


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_recurrent_students_memory_advances_ends_with_episodes_and_takes_over(engine, eager, monkeypatch):
    settings = TINY | GRU | {"rollout_steps": 4, "learning_rate": 1e-30, "normalize_observations": False}
    phase = {"relearn_phases": 1, "relearn_start": 0, "relearn_steps": 16}
    agent = fastrl.PPO("CartPole-v1", env_kwargs={"max_episode_steps": 3}, engine=engine, **settings, **phase)
    student, tables = agent.policy.with_weights(agent.student.state_dict()["weights"]), []
    monkeypatch.setattr(PolicyAdam, "minibatches", lambda _, table: tables.append(table) or table.whole)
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"relearn_steps": 5000}, "need relearn_phases"),
        ({"relearn_phases": 1, "baseline": "linear"}, "needs a value network"),
        ({"relearn_phases": 1, "relearn_steps": 10}, "would last 10 steps"),
        ({"relearn_phases": 1, "relearn_start": 5000}, "would last 0 steps"),
    ],
)
def test_bad_settings_are_refused_before_any_training(settings, message):
    with pytest.raises(ValueError, match=message):
        fastrl.PPO("CartPole-v1", total_steps=4096, **settings).learn()


@pytest.mark.parametrize("settings", [{}, {"baseline": "shared"}, GRU])
def test_one_query_asks_the_teacher_and_the_student(settings):
    agent = iterate(small_ppo(relearn_phases=1, relearn_start=0, relearn_steps=10**5, **settings), 1)
    stored = agent.state_dict()["learner"]
    seen = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    states = {}
    for observation in seen:
        found = agent.query_with_student(observation, **states)
        states = {name: found[name] for name in ("state", "student_state")}
    follows = np.arange(3) > 0
    actor = agent.run.actor
    for prefix, weights, own in (
        ("", agent.policy.weights, stored),
        ("student_", stored["student"]["weights"], stored["student"]),
    ):
        trace = actor.spec.trace(weights, actor.scaling, seen, 1, None, follows, hidden=True)
        values = trace.outputs
        if "value_weights" in own:
            values = agent.baseline.spec.trace(own["value_weights"], actor.scaling, seen, 1, None, follows).outputs
        assert found[prefix + "action"] == trace.outputs[-1, :2].argmax()
        assert found[prefix + "value"] == pytest.approx(values[-1, -1])
        np.testing.assert_allclose(found[prefix + "hidden"], trace.hidden[-1], atol=1e-6)
    assert found["value"] != found["student_value"]


def test_the_query_needs_a_student():
    with pytest.raises(ValueError, match="no student without relearn_phases"):
        small_ppo().query_with_student(np.zeros(4))

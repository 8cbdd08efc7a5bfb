import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.algorithms.sac import SACScalars, SACState
from fastrl.algorithms.tqc import TQCStep, truncated
from fastrl.graphs.library import tf
from fastrl.networks.spec import NetworkSpec
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamScalars
from fastrl.updates.quantiles import quantile_huber_loss
from tests.algorithms.off_policy import ACTIONS, INPUTS, assert_gradient, nets, random_problem, take_step
from tests.graphs.player.support import applied, in_kernel
from tests.references import off_policy as reference
from tests.training.support import assert_same_run

ADAM = AdamScalars(learning_rate=0.01)
SCALARS = SACScalars(ActorCriticScalars(ADAM, ADAM, 0.25, None, None), target_entropy=-2, tune_entropy=1)
SMALL = {"preset": False, "hidden": (8,), "quantiles": 4, "num_critics": 3, "dropped_quantiles": 1, "batch_size": 16}


def test_the_worked_values():
    def worked(quantiles, targets, pooled):
        with tf.GradientTape() as tape:
            tape.watch(quantiles)
            loss = quantile_huber_loss(quantiles, targets)
        return loss, tape.gradient(loss, quantiles), truncated(pooled, 2)

    arrays = map(np.array, ([[0, 1]], [[0.5, 3]], [[4, 5, 6, 1, 2, 3]]))
    loss, gradient, kept = (rows[0, 0] for rows in in_kernel(*applied(worked, *arrays))[1].values())
    assert loss == 0.90625
    assert_array_equal(gradient, [-0.1875, -0.3125])
    assert_array_equal(kept, [1, 2, 3, 4])


def test_the_loss_is_the_mean_over_everything():
    """The worked values again, from a critic that is only its biases."""
    model = ActorCritic(NetworkSpec(INPUTS, (), 2 * ACTIONS, "relu"), NetworkSpec(INPUTS + ACTIONS, (), 2, "relu"), 1)
    weights, rows, _ = random_problem({"actor": model.actor.size, "critics": model.critic.size, "log_entropy_coef": 1})
    zeros = np.zeros(model.critic.size - 2)
    weights |= {"critics": np.r_[zeros, 0, 1], "critics_target": np.r_[zeros, 0.5, 3], "log_entropy_coef": np.r_[-80.0]}
    rows |= {"rewards": 0 * rows["rewards"], "discounts": 1 + 0 * rows["rewards"]}
    del rows["weights"]
    changed, outputs = take_step(TQCStep(model, dropped=0), SACState, weights, rows, SCALARS)
    assert_allclose(outputs["value_loss"], 0.90625 / 2, rtol=1e-6)
    assert_allclose(10 * changed["critics_mean"][-2:], [-0.1875 / 2, -0.3125 / 2], rtol=1e-5)


def test_the_gradients_are_those_of_the_papers_losses():
    actor = NetworkSpec(INPUTS, (4,), 2 * ACTIONS, "tanh")
    critic = NetworkSpec(INPUTS + ACTIONS, (5,), 4, "tanh")
    weights, rows, _ = random_problem({"actor": actor.size, "critics": 3 * critic.size, "log_entropy_coef": 1})
    changed, outputs = take_step(TQCStep(ActorCritic(actor, critic, 3), dropped=3), SACState, weights, rows, SCALARS)
    alpha = np.exp(weights["log_entropy_coef"][0])

    def quantiles(flat, inputs, actions):
        return [reference.outputs(critic, own, np.hstack([inputs, actions])) for own in flat.reshape(3, -1)]

    later = rows["next_observations"]
    action, log_prob = reference.squashed_sample(actor, weights["actor"], later, rows["target_noise"])
    kept = np.sort(np.hstack(quantiles(weights["critics_target"], later, action)))[:, :9]
    targets = rows["rewards"][:, None] + rows["discounts"][:, None] * (kept - alpha * log_prob[:, None])

    def value_loss(flat):
        each = [
            reference.quantile_huber(own, targets) for own in quantiles(flat, rows["observations"], rows["actions"])
        ]
        return np.mean(rows["weights"] * np.mean(each, axis=0) / 4)

    def policy_loss(flat):
        action, log_prob = reference.squashed_sample(actor, flat, rows["observations"], rows["noise"])
        return alpha * log_prob.mean() - np.mean(quantiles(changed["critics"], rows["observations"], action))

    assert_gradient(changed, weights, "critics", value_loss)
    assert_gradient(changed, weights, "actor", policy_loss)
    q = np.hstack(quantiles(weights["critics"], rows["observations"], rows["actions"])).mean(1)
    assert_allclose(outputs["errors"], abs(q - targets.mean(1)), atol=1e-5)


def test_it_plays_in_bursts_in_the_kernel_and_resumes_exactly(tmp_path):
    agent = fastrl.TQC(
        "Pendulum-v1", **SMALL | {"preset": "plain"}, learning_starts=64, total_steps=640, runner="kernel"
    ).learn(320)
    assert agent.learner.step.dropped == 3
    agent.save(tmp_path / "agent")
    assert_same_run(fastrl.load(tmp_path / "agent").learn(callback=lambda *_: None), agent.learn())
    assert len({row["steps_per_second"] for row in agent.history[5:]}) == 1  # They were taken as one.


def test_q_is_the_mean_of_all_quantiles_also_in_a_stored_expert(tmp_path):
    agent = fastrl.TQC("Pendulum-v1", **SMALL, normalize_observations=False)
    observation = np.array([0.6, 0.8, 0.3], np.float32)
    inputs = np.r_[observation, agent.act(observation) / 2][None]
    spec = agent.networks.model.critic
    expected = np.mean([reference.outputs(spec, own, inputs) for own in nets(agent)["critics"].reshape(3, -1)])
    assert_allclose(agent.q_values(observation), expected, atol=1e-6)
    agent.save(tmp_path / "expert")
    guided = fastrl.DDPG("Pendulum-v1", expert=tmp_path / "expert")
    assert_allclose(guided.run.actor.extend(observation[None])[0, -1], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"quantiles": 2}, "dropped_quantiles must be less"), ({"quantiles": 10**6}, "memory"), ({"num_critics": 0}, "1")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fastrl.TQC("Pendulum-v1", **settings)

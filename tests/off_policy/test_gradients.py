"""Each update against finite differences of its loss, written out in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastrl.graphs.actor_critic import Cloner, DeterministicLearner, Networks, SoftLearner
from fastrl.graphs.dqn import QLearner
from fastrl.graphs.runtime import tf
from fastrl.networks.spec import NetworkSpec
from tests.references import off_policy as reference

ROWS, INPUTS, ACTIONS = 7, 5, 2
KNOBS = {
    "step": 1,
    "learning_rate": 0.01,
    "value_learning_rate": 0.02,
    "tau": 0.25,
    "value_l2": 0.3,
    "imitation_coef": 0.7,
    "huber_delta": 0.8,
    "has_feedback": 1,
    "target_entropy": -2,
    "tune_entropy": 1,
}


def random_problem(sizes):
    rng = np.random.default_rng(0)
    nets = {}
    for name, size in sizes.items():
        nets |= {name: rng.normal(0, 0.5, size), f"{name}_mean": np.zeros(size), f"{name}_square": np.zeros(size)}
        nets[f"{name}_target"] = rng.normal(0, 0.5, size)
    rows = {name: rng.normal(size=(ROWS, INPUTS)) for name in ("obs", "next_obs", "raw_obs")}
    rows |= {name: rng.uniform(size=ROWS) for name in ("reward", "discount", "weights")}
    rows |= {name: rng.uniform(-1, 1, (ROWS, ACTIONS)) for name in ("action", "noise", "target_noise")}
    return nets, rows, rng


def run(learner, nets, rows):
    def tensors(values):
        arrays = {name: np.asarray(value) for name, value in values.items()}
        return {name: tf.constant(x if x.dtype == bool else x.astype(np.float32)) for name, x in arrays.items()}

    update = learner.update(tensors(nets), tensors(rows), tensors(KNOBS))
    return {name: flat.numpy().astype(np.float64) for name, flat in update.changed.items()}, update


def assert_gradient(changed, nets, name, loss):
    # From zero moments, Adam's first mean is a tenth of the gradient.
    assert_allclose(10 * changed[f"{name}_mean"], reference.finite_differences(loss, nets[name]), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("double", "dueling", "masked"), [(0, 0, 0), (1, 0, 0), (0, 1, 1), (1, 1, 1)])
def test_dqn(double, dueling, masked):
    spec = NetworkSpec(INPUTS, (4, 5), 3, "tanh", layer_norm=bool(dueling))
    nets, rows, rng = random_problem({"q": spec.size, "feedback": spec.size})
    taken, rated, each = rng.integers(3, size=ROWS), rng.integers(3, size=ROWS), np.arange(ROWS)
    rows |= {"action": taken[:, None], "tau": 0.25, "feedback_action": rated[:, None]}
    rows |= {"feedback_obs": rng.normal(size=(ROWS, INPUTS)), "feedback_score": rng.normal(size=ROWS)}
    q = reference.dueling_q if dueling else reference.outputs
    later = q(spec, nets["q_target"], rows["next_obs"])
    ranking = q(spec, nets["q"], rows["next_obs"]) if double else later
    if masked:
        rows["next_mask"] = ranking < ranking.max(1, keepdims=True)
        ranking = np.where(rows["next_mask"], ranking, -np.inf)
    targets = rows["reward"] + rows["discount"] * later[each, ranking.argmax(1)]

    def errors(flat):
        return abs(q(spec, flat, rows["obs"])[each, taken] - targets)

    def huber(flat):
        error = errors(flat)
        return np.mean(rows["weights"] * np.where(error < 0.8, error**2 / 2, 0.8 * (error - 0.4)))

    def misprediction(flat):
        return np.mean((reference.outputs(spec, flat, rows["feedback_obs"])[each, rated] - rows["feedback_score"]) ** 2)

    changed, update = run(QLearner(spec, bool(double), bool(dueling)), nets, rows)
    assert_gradient(changed, nets, "q", huber)
    assert_gradient(changed, nets, "feedback", misprediction)
    assert_allclose(update.errors, errors(nets["q"]), atol=1e-5)
    assert_allclose(changed["q_target"], 0.75 * nets["q_target"] + 0.25 * changed["q"], atol=1e-6)


def actor_critic_problem(outputs, critic_count, guided=False):
    actor = NetworkSpec(INPUTS, (4,), outputs, "tanh", layer_norm=True)
    critic = NetworkSpec(INPUTS + ACTIONS, (5,), 1, "tanh", layer_norm=True)
    nets, rows, _ = random_problem({"actor": actor.size, "critics": critic_count * critic.size, "log_entropy_coef": 1})
    return Networks(actor, critic, critic_count, None, guided), nets, rows


def assert_critics_fit(networks, nets, rows, changed, later):
    spec, targets = networks.critic, rows["reward"] + rows["discount"] * later

    def loss(flat):
        errors = reference.critics(spec, flat, rows["obs"], rows["action"]) - targets
        squares = sum(np.sum(spec.named(part)["l0/w"] ** 2) for part in flat.reshape(-1, spec.size))
        return np.mean(rows["weights"] * (errors**2).sum(0)) + 0.3 / 2 * squares

    assert_gradient(changed, nets, "critics", loss)
    assert_allclose(abs(changed["critics"] - nets["critics"]).max(), 0.02, rtol=1e-3)
    assert_allclose(changed["critics_target"], 0.75 * nets["critics_target"] + 0.25 * changed["critics"], atol=1e-6)


@pytest.mark.parametrize(("twin", "guided"), [(False, False), (False, True), (True, False)])
def test_ddpg_and_td3(twin, guided):
    networks, nets, rows = actor_critic_problem(ACTIONS, 1 + twin, guided)
    noise = rows["target_noise"] if twin else 0 * rows.pop("target_noise")
    changed, _ = run(DeterministicLearner(networks), nets, rows)

    next_action = (np.tanh(reference.outputs(networks.actor, nets["actor_target"], rows["next_obs"])) + noise).clip(
        -1, 1
    )
    later = reference.critics(networks.critic, nets["critics_target"], rows["next_obs"], next_action).min(0)
    assert_critics_fit(networks, nets, rows, changed, later)

    def q_and_action(flat):
        action = np.tanh(reference.outputs(networks.actor, flat, rows["obs"]))
        return reference.critics(networks.critic, changed["critics"], rows["obs"], action)[0], action

    def loss(flat):
        q, action = q_and_action(flat)
        weight = guided * 0.7 * abs(q_and_action(nets["actor"])[0]).mean()
        return weight * np.mean((action - rows["raw_obs"][:, 2:4]) ** 2) - q.mean()

    assert_gradient(changed, nets, "actor", loss)
    assert_allclose(changed["actor_target"], 0.75 * nets["actor_target"] + 0.25 * changed["actor"], atol=1e-6)


def test_td3_moves_only_the_critics_while_the_actor_waits():
    networks, nets, rows = actor_critic_problem(ACTIONS, 2)
    changed, _ = run(DeterministicLearner(networks), nets, rows | {"actor_step": 0})
    for name in ("actor", "actor_mean", "actor_target", "critics_target"):
        assert_array_equal(changed[name], nets[name].astype(np.float32))
    assert abs(changed["critics"] - nets["critics"]).max() > 0.01


def test_sac():
    networks, nets, rows = actor_critic_problem(2 * ACTIONS, 2)
    changed, _ = run(SoftLearner(networks), nets, rows)
    coef = np.exp(nets["log_entropy_coef"][0])

    def soft_value(actor, critics, inputs, noise):
        action, log_prob = reference.squashed_sample(networks.actor, actor, inputs, noise)
        return reference.critics(networks.critic, critics, inputs, action).min(0) - coef * log_prob

    later = soft_value(nets["actor"], nets["critics_target"], rows["next_obs"], rows["target_noise"])
    assert_critics_fit(networks, nets, rows, changed, later)
    assert_gradient(
        changed, nets, "actor", lambda x: -soft_value(x, changed["critics"], rows["obs"], rows["noise"]).mean()
    )
    log_prob = reference.squashed_sample(networks.actor, nets["actor"], rows["obs"], rows["noise"])[1]
    assert_gradient(changed, nets, "log_entropy_coef", lambda log_coef: -log_coef[0] * (log_prob.mean() - 2))


def test_cloning():
    networks, nets, rows = actor_critic_problem(ACTIONS, 1)
    changed, _ = run(Cloner(networks), nets, rows)

    def loss(flat):
        return np.mean((np.tanh(reference.outputs(networks.actor, flat, rows["obs"])) - rows["action"]) ** 2)

    assert_gradient(changed, nets, "actor", loss)

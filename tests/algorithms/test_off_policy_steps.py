"""Each update against finite differences of its loss, written out in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastrl.algorithms.ddpg import DDPGState, DDPGStep
from fastrl.algorithms.dqn import DQNScalars, DQNState, DQNStep
from fastrl.algorithms.sac import SACScalars, SACState, SACStep
from fastrl.algorithms.td3 import TD3Step
from fastrl.networks.spec import NetworkSpec
from fastrl.options.feedback import FeedbackScalars, FeedbackState, FeedbackStep
from fastrl.options.pretraining import CloningStep
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamScalars
from tests.algorithms.off_policy import ACTIONS, INPUTS, ROWS, assert_gradient, random_problem, take_step
from tests.references import off_policy as reference

ADAM = AdamScalars(learning_rate=0.01)
SCALARS = ActorCriticScalars(ADAM, AdamScalars(learning_rate=0.02), tau=0.25, value_l2=0.3, imitation_coef=None)


@pytest.mark.parametrize(("double", "dueling", "masked"), [(0, 0, 0), (1, 0, 0), (0, 1, 1), (1, 1, 1)])
def test_dqn(double, dueling, masked):
    spec = NetworkSpec(INPUTS, (4, 5), 3, "tanh", layer_norm=bool(dueling))
    nets, rows, rng = random_problem({"q": spec.size})
    taken = rng.integers(3, size=ROWS)
    each = np.arange(ROWS)
    rows |= {"actions": taken[:, None], "tau": 0.25}
    q = reference.dueling_q if dueling else reference.outputs
    later = q(spec, nets["q_target"], rows["next_observations"])
    ranking = q(spec, nets["q"], rows["next_observations"]) if double else later
    if masked:
        rows["next_masks"] = ranking < ranking.max(1, keepdims=True)
        ranking = np.where(rows["next_masks"], ranking, -np.inf)
    targets = rows["rewards"] + rows["discounts"] * later[each, ranking.argmax(1)]

    def errors(flat):
        return abs(q(spec, flat, rows["observations"])[each, taken] - targets)

    def huber(flat):
        error = errors(flat)
        return np.mean(rows["weights"] * np.where(error < 0.8, error**2 / 2, 0.8 * (error - 0.4)))

    step = DQNStep(spec, bool(double), bool(dueling))
    changed, outputs = take_step(step, DQNState, nets, rows, DQNScalars(ADAM, huber_delta=0.8))
    assert_gradient(changed, nets, "q", huber)
    assert_allclose(outputs["errors"], errors(nets["q"]), atol=1e-5)
    assert_allclose(changed["q_target"], 0.75 * nets["q_target"] + 0.25 * changed["q"], atol=1e-6)


def test_feedback():
    spec = NetworkSpec(INPUTS, (4, 5), 3, "tanh")
    nets, rows, rng = random_problem({"feedback": spec.size})
    rated = rng.integers(3, size=ROWS)
    rows |= {"actions": rated[:, None], "scores": rng.normal(size=ROWS)}

    def misprediction(flat):
        predicted = reference.outputs(spec, flat, rows["observations"])[np.arange(ROWS), rated]
        return np.mean((predicted - rows["scores"]) ** 2)

    changed, _ = take_step(FeedbackStep(spec), FeedbackState, nets, rows, FeedbackScalars(ADAM, has_feedback=1))
    assert_gradient(changed, nets, "feedback", misprediction)


def actor_critic_problem(outputs, critic_count):
    actor = NetworkSpec(INPUTS, (4,), outputs, "tanh", layer_norm=True)
    critic = NetworkSpec(INPUTS + ACTIONS, (5,), 1, "tanh", layer_norm=True)
    nets, rows, _ = random_problem({"actor": actor.size, "critics": critic_count * critic.size, "log_entropy_coef": 1})
    return ActorCritic(actor, critic, critic_count), nets, rows


def assert_critics_fit(networks, nets, rows, changed, later):
    spec, targets = networks.critic, rows["rewards"] + rows["discounts"] * later

    def loss(flat):
        errors = reference.critics(spec, flat, rows["observations"], rows["actions"]) - targets
        squares = sum(np.sum(spec.named(part)["l0/w"] ** 2) for part in flat.reshape(-1, spec.size))
        return np.mean(rows["weights"] * (errors**2).sum(0)) + 0.3 / 2 * squares

    assert_gradient(changed, nets, "critics", loss)
    assert_allclose(abs(changed["critics"] - nets["critics"]).max(), 0.02, rtol=1e-3)
    assert_allclose(changed["critics_target"], 0.75 * nets["critics_target"] + 0.25 * changed["critics"], atol=1e-6)


@pytest.mark.parametrize(("twin", "guided"), [(False, False), (False, True), (True, False)])
def test_ddpg_and_td3(twin, guided):
    networks, nets, rows = actor_critic_problem(ACTIONS, 1 + twin)
    noise = rows["target_noise"] if twin else 0 * rows.pop("target_noise")
    step = TD3Step(networks) if twin else DDPGStep(networks)
    scalars = SCALARS._replace(imitation_coef=0.7 if guided else None)
    changed, _ = take_step(step, DDPGState, nets, rows | {"actor_number": 1}, scalars)

    next_action = (
        np.tanh(reference.outputs(networks.actor, nets["actor_target"], rows["next_observations"])) + noise
    ).clip(-1, 1)
    later = reference.critics(networks.critic, nets["critics_target"], rows["next_observations"], next_action).min(0)
    assert_critics_fit(networks, nets, rows, changed, later)

    def q_and_action(flat):
        action = np.tanh(reference.outputs(networks.actor, flat, rows["observations"]))
        return reference.critics(networks.critic, changed["critics"], rows["observations"], action)[0], action

    def loss(flat):
        q, action = q_and_action(flat)
        weight = guided * 0.7 * abs(q_and_action(nets["actor"])[0]).mean()
        return weight * np.mean((action - rows["observations"][:, 2:4]) ** 2) - q.mean()

    assert_gradient(changed, nets, "actor", loss)
    assert_allclose(changed["actor_target"], 0.75 * nets["actor_target"] + 0.25 * changed["actor"], atol=1e-6)


def test_td3_moves_only_the_critics_while_the_actor_waits():
    networks, nets, rows = actor_critic_problem(ACTIONS, 2)
    changed, _ = take_step(TD3Step(networks), DDPGState, nets, rows | {"actor_number": 0}, SCALARS)
    for name in ("actor", "actor_mean", "actor_target", "critics_target"):
        assert_array_equal(changed[name], nets[name].astype(np.float32))
    assert abs(changed["critics"] - nets["critics"]).max() > 0.01


def test_sac():
    networks, nets, rows = actor_critic_problem(2 * ACTIONS, 2)
    changed, _ = take_step(SACStep(networks), SACState, nets, rows, SACScalars(SCALARS, -2, tune_entropy=1))
    coef = np.exp(nets["log_entropy_coef"][0])

    def soft_value(actor, critics, inputs, noise):
        action, log_prob = reference.squashed_sample(networks.actor, actor, inputs, noise)
        return reference.critics(networks.critic, critics, inputs, action).min(0) - coef * log_prob

    later = soft_value(nets["actor"], nets["critics_target"], rows["next_observations"], rows["target_noise"])
    assert_critics_fit(networks, nets, rows, changed, later)
    assert_gradient(
        changed, nets, "actor", lambda x: -soft_value(x, changed["critics"], rows["observations"], rows["noise"]).mean()
    )
    log_prob = reference.squashed_sample(networks.actor, nets["actor"], rows["observations"], rows["noise"])[1]
    assert_gradient(changed, nets, "log_entropy_coef", lambda log_coef: -log_coef[0] * (log_prob.mean() - 2))


def test_cloning():
    networks, nets, rows = actor_critic_problem(ACTIONS, 1)
    changed, _ = take_step(CloningStep(networks), "actor", nets, rows, ADAM)

    def loss(flat):
        return np.mean((np.tanh(reference.outputs(networks.actor, flat, rows["observations"])) - rows["actions"]) ** 2)

    assert_gradient(changed, nets, "actor", loss)

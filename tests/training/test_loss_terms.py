"""Users' own terms in a policy's loss."""

import dataclasses

import numpy as np
import pytest

import fastrl
from fastrl import LossTerm
from fastrl.graphs.library import tf
from fastrl.training.sampling import table_of
from fastrl.updates.descent import whole_gradient
from tests.networks.own_networks import blames
from tests.product.agents import tiny
from tests.training.support import iterate, small_ppo
from tests.training.test_keys import KEYS, lottery


def smoothness(policy, batch):
    return tf.reduce_sum(tf.square(policy(batch.observations) - policy(batch.next_observations)), axis=1)


def steadiness(policy, batch):
    return tf.reduce_sum(tf.square(policy(batch.observations) - policy(batch.perturbed(0.3))), axis=1)


def pull(policy, batch):
    return tf.reduce_sum(tf.square(policy(batch.observations) - 0.5), axis=1)


def decay(policy, batch):
    return tf.reduce_sum(tf.square(policy.weights["out/w"]))


def test_the_value_is_numpys_and_the_gradient_matches_finite_differences():
    terms = [LossTerm("smooth", smoothness, 3.0), LossTerm("decay", decay, 0.5)]
    agent = iterate(small_ppo("Pendulum-v1", loss_terms=terms, action_head="continuous", clip_actions=False), 1)
    run = agent.run
    run.weights = np.random.default_rng(0).normal(0, 0.5, run.weights.size)
    batch = agent.collector.collect().batch

    def by_numpy(weights):
        policy = run.policy.with_weights(weights)
        gaps = policy.act(batch.observations).astype(float) - policy.act(batch.next_observations)
        return np.square(gaps).sum(axis=-1).mean(), np.square(policy.named_weights["out/w"]).sum()

    zeros = np.zeros(batch.valid.shape)
    table = table_of(run, run.actor, batch, advantages=zeros, returns=zeros)
    scalars = agent.learner.loss.scalars(clip_range=0.2, entropy_coef=0, value_coef=0)
    gradient = whole_gradient(run.runner, agent.learner.loss, table, agent.learner.adam.state.weights, scalars)
    logged = gradient.metrics["loss/smooth"], gradient.metrics["loss/decay"]
    assert logged == pytest.approx(by_numpy(run.weights), rel=1e-4)
    for index in (0, 5, 26, 35):
        step = 1e-2 * np.eye(run.weights.size)[index]
        slope = (np.subtract(by_numpy(run.weights + step), by_numpy(run.weights - step))) @ [3.0, 0.5] / 2e-2
        assert gradient.vector[index] == pytest.approx(slope, rel=0.02, abs=1e-4)


@pytest.mark.parametrize("name", ["ppo", "trpo", "reps", "dqn", "td3", "sac", "td7"])
def test_a_term_is_minimised_logged_and_resumed(name, tmp_path):
    def last_value(weight):
        agent = tiny(
            name, loss_terms=[LossTerm("pull", pull, weight)], **({} if name == "reps" else {"learning_rate": 0.02})
        )
        agent.learn(400)
        assert agent.runner == "kernel"
        return agent, [row["loss/pull"] for row in agent.history if np.isfinite(row["loss/pull"])][-1]

    agent, pulled = last_value("linear:900,0")
    assert pulled < 0.5 * last_value(0.0)[1]
    assert agent.history[-1]["loss_weight/pull"] == pytest.approx(900 * (1 - agent.history[-2]["steps"] / 10**6))
    agent.save(tmp_path / "agent.h5")
    resumed = fastrl.load(tmp_path / "agent.h5", loss_terms=agent.settings.loss_terms)
    np.testing.assert_array_equal(resumed.learn(64).policy.weights, agent.learn(64).policy.weights)


def test_bursts_give_what_single_iterations_do():
    terms = [LossTerm("steady", steadiness, "linear:50,0,0.0002"), LossTerm("smooth", smoothness)]
    at_once = tiny("sac", loss_terms=terms).learn(320)
    singly = tiny("sac", loss_terms=terms).learn(320, callback=lambda *_: None)
    np.testing.assert_array_equal(at_once.policy.weights, singly.policy.weights)
    for name in ("loss/steady", "loss/smooth", "loss_weight/steady"):
        assert [row[name] for row in at_once.history] == pytest.approx([row[name] for row in singly.history])
    assert at_once.history[-1]["loss/steady"] > 0


def test_a_term_sees_raw_parts_and_the_policy_needs_only_its_own():
    def mirrored(policy, batch):
        gap = policy({"target": -batch.observations["target"]}) + policy(batch.observations)
        return tf.square(gap[:, 0])

    def prize(policy, batch):
        return batch.observations["prize"][:, 0] + 0 * policy.entropy(batch.observations)

    def likelihood(policy, batch):
        return policy.log_prob(batch.observations, batch.actions) * batch.advantages * batch.rewards

    terms = [LossTerm(term.__name__, term, 0.0) for term in (mirrored, prize, likelihood)]
    metrics = iterate(small_ppo(lottery(), **KEYS, loss_terms=terms), 2).history[-1]
    assert metrics["loss/prize"] == pytest.approx(4, abs=0.8)
    assert 0 < metrics["loss/mirrored"] < 0.01


def test_only_the_weights_can_change_and_a_resume_keeps_them(tmp_path):
    term = LossTerm("pull", pull, 1.0)
    agent = small_ppo(loss_terms=term).set(loss_terms=dataclasses.replace(term, weight=2.0))
    assert iterate(agent, 1).history[0]["loss_weight/pull"] == 2
    assert [change["name"] for change in agent.changes] == ["loss_terms"]
    for others in ([], LossTerm("pull", decay)):
        with pytest.raises(ValueError, match="only the weights can change"):
            agent.set(loss_terms=others)
    agent.save(tmp_path / "agent.h5")
    with pytest.warns(UserWarning, match=r"goes on with the run's weight 2\.0"):
        assert fastrl.load(tmp_path / "agent.h5", loss_terms=term).settings.loss_terms[0].weight == 2
    with pytest.raises(ValueError, match=r"fastrl.load\(path, loss_terms=...\)"):
        fastrl.load(tmp_path / "agent.h5")
    with pytest.raises(ValueError, match=r"has the loss terms \['pull'\], but loss_terms has \['push'\]"):
        fastrl.load(tmp_path / "agent.h5", loss_terms=LossTerm("push", pull))


def keeps_an_axis(policy, batch):
    return tf.square(policy(batch.observations))  # here


def broadcasts(policy, batch):
    return policy(batch.observations)[:, :1] * batch.rewards  # here


def has_no_gradient(policy, batch):  # here
    return tf.cast(tf.argmax(policy(batch.observations), axis=1), tf.float32)


def returns_a_float(policy, batch):  # here
    return 0.0


def draws(policy, batch):
    noise = tf.random.normal(batch.observations.shape)  # here
    return policy(batch.observations + noise)[:, 0]


def cuts_the_observation(policy, batch):
    return policy(batch.observations[:, :2])[:, 0]  # here


def misspells(policy, batch):
    return policy(batch.obs)[:, 0]  # here


def branches(policy, batch):
    return max(policy(batch.observations)[0, 0], 0.0)  # here


def wants_advantages(policy, batch):
    return policy(batch.observations)[:, 0] * batch.advantages  # here


def wants_entropy(policy, batch):
    return policy.entropy(batch.observations)  # here


MISTAKES = {
    keeps_an_axis: "reduce it along axis=-1",
    broadcasts: r"made \(7, 7\) from 7 rows",
    has_no_gradient: "has no gradient",
    returns_a_float: "but returned 0.0",
    draws: r"draws random numbers.*batch.perturbed",
    cuts_the_observation: r"expected rows of \(4,\)",
    misspells: "no attribute 'obs'",
    branches: "tf.where",
    wants_advantages: "have no advantages",
    wants_entropy: "need an on-policy algorithm",
}


@pytest.mark.parametrize("function", MISTAKES)
def test_a_mistake_is_named_with_its_line_before_training(function):
    with pytest.raises((TypeError, ValueError), match=f"(?s)loss term 'mine'.*{MISTAKES[function]}") as caught:
        tiny("dqn", loss_terms=LossTerm("mine", function))
    assert blames(caught.value, function)


def infinite_slope(policy, batch):  # here
    return tf.sqrt(0 * policy(batch.observations)[:, 0])


def unplayable(policy, batch):
    return tf.math.lgamma(2 + policy(batch.observations)[:, 0])  # here


def test_what_shows_only_in_training_points_at_the_line_too():
    with pytest.raises(fastrl.NonFiniteError, match="sqrt's at 0") as caught:
        iterate(small_ppo(loss_terms=LossTerm("mine", infinite_slope)), 1)
    assert blames(caught.value, infinite_slope)
    with pytest.raises(ValueError, match="cannot play TensorFlow's operation Lgamma") as caught:
        iterate(small_ppo(loss_terms=LossTerm("mine", unplayable), runner="kernel"), 1)
    assert blames(caught.value, unplayable)


def test_bad_terms_are_refused():
    for arguments, message in [
        (("a b", pull), "must be a word"),
        (("a", None), "needs a function"),
        (("a", pull, "linear:1"), "the weight of 'a'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            LossTerm(*arguments)
    with pytest.raises(TypeError, match=r"list of fastrl\.LossTerm"):
        small_ppo(loss_terms=[pull])
    with pytest.raises(ValueError, match="two terms with the name 'a'"):
        small_ppo(loss_terms=[LossTerm("a", pull), LossTerm("a", decay)])
    with pytest.raises(ValueError, match="no memories for next_observations"):
        small_ppo(loss_terms=LossTerm("a", smoothness), recurrent="gru")

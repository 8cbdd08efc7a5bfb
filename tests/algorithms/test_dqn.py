import math

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.policies.policy import actor_of
from tests.algorithms.off_policy import NO_UPDATES, nets, set_outputs, stored
from tests.references import off_policy as reference
from tests.tasks import off_policy as tasks
from tests.toy_envs import Match

Q, FEEDBACK = np.array([0.0, 1.0, 0.5]), np.array([0.1, -0.1, 0.2])


def with_fixed_networks(**options):
    agent = fastrl.DQN("MountainCar-v0", preset="plain", feedback=lambda *_: None, **NO_UPDATES, **options)
    set_outputs(agent, "q", Q)
    set_outputs(agent, "feedback", FEEDBACK)
    return agent


def mixture(share, epsilon, allowed):
    by_q = epsilon * allowed / allowed.sum() + (1 - epsilon) * (np.arange(3) == np.where(allowed, Q, -9).argmax())
    odds = np.exp(10 * FEEDBACK) * allowed
    return share * by_q + (1 - share) * odds / odds.sum()


@pytest.mark.parametrize("allowed", [[1, 1, 1], [1, 0, 1]])
@pytest.mark.parametrize(("share", "epsilon"), [(0, 0.5), (0.3, 0.6), (1, 0.3), (1, 0)])
def test_action_frequencies_follow_the_mixture(share, epsilon, allowed):
    agent = with_fixed_networks()
    agent.rl_importance, agent.epsilon = share, epsilon
    actions = agent.act(np.zeros((20_000, 2)), rng=np.random.default_rng(0), mask=allowed)
    frequencies = np.bincount(actions, minlength=3) / len(actions)
    assert_allclose(frequencies, mixture(share, epsilon, np.array(allowed)), atol=0.015)
    assert not frequencies[np.equal(allowed, 0)].any()


@pytest.mark.parametrize(("param_noise", "epsilon"), [(False, 0.6), (True, 0)])
def test_training_follows_the_mixture_and_parameter_noise_replaces_epsilon(param_noise, epsilon):
    agent = with_fixed_networks(num_envs=100, train_every=10_000, param_noise=param_noise, epsilon=0.6)
    agent.rl_importance, agent.replay.warm_up.pretrained = 0.3, True
    actions = stored(agent.learn(10_000))["action"][:, 0].astype(int)
    assert_allclose(np.bincount(actions) / len(actions), mixture(0.3, epsilon, np.ones(3)), atol=0.02)


@pytest.mark.parametrize(("share", "action"), [(0, 2), (0.49, 2), (0.5, 1), (1, 1)])
def test_deterministic_acting_follows_the_larger_share(share, action, tmp_path):
    agent = with_fixed_networks()
    agent.rl_importance = share
    agent.save(tmp_path / "a.h5")
    for actor in (agent, agent.policy, fastrl.load_policy(tmp_path / "a.h5")):
        assert actor.act([0, 0]) == action
    assert_array_equal(agent.q_values([0, 0]), Q)
    assert agent.act([0, 0], return_q=True) == (action, Q[action])


def test_overrides_last_until_they_are_lifted():
    agent = with_fixed_networks(total_steps=1280, epsilon="linear:1,0.2,0.5", rl_importance="linear:0,1")

    def steer(agent, metrics):
        if metrics["iteration"] in (2, 4):
            agent.epsilon = agent.rl_importance = 0.75 if metrics["iteration"] == 2 else None

    history = agent.learn(callback=steer).history
    assert [row["epsilon"] for row in history[:5]] == pytest.approx([1, 0.92, 0.75, 0.75, 0.68])
    assert [row["rl_importance"] for row in history[:5]] == pytest.approx([0, 0.05, 0.75, 0.75, 0.2])
    assert history[-1]["epsilon"] == 0.2
    with pytest.raises(ValueError, match="epsilon must be at most 1"):
        agent.epsilon = 2


def test_without_feedback_q_chooses_every_action():
    agent = fastrl.DQN("CartPole-v1")
    assert agent.rl_importance == 1
    with pytest.raises(ValueError, match="without feedback"):
        agent.rl_importance = 0.5
    with pytest.raises(ValueError, match="without feedback"):
        fastrl.DQN("CartPole-v1", rl_importance=0.5)


def test_rare_feedback_teaches_what_the_reward_does_not():
    calls = []

    def contrary(observation, action):
        calls.append((observation, action))
        return None if len(calls) % 10 else float(action == -observation)

    agent = fastrl.DQN(Match, feedback=contrary, rl_importance=0.4, learning_starts=500).learn(1500)
    assert len(calls) == agent.steps
    assert {*np.ravel(calls)} == {-1, 0, 1}
    assert agent.history[-1]["feedback_count"] == agent.steps // 10
    assert agent.policy.act([-1, 0, 1]).tolist() == [1, 0, -1]
    agent.rl_importance = 1
    assert agent.policy.act([-1, 0, 1]).tolist() == [-1, 0, 1]
    assert_allclose(agent.q_values([-1, -1], [-1, 1]), [1, 0], atol=0.05)


@pytest.mark.parametrize(("answer", "error"), [("good", TypeError), ([1, 2], TypeError), (math.nan, ValueError)])
def test_bad_feedback_is_refused(answer, error):
    with pytest.raises(error, match="feedback"):
        fastrl.DQN(Match, feedback=lambda *_: answer).learn(1)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masks_hold_in_acting_and_in_the_target(mode):
    env = tasks.Masked if mode is None else SyncVectorEnv([tasks.Masked] * 2, autoreset_mode=mode)
    options = {"gamma": 0.5, "n_step": 1, "learning_rate": 1e-3, "learning_starts": 0, "target_update_every": 64}
    agent = fastrl.DQN(env, num_envs=2, epsilon=0.5, **options)
    set_outputs(agent, "q", [0, 0, 50])  # Only a mask keeps this action out.
    state = agent.state_dict()
    state["learner"]["nets"]["q"][:-3] = nets(fastrl.DQN(tasks.Masked))["q"][:-3]
    agent.load_state_dict(state)
    agent.learn(2000)
    q = agent.q_values([0, 1])
    assert q[1, 2] > 5
    assert_allclose([*q[0, :2], *q[1, :2]], [0.5, 0.5, 0, 1], atol=0.15)
    assert fastrl.evaluate(agent.policy, env, episodes=4).mean == 1


def test_a_mask_that_forbids_everything_within_an_episode_is_an_error():
    class Stuck(tasks.Masked):
        masks = ([1, 1, 1], [0, 0, 0], [1, 1, 1])

    with pytest.raises(ValueError, match=r"action_mask.*forbids every action"):
        fastrl.DQN(Stuck).learn(10)


def test_the_dueling_head_folds_into_the_policy():
    agent = fastrl.DQN("MountainCar-v0", preset=False, hidden=(6, 7), dueling=True)
    state, rng = agent.state_dict(), np.random.default_rng(0)
    flat = state["learner"]["nets"]["q"]
    flat[:] = rng.normal(size=flat.shape)
    agent.load_state_dict(state)
    observations = rng.normal(size=(20, 2))
    q = reference.dueling_q(actor_of(agent.policy).spec, flat, observations)
    assert_allclose(agent.q_values(observations), q, atol=1e-4)
    assert_array_equal(agent.policy.act(observations), q.argmax(1))


@pytest.mark.parametrize(
    ("options", "target"), [({"param_noise_target": 0.02}, 0.02), ({"epsilon": 0.3}, -math.log(0.8))]
)
def test_the_measured_kl_settles_at_its_target(options, target):
    agent = fastrl.DQN(Match, param_noise=True, param_noise_adapt_every=1, learning_starts=0, **options).learn(3200)
    spec, flat, rng = actor_of(agent.policy).spec, agent.policy.weights, np.random.default_rng(0)

    def log_policy(weights):
        q = reference.outputs(spec, weights, np.eye(3))
        return q - np.log(np.exp(q).sum(1, keepdims=True))

    clean, sigma = log_policy(flat), np.mean([row["param_noise_std"] for row in agent.history[-15:]])
    noisy = np.array([log_policy(flat + sigma * rng.normal(size=flat.shape)) for _ in range(300)])
    assert np.median((np.exp(clean) * (clean - noisy)).sum(2).mean(1)) == pytest.approx(target, rel=0.35)


@pytest.mark.parametrize(
    ("layers", "perturbed"), [(None, {"l0/w", "l0/b", "l1/w", "l1/b", "out/w", "out/b"}), (["l1"], {"l1/w", "l1/b"})]
)
def test_only_the_chosen_layers_are_perturbed(layers, perturbed):
    agent = fastrl.DQN(Match, param_noise=True, param_noise_layers=layers, layer_norm=True, **NO_UPDATES).learn(1)
    noise = actor_of(agent.policy).spec.named(agent.state_dict()["parts"]["exploration"]["weights"][0])
    assert {name for name, part in noise.items() if part.any()} == perturbed
    assert noise["l1/w"].std() == pytest.approx(1, abs=0.05)


def test_dqn_learns_cartpole():
    agent = fastrl.DQN("CartPole-v1", preset=False).learn(20_000)
    assert fastrl.evaluate(agent.policy, "CartPole-v1").mean > 150  # Random play earns 22.


def test_dueling_starts_from_a_plain_policy_as_that_acts_and_learns_what_it_plays(tmp_path):
    rng = np.random.default_rng(0)
    plain = fastrl.DQN("CartPole-v1", preset=False, hidden=(6,)).policy
    plain = plain.with_weights(rng.normal(size=len(plain.weights)))
    settings = {"initial_policy": plain, "preset": False, "learning_starts": 0, "learning_rate": 1e-30}
    agent, unsplit = (fastrl.DQN("CartPole-v1", dueling=dueling, **settings) for dueling in (True, False))
    np.testing.assert_allclose(agent.policy.weights, plain.weights, atol=1e-6)

    agent.save(tmp_path / "agent")
    rows = [each.learn(64).history[-1] for each in (fastrl.load(tmp_path / "agent"), unsplit)]
    assert rows[0]["q_mean"] == pytest.approx(rows[1]["q_mean"], rel=1e-4)

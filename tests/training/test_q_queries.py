"""`step`, by which a user's own loop explores through whole episodes."""

import numpy as np
import pytest

import fastrl

SEEN = np.float32([1, 0, 0.5])


def played(agent, observations, rng, **options):
    state = None
    actions = []
    for observation in observations:
        action, state = agent.step(observation, state, rng=rng, **options)
        actions.append(action)
    return np.array(actions)


def test_ornstein_uhlenbeck_noise_lasts_between_calls():
    agent = fastrl.DDPG("Pendulum-v1", action_noise="ou", action_noise_std=0.1, ou_theta=0.2, ou_dt=1.0)
    noise = (played(agent, np.tile(SEEN, (30, 2000, 1)), np.random.default_rng(0)) - agent.act(SEEN))[..., 0] / 2
    assert noise[0].std() == pytest.approx(0.1, rel=0.06)
    assert noise[-1].std() == pytest.approx(0.1 / np.sqrt(1 - 0.8**2), rel=0.06)
    assert np.corrcoef(noise[-1], noise[-2])[0, 1] == pytest.approx(0.8, abs=0.03)


def test_perturbed_weights_last_for_an_episode_and_training_is_left_alone():
    agent = fastrl.DDPG("Pendulum-v1", param_noise=True, action_noise=None, hidden=(8,))
    before = agent.explorer.state_dict()
    rng = np.random.default_rng(0)
    clean, state = agent.step([SEEN, SEEN])  # The first noise is drawn when it is first asked for.
    first, state = agent.step([SEEN, SEEN], state, rng=rng)
    second, state = agent.step([SEEN, SEEN], state, rng=rng, episode_start=[False, True])
    assert second[0] == first[0]
    assert len({clean[0, 0], first[0, 0], first[1, 0], second[1, 0]}) == 4
    np.testing.assert_equal(agent.explorer.state_dict(), before)


@pytest.mark.parametrize(("algorithm", "env"), [("DQN", "MountainCar-v0"), ("SAC", "MountainCarContinuous-v0")])
def test_without_noise_it_is_act(algorithm, env):
    agent = getattr(fastrl, algorithm)(env)
    action, _, q = agent.step(SEEN[:2], return_q=True)
    assert (action, q) == agent.act(SEEN[:2], return_q=True)


def test_a_recurrent_agent_gives_its_policys_action_and_its_critics_q():
    agent = fastrl.TD3("Pendulum-v1", recurrent="lstm", recurrent_size=3, hidden=(4,), param_noise=True)
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(4, 3)).astype(np.float32)
    state = noisy_state = own_state = None
    for observation in seen:
        action, state, q = agent.step(observation, state, return_q=True)
        noisy, noisy_state, noisy_q = agent.step(observation, noisy_state, rng=rng, return_q=True)
        expected, own_state = agent.policy.step(observation, own_state)
        assert (action, q) == (expected, noisy_q)
        assert noisy != action
    critic = agent.networks.critic()
    estimates = []
    for weights, (spec, summary) in zip(critic.weights, agent.networks.remembering().networks[1:], strict=True):
        past = spec.trace(summary, critic.scaling, seen, 1, None, np.arange(4) > 0).outputs[-1]
        inputs = np.concatenate([seen[-1], past, action / 2], dtype=np.float32)[None]
        estimates.append(critic.spec.predict(weights[: critic.spec.size], critic.scaling.identity(7), inputs, 1).item())
    assert q == pytest.approx(min(estimates), abs=1e-6)


def test_a_state_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"state has shape \(3,\), expected \(2,\)"):
        fastrl.DDPG("Pendulum-v1").step(SEEN, np.zeros(3))


@pytest.mark.parametrize("epsilon", [0.0, 0.6])
def test_epsilon_on_top_of_parameter_noise(epsilon):
    agent = fastrl.DQN("MountainCar-v0", param_noise=True, param_noise_epsilon=epsilon, hidden=(4,))
    actions = played(agent, np.tile(SEEN[:2], (2, 4000, 1)), np.random.default_rng(0))
    greedy = 1 - epsilon + epsilon / 3
    assert np.mean(actions[0] == actions[1]) == pytest.approx(greedy**2 + 2 * (epsilon / 3) ** 2, abs=0.03)

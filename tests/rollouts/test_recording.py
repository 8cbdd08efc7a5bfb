import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.toy_envs import Counter, Sampler


class Masked(Counter):
    """Only the action count % 2 is allowed."""

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.array([True, False])}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.arange(2) == self.count[0] % 2}


def policy_for(env, **options):
    return fastrl.Policy(env.observation_space, env.action_space, **options)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_episodes_are_whole_and_in_order_in_every_reset_mode(mode):
    makers = [lambda: Counter(2), lambda: Counter(4, "truncated", 3.0)]
    envs = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    demos = fastrl.record_demonstrations(policy_for(Counter()), envs, episodes=3)
    assert demos.observations.ravel().tolist() == [0, 1, 0, 1, 2, 3, 0, 1]
    assert (demos.lengths.tolist(), demos.returns.tolist()) == ([2, 4, 2], [2, 12, 2])
    assert [np.flatnonzero(demos.extras[name]).tolist() for name in ("terminated", "truncated")] == [[1, 7], [5]]
    assert demos.final_observations.ravel().tolist() == [2, 4, 2]
    assert "action_masks" not in demos.extras


def test_recorded_actions_are_the_policys_and_earned_the_rewards():
    policy = policy_for(gymnasium.make("Pendulum-v1"), recurrent="gru", hidden=(4,), recurrent_size=3)
    policy = policy.with_weights(np.random.default_rng(0).normal(size=len(policy.weights)))
    demos = fastrl.record_demonstrations(policy, "Pendulum-v1", episodes=20, max_episode_steps=5)
    assert demos.lengths.tolist() == [5] * 20
    assert demos.extras["truncated"].sum() == len(np.unique(demos.observations[::5, 0])) == 20
    longer = fastrl.record_demonstrations(policy, "Pendulum-v1", episodes=20, max_episode_steps=6)
    np.testing.assert_array_equal(demos.final_observations, longer.observations[5::6])
    state = None
    for t in range(5):
        actions, state = policy.step(demos.observations[t::5], state)
        np.testing.assert_array_equal(demos.actions[t::5], actions)
    cos, sin, speed = demos.observations.T
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * demos.actions[:, 0] ** 2
    np.testing.assert_allclose(demos.extras["rewards"], -cost, atol=1e-4)


def test_masks_hold_and_the_seed_decides_the_draws():
    policy = policy_for(Counter())
    demos = fastrl.record_demonstrations(policy, Masked(6), episodes=2, deterministic=False)
    assert demos.actions.tolist() == [0, 1] * 6
    assert demos.extras["action_masks"].tolist() == [[True, False], [False, True]] * 6
    assert demos.extras["next_action_masks"][:5].tolist() == demos.extras["action_masks"][1:6].tolist()
    draws = [
        fastrl.record_demonstrations(policy, Counter(30), episodes=1, deterministic=False, seed=s) for s in (1, 1, 2)
    ]
    assert draws[0].actions.tolist() == draws[1].actions.tolist() != draws[2].actions.tolist()


def test_images_are_kept_as_the_environment_gave_them():
    env = Sampler(spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Discrete(2))
    demos = fastrl.record_demonstrations(policy_for(env, image_size=(3, 3), frame_stack=2), env, episodes=2)
    assert (demos.observations.shape, demos.observations.dtype) == ((6, 6, 6, 3), np.uint8)


def test_bad_arguments_are_named():
    policy = policy_for(Counter())
    with pytest.raises(ValueError, match="the policy has the observation space"):
        fastrl.record_demonstrations(policy, "CartPole-v1")
    with pytest.raises(ValueError, match="more than this machine's memory"):
        fastrl.record_demonstrations(policy, Counter(), episodes=2**50)

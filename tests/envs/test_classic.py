"""The compiled twins against Gymnasium's originals."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

import fastrl
from fastrl.envs.classic.pendulum import pendulum

IDS = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
VARIANTS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("CartPole-v1", {"max_episode_steps": 15}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
    ("Pendulum-v1", {"g": 3.7}),
]


def driving_action(env, observation, episode, rng):
    """Random, still, or along the motion, so that the goals, walls and speed limits are all reached."""
    space = env.action_space
    push = [rng.uniform(-1, 1), 0.0, np.sign(observation[-1])][episode % 3]
    if isinstance(space, gymnasium.spaces.Box):
        return (1.2 * push * space.high).astype(np.float32)  # Also beyond the bounds.
    return int(np.rint((push + 1) / 2 * (space.n - 1)))


@pytest.mark.parametrize(("env_id", "kwargs"), [(env_id, {}) for env_id in IDS] + VARIANTS)
def test_each_step_matches_from_the_same_state(env_id, kwargs):
    original = gymnasium.make(env_id, **kwargs)
    twin = fastrl.make_vec(env_id, env_kwargs=kwargs, engine="compiled", autoreset_mode="disabled")
    assert twin.single_observation_space == original.observation_space
    assert twin.single_action_space == original.action_space
    rng, endings = np.random.default_rng(0), set()
    for episode in range(6):
        observation, ended = twin.reset(seed=episode)[0][0], False
        original.reset()
        size = len(original.unwrapped.state)
        while not ended:
            original.unwrapped.state = twin._episodes.states[0, :size].copy()
            action = driving_action(original, observation, episode, rng)
            expected = original.step(action)
            observation, reward, *flags = (part[0] for part in twin.step([action])[:4])
            assert np.abs(observation - expected[0]).max() < 1e-6
            assert abs(reward - expected[1]) < 1e-6
            assert tuple(flags) == expected[2:4]
            ended = any(flags)
        endings.add("terminated" if flags[0] else "truncated")
    if not kwargs:
        only = {"Pendulum-v1": {"truncated"}, "CartPole-v1": {"terminated"}}
        assert endings == only.get(env_id, {"terminated", "truncated"})


def test_a_balanced_pole_is_truncated_at_500_steps():
    env = gymnasium.make("CartPole-v1")
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=())
    policy = policy.with_weights([0, 0.1, 0, 0.5, 0, 5, 0, 1, 0, 0])
    for engine in ("compiled", "gymnasium"):
        assert fastrl.evaluate(policy, "CartPole-v1", episodes=2, engine=engine).returns.tolist() == [500, 500]


@pytest.mark.parametrize("env_id", IDS)
def test_resets_have_the_same_distribution(env_id):
    original = gymnasium.make(env_id).unwrapped
    original.reset(seed=0)
    expected = np.array([original.reset()[0] for _ in range(3000)])
    envs = fastrl.make_vec(env_id, 1500, engine="compiled")
    first = envs.reset(seed=0)[0]
    envs.step(np.ones(envs.action_space.shape))  # Nothing of an episode may leak into the next.
    actual = np.concatenate([first, envs.reset()[0]])
    assert stats.ks_2samp(actual, expected).pvalue.min() > 1e-3
    varies = expected.std(axis=0) > 0
    np.testing.assert_allclose(np.corrcoef(actual.T[varies]), np.corrcoef(expected.T[varies]), atol=0.12)


def engine_of(env, **arguments):
    return fastrl.ES(env, noise_table_size=100_000, **arguments).engine


def test_an_id_selects_the_twin_only_for_the_same_task(monkeypatch):
    assert engine_of("CartPole-v1") == engine_of("CartPole") == engine_of(pendulum) == "compiled"
    assert engine_of("CartPole-v1", engine="gymnasium") == "gymnasium"
    assert engine_of("CartPole-v1", env_kwargs={"render_mode": "rgb_array"}) == "gymnasium"
    assert engine_of(gymnasium.make("CartPole-v1")) == "gymnasium"
    wrapped = gymnasium.wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1")).spec
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", wrapped)
    assert engine_of("CartPole-v1") == "gymnasium"
    with pytest.raises(ValueError, match="no compiled form"):
        engine_of("CartPole-v1", engine="compiled")

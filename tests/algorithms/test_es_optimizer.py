import gymnasium
import numpy as np
import pytest

import fastrl
from tests.algorithms.test_es import bandit_es
from tests.training.support import iterate

SMALL = {"population": 16, "noise_table_size": 100_000}
PEAK = np.linspace(-1, 2, 10)


def hill(candidates):
    return -np.square(candidates - PEAK).sum(axis=1)


def climbed(optimizer, generations):
    for _ in range(generations):
        optimizer.tell(hill(optimizer.ask()))
        optimizer.learning_rate *= 0.99
    return optimizer


@pytest.mark.parametrize("options", [{}, {"return_transform": "standardized", "top_directions": 4}])
def test_ask_and_tell_find_a_maximum(options):
    optimizer = climbed(fastrl.ESOptimizer(np.zeros(10), learning_rate=0.1, **SMALL, **options), 500)
    np.testing.assert_allclose(optimizer.center, PEAK, atol=0.02)
    assert hill(optimizer.best[None]) == optimizer.best_score > -0.1
    assert optimizer.generations == 500


def test_it_takes_the_steps_of_es():
    agent = bandit_es(lambda action: -((action - 0.3) ** 2), population=16, seed=3)
    optimizer = fastrl.ESOptimizer(agent.policy.weights, weight_decay=0.005, seed=3, **SMALL)
    for _ in range(4):
        optimizer.tell(-((optimizer.ask().sum(axis=1) - 0.3) ** 2))
    np.testing.assert_allclose(optimizer.center, iterate(agent, 4).policy.weights, atol=1e-6)


def test_it_resumes_between_ask_and_tell():
    first, second = climbed(fastrl.ESOptimizer(np.zeros(10), **SMALL), 3), fastrl.ESOptimizer(np.ones(10), **SMALL)
    candidates = first.ask()
    np.testing.assert_allclose(candidates[::2] + candidates[1::2], np.tile(2 * first.center, (8, 1)), atol=1e-12)
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        optimizer.tell(hill(candidates))
    np.testing.assert_equal(climbed(first, 2).state_dict(), climbed(second, 2).state_dict())


def test_bad_scores_change_nothing():
    optimizer = fastrl.ESOptimizer([0, 0], **SMALL)
    with pytest.raises(ValueError, match="ask"):
        optimizer.tell(np.zeros(16))
    optimizer.ask()
    before = optimizer.state_dict()
    for scores, message in ((np.zeros(15), "16 candidates"), ([np.nan] * 16, "finite"), (np.zeros((16, 1)), "flat")):
        with pytest.raises(ValueError, match=message):
            optimizer.tell(scores)
    with pytest.raises(ValueError, match="center"):
        optimizer.load_state_dict(before | {"center": np.zeros(3)})
    np.testing.assert_equal(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"center": []}, "flat list"),
        ({"sigma": 0}, "sigma"),
        ({"population": 3}, "even"),
        ({"populaton": 4}, "did you mean 'population'"),
        ({"return_transform": "sign"}, "each step's reward"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastrl.ESOptimizer(**{"center": [0.0], **SMALL, **arguments})


def policy_for(env_id):
    env = gymnasium.make(env_id)
    return fastrl.Policy(env.observation_space, env.action_space, hidden=(8,), action_head="scaled")


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_matrix_scores_as_its_rows_evaluate(engine):
    policy, options = policy_for("Pendulum-v1"), {"episodes": 3, "seed": 5, "max_episode_steps": 30, "engine": engine}
    weights = np.asfortranarray(np.random.default_rng(0).normal(size=(5, len(policy.weights))))
    expected = [fastrl.evaluate(policy.with_weights(row), "Pendulum-v1", **options).mean for row in weights]
    assert fastrl.score_weights(policy, "Pendulum-v1", weights, **options).tolist() == expected
    assert len(set(expected)) == 5


def test_bad_matrices():
    policy = policy_for("Pendulum-v1")
    for weights in (policy.weights, np.zeros((2, 40)), np.zeros((0, 41))):
        with pytest.raises(ValueError, match=r"expected \(rows, 41\)"):
            fastrl.score_weights(policy, "Pendulum-v1", weights)
    with pytest.raises(ValueError, match="row 1"):
        fastrl.score_weights(policy, "Pendulum-v1", [[0] * 41, [1e300] * 41])


def test_a_rollout_is_the_first_episode_of_an_evaluation():
    policy = policy_for("CartPole-v1")
    episode = fastrl.rollout(policy, "CartPole-v1", seed=3)
    result = fastrl.evaluate(policy, "CartPole-v1", seed=3, episodes=1, engine="gymnasium")
    assert (len(episode), episode.rewards.sum(), episode.terminated) == (result.lengths[0], result.returns[0], True)
    assert (episode.rewards.dtype, episode.frames) == (np.float32, [])
    np.testing.assert_array_equal(policy.act(episode.observations), episode.actions)
    assert np.abs(episode.observations[0]).max() <= 0.05  # From the reset.


def test_a_rollout_with_noise_and_limits():
    policy = policy_for("Pendulum-v1")
    episode = fastrl.rollout(policy, "Pendulum-v1", action_noise_std=0.2, max_episode_steps=5000)
    assert (len(episode), episode.terminated) == (200, False)
    assert (episode.actions - policy.act(episode.observations)).std() == pytest.approx(0.2, rel=0.15)
    assert len(fastrl.rollout(policy, gymnasium.make("Pendulum-v1").unwrapped, max_episode_steps=300)) == 300


def test_a_rollout_renders(monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    policy, streamed = policy_for("CartPole-v1"), []
    episode = fastrl.rollout(policy, "CartPole-v1", render=True, max_episode_steps=6)
    assert (np.shape(episode.frames), episode.fps) == ((7, 400, 600, 3), 50)
    assert (episode.frames[0] != episode.frames[-1]).any()
    assert fastrl.rollout(policy, "CartPole-v1", render=streamed.append, max_episode_steps=6).frames == []
    np.testing.assert_array_equal(streamed, episode.frames)
    with pytest.raises(ValueError, match="render_mode"):
        fastrl.rollout(policy, gymnasium.make("CartPole-v1"), render=True)

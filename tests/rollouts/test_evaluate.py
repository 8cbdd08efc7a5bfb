import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from tests.toy_envs import Counter


def policy_for(env):
    return fastrl.Policy(env.observation_space, env.action_space)


POLE = policy_for(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_short_episodes_are_not_favoured(mode):
    envs = SyncVectorEnv([lambda: Counter(1), lambda: Counter(10)], autoreset_mode=mode)
    result = fastrl.evaluate(policy_for(Counter()), envs, episodes=4)
    assert sorted(result.returns) == sorted(result.lengths) == [1, 1, 10, 10]
    assert (result.mean, result.std) == (5.5, 4.5)


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_only_the_seed_changes_the_result(engine):
    def returns(**arguments):
        arguments = {"episodes": 11, "deterministic": False} | arguments
        return fastrl.evaluate(POLE, "CartPole-v1", engine=engine, **arguments).returns.tolist()

    assert returns(num_envs=1, threads=1) == returns(num_envs=4, threads=2) == returns(episodes=20)[:11]
    assert returns(seed=1) != returns() != returns(deterministic=True)
    assert returns(max_episode_steps=3) == [3] * 11


def test_the_score_is_that_of_a_plain_loop():
    start = {"x_init": 1e-9, "y_init": 1e-9}

    class Upright(gymnasium.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=0, options=start)

    env = Upright(gymnasium.make("Pendulum-v1"))
    policy = policy_for(env).with_observation_stats([5, 0, 1], [0.1, 2, 3])
    observation, total = env.reset()[0], 0.0
    for _ in range(200):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert fastrl.evaluate(policy, env, episodes=2).returns.tolist() == pytest.approx([total] * 2)


def test_an_endless_episode_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr("fastrl.rollouts.stepped_engine.ENDLESS_EPISODE_STEPS", 50)
    with pytest.warns(UserWarning, match="max_episode_steps"):
        assert fastrl.evaluate(policy_for(Counter()), Counter(np.inf), episodes=1).lengths.tolist() == [50]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Acrobot-v1"}, "observation space"),
        ({"env": "Acrobot-v1", "engine": "gymnasium"}, "observation space"),
        ({"policy": fastrl.PPO}, "fastrl.Policy"),
        ({"episodes": 0}, "episodes"),
        ({"episodes": 10**15}, "memory"),
        ({"seed": None}, "seed"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.evaluate(**{"policy": POLE, "env": "CartPole-v1"} | arguments)


def test_a_policy_cannot_be_changed_from_outside():
    weights = np.ones(len(POLE.weights), np.float32)
    policy = POLE.with_weights(weights)
    weights[:] = 0
    assert (pickle.loads(pickle.dumps(policy)).weights == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        policy.named_weights["out/b"][0] = 2
    for wrong in (weights[1:], weights * np.nan):
        with pytest.raises(ValueError, match="weights"):
            policy.with_weights(wrong)
    with pytest.raises(ValueError, match="std"):
        policy.with_observation_stats(np.zeros(4), np.zeros(4))


def test_intervals_are_those_of_student_and_wilson():
    result = fastrl.Evaluation(np.array([1.0, 2, 3, 4, 5]), np.ones(5), "compiled", successes=np.arange(5) < 1)
    assert result.interval == pytest.approx((3 - 2.776445 * 0.5**0.5, 3 + 2.776445 * 0.5**0.5))
    assert result.success_interval == pytest.approx((0.036224, 0.624465), abs=1e-6)
    assert repr(result).endswith("over 5 episodes; 95% interval of the mean 1.0 to 5.0)")
    once = fastrl.Evaluation(np.ones(1), np.ones(1), "compiled")
    assert (once.interval, once.success_interval) == (None, None)
    games = fastrl.MatchEvaluation(np.ones(20), np.ones(20), "", opponent="", seats=(0,) * 20, outcomes=np.ones(20))
    assert (games.interval, games.win_interval) == ((1, 1), (pytest.approx(0.838875), 1))

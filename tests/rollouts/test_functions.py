"""`evaluate`, given a function in the place of a policy."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from tests.tasks.choices import doors
from tests.tasks.games import Roles, nim
from tests.toy_envs import Counter, Sampler

PARTS = spaces.Dict(
    place=spaces.Box(0, 1, (2,), np.float64), id=spaces.Box(2**40, 2**41, (1,), int), cue=spaces.Discrete(3)
)


class Locked(Counter):
    def action_masks(self):
        return [False, True]


class Exact(Sampler):
    """Pays 1 for an action that only the observation's last digits give."""

    def __init__(self):
        super().__init__(PARTS, spaces.Discrete(2))

    def reset(self, **arguments):
        self.shown, info = super().reset(**arguments)
        return self.shown, info

    def step(self, action):
        is_right = action == self.shown["id"][0] % 2
        return self.shown, float(is_right), True, False, {"is_success": is_right}


def policy_for(env):
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=())
    return policy.with_weights(np.random.default_rng(0).normal(size=len(policy.weights)))


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
@pytest.mark.parametrize("options", [{}, {"num_envs": 3, "max_episode_steps": 9, "seed": 4}])
def test_it_meets_the_episodes_of_a_policy(engine, options):
    policy = policy_for(gymnasium.make("Pendulum-v1"))
    players = (policy, lambda observation: policy.act(observation))
    own, other = (fastrl.evaluate(each, "Pendulum-v1", episodes=4, engine=engine, **options) for each in players)
    assert len(set(own.returns)) == 4
    np.testing.assert_allclose(other.returns, own.returns, rtol=1e-4)
    assert (other.lengths.tolist(), other.engine, other.successes) == (own.lengths.tolist(), engine, None)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_short_episodes_are_not_favoured(mode):
    envs = SyncVectorEnv([lambda: Counter(1), lambda: Counter(10)], autoreset_mode=mode)
    assert fastrl.evaluate(lambda _: 0, envs, episodes=5).returns.tolist() == [1, 10, 1, 10, 1]


def test_episodes_come_one_after_another():
    seen = []
    fastrl.evaluate(lambda observation: seen.append(observation[0]) or 0, lambda: Counter(3), episodes=2)
    assert seen == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_it_runs_in_this_process_and_sees_observations_exactly(workers):
    seen = []

    def parity(observation):
        seen.append(observation)
        return observation["id"][0] % 2

    assert fastrl.evaluate(parity, Exact, episodes=12, workers=workers).success_rate == 1
    assert [PARTS.contains(each) for each in seen] == [True] * 12
    assert (seen[0]["place"] != seen[0]["place"].astype(np.float32)).all()


def test_a_mask_is_passed_on_or_enforced():
    policy = policy_for(doors())
    assert fastrl.evaluate(policy.act, doors(), episodes=9).returns.tolist() == pytest.approx(
        fastrl.evaluate(policy, doors(), episodes=9).returns.tolist()
    )
    assert fastrl.evaluate(lambda _, mask: mask.argmax(), Locked(), episodes=1).mean == 2
    for env in (doors(), Locked()):
        with pytest.raises(ValueError, match="chose 0, which the mask forbids; give it a parameter named mask"):
            fastrl.evaluate(lambda _: 0, env)


def test_it_plays_games_too():
    assert fastrl.evaluate(lambda _: 0, Roles, episodes=2).agent_means == {"a": 4, "b": 0}
    policy = policy_for(nim())
    own, other = (fastrl.evaluate(each, nim, episodes=20) for each in (policy, policy.act))
    assert 0 < own.win_rate < 1
    assert other.outcomes.tolist() == own.outcomes.tolist()


@pytest.mark.parametrize(
    ("function", "env", "message"),
    [
        (lambda _: 2, "CartPole-v1", r"chose 2, but .* not in Discrete\(2\)"),
        (lambda _: 0.5, "CartPole-v1", "chose 0.5"),
        (lambda _: None, "CartPole-v1", "chose None"),
        (lambda _: (1, None), "CartPole-v1", r"chose \(1, None\)"),
        (lambda _: 0.0, "Pendulum-v1", r"shape \(\), expected \(1,\)"),
        (lambda _: [np.nan], "Pendulum-v1", r"chose \[nan\]"),
        (lambda observation, state: 0, "CartPole-v1", r"this takes \(observation, state\)"),
    ],
)
def test_a_wrong_action_or_signature_is_refused(function, env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.evaluate(function, env)


def test_what_is_not_honoured_is_warned_of(monkeypatch):
    with pytest.warns(UserWarning, match="chose 7, which is outside") as caught:
        fastrl.evaluate(lambda _: [7], "Pendulum-v1", episodes=1, max_episode_steps=3)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="only whole numbers"):
        fastrl.evaluate(lambda _: [0.5], Sampler(PARTS, spaces.Box(0, 3, (1,), int)), episodes=1)
    with pytest.warns(UserWarning, match="deterministic=False does nothing"):
        fastrl.evaluate(lambda _: 0, Counter(), episodes=1, deterministic=False)
    monkeypatch.setattr("fastrl.rollouts.functions.ENDLESS_EPISODE_STEPS", 5)
    with pytest.warns(UserWarning, match="max_episode_steps"):
        assert fastrl.evaluate(lambda _: 0, Counter(np.inf), episodes=1).lengths.tolist() == [5]

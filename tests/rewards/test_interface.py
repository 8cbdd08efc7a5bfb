"""What a source is shown, and what becomes of its scores."""

import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from examples.count_bonus import CountBonus
from fastrl.algorithms.ppo import PPOLearner
from fastrl.rewards import RND
from fastrl.training.advantages import Advantages
from tests.rewards.support import Spy
from tests.toy_envs import Counter, Sampler
from tests.training.support import assert_same_run, iterate, small_ppo

TINY = {"preset": False, "hidden": (), "num_envs": 2}
LEARNERS = {
    "VPG": {"rollout_steps": 4, "baseline": "linear"},
    "REPS": {"min_steps": 8, "max_episode_steps": 4, "fourier_features": 0, "lbfgs_iterations": 1},
    "HAPG": {"rollout_episodes": 2, "inner_episodes": 1, "inner_updates": 1, "max_episode_steps": 4},
    "TENPO": {"rollout_episodes": 1, "max_episode_steps": 4, "epochs": 1, "baseline": "linear", "inference_hidden": ()},
}


@pytest.fixture
def trained_on(monkeypatch):
    """Leaves out the policy's update, and lists the rewards that it would have had."""
    seen = []
    estimate = Advantages.estimate

    def watched(advantages, batch):
        seen.append(batch.rewards.T[batch.valid.T])
        return estimate(advantages, batch)

    monkeypatch.setattr(Advantages, "estimate", watched)
    monkeypatch.setattr(PPOLearner, "learn", lambda *_: {})
    return seen


class PaysSpeed(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, observation[1], *rest


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_takes_a_score_as_it_would_take_that_reward(name, eager):
    def trained(wrap, **settings):
        env = lambda: wrap(gymnasium.make("CartPole-v1"))  # noqa: E731
        agent = getattr(fastrl, name)([env, env] if name == "TENPO" else env, **TINY, **LEARNERS[name], **settings)
        return iterate(agent, 1)

    spy = Spy(lambda steps: steps.next_observations[:, 1])
    scored, paid = trained(lambda env: env, reward_sources=[spy], use_env_rewards=False), trained(PaysSpeed)
    np.testing.assert_array_equal(scored.policy.weights, paid.policy.weights)
    assert [call for call, _ in spy.calls] == ["score"] * (1 + (name == "HAPG")) + ["train"]
    steps, row = spy.calls[-1][1], scored.history[0]
    assert steps.observations.shape == (scored.steps, spy.context.observation_size) == (row["spy/rows"], 4)
    assert {key: rows.shape[1] for key, rows in steps.extras.items()} == ({"latents": 2} if name == "TENPO" else {})
    assert (row["reward/env"], row["reward/spy"]) == (1, pytest.approx(steps.next_observations[:, 1].mean()))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_steps_are_paths_without_placeholders(mode, trained_on):
    spy, envs = Spy(), SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode)
    agent = iterate(small_ppo(envs, rollout_steps=5, reward_sources=spy), 2)
    assert sum(len(steps) for call, steps in spy.calls if call == "train") == agent.steps
    for _, steps in spy.calls:
        assert steps.observations[:, 0].tolist() == steps.episode_steps.tolist()
        assert (steps.next_observations == steps.observations + 1).all()
        assert (steps.terminated == (steps.next_observations[:, 0] == 2 + steps.envs)).all()
        assert all((np.diff(path) == 1).all() for path in fastrl.split_paths(steps.episode_steps, steps.lengths))
        assert len(steps.lengths) <= steps.terminated.sum() + 2
    with pytest.raises(ValueError, match="read-only"):
        steps.rewards[0] = 5


@pytest.mark.parametrize(
    ("space", "head"),
    [
        (spaces.Discrete(3, start=-1), "scaled"),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), "scaled"),
        (spaces.Box(2, 6, (2, 2)), "scaled"),
        (spaces.Box(2, 6, (2,)), "uniform:3"),
    ],
)
def test_actions_are_those_that_the_environment_got(space, head, trained_on):
    spy, got = Spy(), []
    env = gymnasium.wrappers.TransformAction(Sampler(spaces.Discrete(2), space), lambda a: got.append(a) or a, None)
    iterate(small_ppo(env, num_envs=1, action_head=head, reward_sources=spy), 1)
    np.testing.assert_array_equal(spy.calls[0][1].actions, np.array(got), strict=True)


def test_streams_are_clipped_scaled_by_their_schedules_and_logged_apart(trained_on):
    sources = [
        Spy(lambda steps: np.full(len(steps), 9), name="big", clip_high=4, scale="linear:0,1"),
        Spy(name="cost", scale=-0.5),
        Spy(lambda steps: None, name="absent"),
    ]
    history = small_ppo(reward_sources=sources, total_steps=256).learn().history
    assert [set(rewards) for rewards in trained_on] == [{0.5}, {1.5}, {2.5}, {3.5}]
    expected = {"reward/env": 1, "reward/big": 9, "reward/cost": 1, "reward/merged": 1.5, "big/scale": 0.25}
    assert history[1].items() >= expected.items()
    assert np.isnan(history[1]["reward/absent"])
    assert history[-1]["episode_return"] == history[-1]["episode_length"]  # Still the environment's own.


def test_only_a_stream_that_asks_is_normalised(trained_on):
    sources = [Spy(name="asks", normalize=True), Spy(name="raw")]
    row = iterate(small_ppo(lambda: Counter(16, reward=0), reward_sources=sources), 1).history[0]
    mean, variance, expected = 0, 1, []
    for _ in range(4):
        mean, variance = 0.99 * mean + 0.01, 0.99 * variance + 0.01 * (1 - mean) ** 2
        expected += [1 + variance**-0.5] * 16
    np.testing.assert_allclose(trained_on[0], expected, rtol=1e-6)
    assert (row["asks/moving_mean"], row["asks/moving_variance"]) == pytest.approx((mean, variance))


def test_a_source_can_train_before_it_scores(trained_on):
    iterate(small_ppo(reward_sources=(spy := Spy(trains_first=True))), 2)
    assert [call for call, _ in spy.calls] == ["train", "score"] * 2


def test_a_users_source_resumes_exactly_once_it_is_passed_again(tmp_path, eager):
    def new_agent():
        return small_ppo("MountainCar-v0", rollout_steps=8, epochs=1, reward_sources=[CountBonus()])

    iterate(new_agent(), 2, out=tmp_path)
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert config["settings"]["reward_sources"] == [{"kind": "own", "name": "count_bonus", "class": "CountBonus"}]
    with pytest.raises(ValueError, match=r"'count_bonus'; pass it again.*reward_sources=\[CountBonus\(\.\.\.\)\]"):
        fastrl.load(tmp_path)
    with pytest.raises(ValueError, match="no reward source named 'spy'; it had 'count_bonus'"):
        fastrl.load(tmp_path, reward_sources=[Spy()])
    resumed, unbroken = iterate(fastrl.load(tmp_path, reward_sources=[CountBonus()]), 2), iterate(new_agent(), 4)
    assert resumed.reward_sources["count_bonus"].visits.sum() == resumed.steps
    unbroken.run.change_settings(**vars(resumed.settings))  # They differ in holding the object or its description.
    assert_same_run(resumed, unbroken)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Spy(lambda steps: 1.0), r"spy must score each step: got shape \(\), expected \(64,\)"),
        (Spy(lambda steps: np.ones((len(steps), 1))), r"got shape \(64, 1\)"),
        (Spy(lambda steps: ["a"] * len(steps)), "array of numbers"),
        (Spy(lambda steps: np.full(len(steps), np.nan)), "spy gave the score nan"),
        (Spy(train=lambda steps: 0.5), "None or a dict of numbers"),
    ],
)
def test_a_faulty_source_is_named_and_the_policy_stays(source, message, trained_on):
    agent = small_ppo(reward_sources=[source])
    before = agent.policy
    with pytest.raises((ValueError, TypeError), match=message):
        iterate(agent, 1)
    assert (agent.policy, agent.steps) == (before, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_sources": "rdn"}, "did you mean 'rnd'"),
        ({"reward_sources": "[{"}, "names or JSON"),
        ({"reward_sources": [{"scale": 1}]}, "unknown kind"),
        ({"reward_sources": [{"kind": "rnd", "scal": 1}]}, "did you mean 'scale'"),
        ({"reward_sources": [{"kind": "rnd", "learning_rate": 0}]}, "learning_rate must be above 0"),
        ({"reward_sources": [RND]}, "an instance of"),
        ({"reward_sources": [len]}, "an instance of"),
        ({"reward_sources": "rnd,rnd"}, "two reward sources are named 'rnd'"),
        ({"reward_sources": [Spy(name="env")]}, "name must be"),
        ({"reward_sources": [Spy(scale="often")]}, "scale of the reward source spy"),
        ({"reward_sources": [Spy(clip_low=1, clip_high=0)]}, "clip_high of the reward source spy"),
        ({"reward_sources": [Spy(state_dict=list)]}, "must return a dict"),
        ({"use_env_rewards": False}, "no reward at all"),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small_ppo(**settings)

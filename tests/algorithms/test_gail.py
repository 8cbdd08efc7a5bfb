import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.training.policy_gradient import PolicyOptimization
from tests.algorithms.imitation import recorded, small
from tests.rewards.support import Spy
from tests.toy_envs import Counter, Sampler
from tests.training.support import assert_same_run, iterate

THREE_LEVELS = {"codes": (2, 2), "code_interval": (3, 7)}


def counting(algorithm, env=lambda: Counter(10), **settings):
    return small(algorithm, env, demonstrations=fastrl.Demonstrations(np.arange(10), np.ones(10)), **settings)


@pytest.mark.parametrize("algorithm", ["GAIL", "HGAIL"])
def test_the_environments_reward_changes_no_weight(algorithm):
    def weights(reward, **settings):
        def env():
            return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), reward)

        agent = iterate(small(algorithm, env, demonstrations=recorded(), **settings), 2)
        return np.concatenate([level.weights for level in getattr(agent.policy, "levels", [agent.policy])])

    usual = weights(lambda reward: reward)
    np.testing.assert_array_equal(weights(lambda reward: -50.0), usual)
    assert not np.array_equal(weights(lambda reward: -50.0, use_env_rewards=True), usual)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("GAIL", {"critic_buffer_size": 50, "normalize_learned_rewards": True, "critic_scale": "linear:0.5,1"}),
        ("InfoGAIL", {"code_interval": 5}),
        ("HGAIL", THREE_LEVELS | {"level_starts": (0, 1, 3)}),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_without_the_demonstrations_file(tmp_path, algorithm, settings):
    recorded().save(file := tmp_path / "expert.h5")
    whole, half = (iterate(small(algorithm, demonstrations=file, total_steps=9999, **settings), n) for n in (4, 2))
    half.save(tmp_path / "agent.h5")
    file.unlink()
    assert_same_run(iterate(fastrl.load(tmp_path / "agent.h5"), 2), whole)


def test_each_stream_is_logged_apart_and_no_levels_rewards_leak_into_another():
    scales = {"critic_scale": "2;3;0.5", "recognition_scale": (10, 4)}
    row = iterate(small("HGAIL", **THREE_LEVELS, **scales, reward_sources=[Spy()]), 2).history[-1]
    critic = row["reward/critic"]
    assert (row["reward/env"], row["level1/reward/critic"], row["level2/reward/critic"]) == (1, critic, critic)
    assert row["reward/merged"] == pytest.approx(2 * critic + 10 * row["reward/recognition"] + 1)
    assert row["level1/reward/merged"] == pytest.approx(3 * critic + 4 * row["level1/reward/recognition"])
    assert row["level2/reward/merged"] == pytest.approx(0.5 * critic)
    assert {"critic/loss", "critic/gradient_penalty", "recognition/loss", "level1/recognition/loss"} <= row.keys()


def test_a_level_learns_only_within_its_window():
    agent, seen = small("HGAIL", level_starts=(0, 2), level_ends=(2, 3)), []
    for _ in range(5):
        recognition = agent.reward_sources["recognition"].state_dict()["network"]["weights"]
        lowest, top = agent.policy.levels
        seen.append([lowest.weights, recognition, top.weights, lowest.observation_mean])
        iterate(agent, 1)
    changed = [[not np.array_equal(*pair) for pair in zip(*both, strict=True)] for both in itertools.pairwise(seen)]
    assert np.array(changed).T.tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]]


def vector_counters():
    return gymnasium.vector.SyncVectorEnv([lambda: Counter(10), lambda: Counter(7)])


@pytest.mark.parametrize("env", [lambda: Counter(10), vector_counters])
def test_a_higher_level_chooses_on_schedule_and_learns_from_those_steps(monkeypatch, env):
    calls = []

    def improve(optimization, batch, only=None):
        calls.append((batch, only))
        return {}

    monkeypatch.setattr(PolicyOptimization, "improve", improve)
    agent = counting("HGAIL", env, codes=(5, 3), code_interval=(3, 4), num_envs=2, rollout_steps=25)
    for source in (*agent.reward_sources.values(), agent.levels[0]._mixer.sources["recognition"]):
        monkeypatch.setattr(source, "train", lambda steps: None)
    iterate(agent, 2)
    lowest, middle, top = (calls[i::3] for i in range(3))
    for interval, level, below, count in [(3, middle, lowest, 5), (4, top, middle, 3)]:
        chose, codes = (
            np.concatenate([only for _, only in level]),
            np.concatenate([b.samples[..., 0] for b, _ in level]),
        )
        ages, valid = (np.concatenate([getattr(b, name) for b, _ in level]) for name in ("episode_steps", "valid"))
        np.testing.assert_array_equal(chose[valid], ages[valid] % interval == 0)
        assert (codes[1:] == codes[:-1])[~chose[1:]].all()
        assert len(np.unique(codes)) == count
        np.testing.assert_array_equal(
            np.concatenate([b.observations[..., 1:] for b, _ in below]), np.eye(count)[codes.astype(int)]
        )
        np.testing.assert_allclose(level[0][0].log_probs[level[0][1]], -np.log(count), atol=0.1)


@pytest.mark.parametrize(("interval", "changes"), [(None, {0}), (4, {0, 4, 8})])
def test_infogail_draws_its_code_at_each_reset_and_interval(monkeypatch, interval, changes):
    agent = counting("InfoGAIL", code_distribution="gaussian", code_interval=interval, num_envs=64, rollout_steps=15)
    batches = [agent.codes.collect().rollout.batch for _ in range(2)]
    ages, codes = (
        np.concatenate(parts)
        for parts in zip(*((b.episode_steps, b.observations[..., 1:]) for b in batches), strict=True)
    )
    assert set(ages[1:][(codes[1:] != codes[:-1]).any(axis=2)]) == changes
    assert (codes.mean(), codes.std()) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.parametrize(
    ("algorithm", "action_space", "settings"),
    [
        (
            "GAIL",
            spaces.MultiDiscrete([2, 3], start=[-1, 4]),
            {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2},
        ),
        (
            "InfoGAIL",
            spaces.Box(0, 3, (2, 2), np.float64),
            {"code_distribution": "gaussian", "action_head": "uniform:3", "learner": "trpo", "cg_iterations": 2},
        ),
        ("HGAIL", spaces.MultiBinary(2), {"baseline": "shared", "critic_action_hidden": (2,), "critic_dropout": 0.3}),
    ],
)
def test_other_spaces_go_from_recording_to_training(eager, algorithm, action_space, settings):
    parts = {
        "at": spaces.Discrete(3, start=2),
        "both": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 9, (2, 1))]),
    }

    def env():
        return Sampler(spaces.Dict(parts), action_space)

    expert = fastrl.Policy(spaces.Dict(parts), action_space, initial_log_std=0.0)
    demos = fastrl.record_demonstrations(expert, env, episodes=4, deterministic=False)
    assert set(demos.observations["at"]) == {2, 3, 4}
    agent = small(
        algorithm, env, demonstrations=demos, cloning_epochs=1, num_envs=2, rollout_steps=4, epochs=1, **settings
    )
    before = agent.policy.weights
    assert np.isfinite([*iterate(agent, 1).history[0].values()]).all()
    assert not np.array_equal(agent.policy.weights, before)
    assert fastrl.evaluate(agent.policy, env, episodes=2, deterministic=False).lengths.tolist() == [3, 3]


def test_cloning_runs_once_and_starts_at_the_experts_actions(tmp_path):
    observations = np.random.default_rng(0).normal([5, -5, 0, 0], 0.1, (256, 4))
    demos = fastrl.Demonstrations(observations, observations[:, 0] > -observations[:, 1])
    agent = iterate(small(demonstrations=demos, cloning_epochs=20, cloning_learning_rate=0.01, learning_rate=1e-5), 1)
    assert np.mean(agent.policy.act(observations) == demos.actions) > 0.95
    agent.save(tmp_path / "agent.h5")
    first, second = iterate(fastrl.load(tmp_path / "agent.h5"), 1).history
    assert first["cloning_loss"] < 0.2
    assert np.isnan(second["cloning_loss"])


def test_the_learner_setting_chooses_the_loss_and_optimiser():
    for learner, expected in {"trpo": ("surrogate", "trust_region"), "ppo": ("surrogate_clip", "adam")}.items():
        settings = small(learner=learner).settings
        assert (settings.loss, settings.optimizer) == expected
        assert type(settings)(**vars(settings)) == settings


def test_an_initial_policy_brings_its_levels():
    trained = small("HGAIL", seed=1).policy
    for given, kept in zip(trained.levels, small("HGAIL", initial_policy=trained).policy.levels, strict=True):
        np.testing.assert_array_equal(kept.weights, given.weights)
    assert not small("InfoGAIL", initial_policy=trained).policy.levels[1].weights.any()
    with pytest.raises(ValueError, match=r"initial_policy must take codes from Discrete\(3\)"):
        small("HGAIL", initial_policy=trained, codes=3)
    with pytest.raises(ValueError, match="levels are not like this agent's"):
        small("HGAIL", code_interval=9).load_state_dict(small("HGAIL").state_dict())


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("GAIL", {"demonstrations": None}, r"GAIL needs demonstrations= \(or --demonstrations FILE\)"),
        (
            "GAIL",
            {"demonstrations": np.zeros(3)},
            "demonstrations must be a fastrl.Demonstrations, a Minari dataset or the path",
        ),
        ("GAIL", {"demonstration_episodes": 1}, "applies to a file"),
        ("GAIL", {"learner": "sac"}, "unknown learner 'sac'"),
        ("GAIL", {"critic": "wasserstein", "critic_reward": "positive"}, "needs critic='discriminator'"),
        ("GAIL", {"critic": "wasserstein", "gradient_penalty_coef": 0}, "needs a gradient_penalty_coef above 0"),
        ("GAIL", {"critic_clip_low": 1, "critic_clip_high": 0}, "critic_clip_high must be at least 1"),
        ("GAIL", {"critic_buffer_size": 2**50}, "critic_buffer_size=.* more than this machine's memory"),
        ("InfoGAIL", {"recurrent": "gru"}, "InfoGAIL has no setting 'recurrent'"),
        ("HGAIL", {"code_interval": (2, 3)}, r"with codes=\(2,\), code_interval must have one value"),
        ("HGAIL", {"level_starts": 5, "level_ends": (9, 4)}, "level 1's end must be at least 5"),
        ("HGAIL", {"critic_scale": "1/fast"}, "critic_scale must be a number or a schedule"),
    ],
)
def test_bad_settings_are_named(algorithm, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small(algorithm, **settings)

"""The algorithms from end to end. They share their shapes, and so their compiled updates."""

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.cli import main
from fastrl.graphs import seam
from fastrl.training.policy_gradient import loss_scalars
from fastrl.training.settings import presets_of
from tests.training.support import assert_same_run, iterate

STEPS = {"num_envs": 4, "rollout_steps": 128, "epochs": 4, "learning_rate": 0.01}
EPISODES = {"rollout_episodes": 10, "max_episode_steps": 200}
VARIANTS = {
    "vpg": (fastrl.VPG, {**STEPS, "learning_rate": 0.02}),
    "trpo": (fastrl.TRPO, STEPS),
    "trpo-linear": (fastrl.TRPO, {**STEPS, "baseline": "linear"}),
    "trpo-penalized": (fastrl.TRPO, {**STEPS, "optimizer": "penalized", "lbfgs_iterations": 3, "max_kl": 0.02}),
    "tnpg": (fastrl.TNPG, STEPS),
    "reps": (fastrl.REPS, {"min_steps": 2000, "fourier_scale": 0.5, "max_episode_steps": 200}),
    "hapg": (fastrl.HAPG, {**EPISODES, "inner_episodes": 10, "inner_updates": 1, "learning_rate": 0.2}),
    "hapg-bounded": (fastrl.HAPG, {**EPISODES, "inner_episodes": 10, "inner_updates": 1, "optimizer": "trust_region"}),
}


def new_agent(variant, env="CartPole-v1", **settings):
    algorithm, own = VARIANTS[variant]
    return algorithm(env, **{"preset": False, "hidden": (16,), **own, **settings})


@pytest.mark.parametrize("variant", VARIANTS)
def test_learns_without_compiling_again(variant, monkeypatch):
    agent = iterate(new_agent(variant, total_steps=25_000), 1)
    monkeypatch.setattr(seam.Signature, "trace_step", None)  # Any new trace of a graph would fail.
    history = agent.learn().history
    assert history[0]["episode_length"] < 30
    assert fastrl.evaluate(agent.policy, "CartPole-v1", episodes=20).mean > 120  # Random play gets 22.
    assert all(row["largest_kl"] >= row["mean_kl"] >= 0 and 0 < row["entropy"] < 0.7 for row in history)
    if "step_skipped" in history[0] and variant != "hapg":
        assert 0 < max(row["mean_kl"] for row in history) <= agent.settings.max_kl
    if variant == "reps":
        assert [row["weights_kl"] for row in history[:6]] == pytest.approx([0.1] * 6, rel=1e-3)
        assert max(row["flow_error"] for row in history[:6]) < 1e-4
    else:
        assert max(row["explained_variance"] for row in history) > 0.2


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_run_equals_an_unbroken_one(variant, tmp_path):
    iterate(new_agent(variant), 2).save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent"), 2), iterate(new_agent(variant), 4))


@pytest.mark.parametrize("variant", ["reps", "hapg"])
def test_whole_episodes_resume_exactly_even_in_gymnasium(variant, tmp_path, recwarn):
    iterate(new_agent(variant, engine="gymnasium"), 1).save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent"), 1), iterate(new_agent(variant, engine="gymnasium"), 2))
    assert not [warning for warning in recwarn if "new episodes" in str(warning.message)]


def test_each_normalized_step_has_the_length_of_the_learning_rate():
    agent = new_agent("hapg", inner_updates=0, learning_rate=0.05)
    before = agent.policy.weights
    assert np.linalg.norm(iterate(agent, 1).policy.weights - before) == pytest.approx(0.05, rel=1e-4)
    agent = iterate(new_agent("hapg", inner_updates=3, learning_rate=0.05), 1)
    assert (agent.updates, agent.history[0]["step_length"]) == (4, pytest.approx(0.05, rel=1e-4))
    assert agent.history[0]["episodes"] == 40


def unrewarding():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 0.0)


@pytest.mark.parametrize("variant", ["hapg", "hapg-bounded", "trpo-linear"])
def test_without_a_gradient_the_weights_stay_and_the_skip_is_reported(variant):
    agent = new_agent(variant, unrewarding)
    before = agent.policy.weights
    np.testing.assert_array_equal(iterate(agent, 1).policy.weights, before)
    assert agent.history[0]["step_skipped"] == 1


def spy_on_tables(agent, monkeypatch):
    seen, original = [], agent.optimization.learner.learn
    monkeypatch.setattr(agent.optimization.learner, "learn", lambda table: seen.append(table) or original(table))
    iterate(agent, 1)
    return seen[0]


@pytest.mark.parametrize(("sampled", "softplus"), [(False, False), (True, False), (False, True)])
def test_max_entropy_joins_the_reward(sampled, softplus, monkeypatch):
    plain = {"gamma": 0, "normalize_rewards": False, "normalize_advantages": False}
    entropy = {"entropy_method": "max", "entropy_coef": 2, "sampled_entropy": sampled, "softplus_entropy": softplus}
    agent = new_agent("trpo-linear", **plain, **entropy)
    agent.run.policy = policy = agent.policy.with_weights(
        np.random.default_rng(0).normal(size=len(agent.policy.weights))
    )
    table = spy_on_tables(agent, monkeypatch)
    found = policy.query(table.observations, ["entropy", "log_prob"], action=table.columns["actions"][..., 0])
    bonus = -found["log_prob"] if sampled else found["entropy"]
    expected = 1 + 2 * (np.log1p(np.exp(bonus)) if softplus else bonus)
    np.testing.assert_allclose(table.columns["returns"], expected, rtol=1e-5)
    assert loss_scalars(agent.run, agent.optimization.loss).entropy_coef == 0  # It does not count twice.


def test_advantages_are_centred_and_then_made_positive(monkeypatch):
    centred = spy_on_tables(new_agent("trpo"), monkeypatch).columns["advantages"]
    shifted = spy_on_tables(new_agent("trpo", positive_advantages=True), monkeypatch).columns["advantages"]
    assert (centred.mean(), centred.std()) == pytest.approx((0, 1), abs=1e-6)
    assert shifted.min() > 0
    np.testing.assert_allclose(shifted, centred - centred.min(), atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("NPO", {"entropy_method": "no_entropy", "entropy_coef": 0.1}, "entropy_coef=0"),
        ("NPO", {"entropy_method": "max"}, "normalize_advantages=False"),
        ("NPO", {"value_learning_rate": 0.1}, "one rate"),
        ("NPO", {"optimizer": "newton"}, "unknown optimizer"),
        ("NPO", {"action_head": "tanh"}, "DDPG"),
        ("TRPO", {"baseline": "shared"}, "would move the policy"),
        ("TRPO", {"baseline": "linear", "value_hidden": (4,)}, "value_hidden"),
        ("TRPO", {"clip_range": 0.1}, "no setting 'clip_range'"),
        ("TRPO", {"max_kl": 0}, "max_kl"),
        ("TRPO", {"convolutions": "4:3:1"}, "one image"),
        ("TNPG", {"line_search_steps": 2}, "no setting"),
        ("PPO", {"max_kl": 0.1}, "no setting"),
        ("VPG", {"loss": "surrogate"}, "no setting"),
        ("REPS", {"convolutions": "nature"}, "no setting"),
        ("REPS", {"min_steps": 10**12}, "at most 100000000"),
        ("HAPG", {"recurrent": "gru"}, "no setting"),
        ("HAPG", {"baseline": "shared"}, "would move the policy"),
    ],
)
def test_unsupported_combinations_are_refused_at_construction(algorithm, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(fastrl, algorithm)("CartPole-v1", **settings)


@pytest.mark.parametrize("name", ["vpg", "trpo", "tnpg", "reps", "hapg", "tenpo"])
def test_presets_are_valid(name):
    assert presets_of(name)
    for values in presets_of(name).values():
        ALGORITHMS[name].settings_class(**values)


def test_command_line(tmp_path):
    settings = (
        "--no-preset --hidden 16 --num-envs 4 --rollout-steps 128 --epochs 4 --learning-rate 0.01 --baseline linear"
    )
    main([*f"train trpo CartPole-v1 {settings} --total-steps 512 --out".split(), str(tmp_path)])
    main(["resume", str(tmp_path), "--total-steps", "1024"])
    assert_same_run(fastrl.load(tmp_path), new_agent("trpo-linear", total_steps=1024).learn())

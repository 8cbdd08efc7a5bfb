"""TENPO and its multi-goal task."""

import dataclasses
import json

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._base import seeds
from fastrl.algorithms import tenpo
from fastrl.algorithms.tenpo import LatentPolicyModel, TENPOLoss, TENPOScalars
from fastrl.algorithms.trpo import SurrogateLoss
from fastrl.cli import main
from fastrl.envs.multi_goal import multi_goal
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.policy import actor_of
from fastrl.training.latents import InferenceLoss, forward_windows
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.policy_gradient import EntropyBonus
from fastrl.updates.trust_region import AddFisherProduct
from tests.references import networks as reference
from tests.toy_envs import Counter
from tests.training.support import assert_same_run, iterate
from tests.updates import support

GOALS = [(2, 0), (0, 2), (-2, 0), (0, -2)]
SMALL = {"hidden": (16,), "rollout_episodes": 8, "epochs": 4, "learning_rate": 0.005}


def test_the_point_walks_within_its_arena_and_stops_at_the_goal():
    env = gymnasium.make("MultiGoal-v0", goal=(0.5, -3))
    position, _ = env.reset(seed=0)
    for age in range(1, 51):
        expected = np.clip(position + 0.1 * np.array([np.clip(10 * (0.5 - position[0]), -1, 1), -1]), -3, 3)
        position, reward, terminated, truncated, _ = env.step(np.float32([10 * (0.5 - position[0]), -7]))
        np.testing.assert_allclose(position, expected, atol=1e-5)
        assert reward == pytest.approx(-np.linalg.norm(position - [0.5, -3]), abs=1e-5)
        assert (terminated, truncated) == (reward > -0.2, age == 50)
        if terminated:
            break
    assert terminated
    with pytest.raises(ValueError, match="goal"):
        multi_goal((9, 0))


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3), window=st.integers(1, 8))
def test_windows_look_ahead_and_repeat_the_last_observation(lengths, window):
    observations = np.random.default_rng(0).normal(size=(6, len(lengths), 2))
    found = forward_windows(observations, np.array(lengths), window)
    for episode, length in enumerate(lengths):
        path = np.pad(observations[:length, episode], [(0, window), (0, 0)], "edge")
        assert found[:length, episode].tolist() == [path[t : t + window].ravel().tolist() for t in range(length)]


def gaussian(outputs):
    return reference.Normal(*np.split(outputs, 2, axis=-1))


@pytest.mark.parametrize("name", ["gaussian", "gru"])
def test_the_gradient_reaches_the_encoder_through_the_latent_and_its_entropy(name, eager):
    rng, plain, encoder = np.random.default_rng(0), support.MODELS[name], NetworkSpec(2, (), 4, "tanh")
    model = LatentPolicyModel(plain, encoder)
    flat, vector = support.random_weights((2, model.size), rng)
    table = support.random_table(plain, flat, rng)
    tasks, noise = np.eye(2)[rng.integers(2, size=table.valid.shape)], rng.normal(size=(*table.valid.shape, 2))
    table = table.with_columns(tasks=tasks, latent_noise=noise)

    def distributions(flat):
        latents = gaussian(reference.forward(encoder, flat[plain.size :], tasks)[0])
        inputs = np.dstack([table.observations[..., :1], latents.mean + latents.std * noise])
        return support.distribution(plain, flat, dataclasses.replace(table, observations=inputs)), latents

    def loss(flat):
        actions, latents = distributions(flat)
        ratio = np.exp(actions.log_prob(table.columns["actions"]) - table.columns["log_probs"])
        return -support.mean(ratio * table.columns["advantages"] + 0.3 * latents.entropy(), table)

    objective = TENPOLoss(SurrogateLoss(PolicyAndValue(model), EntropyBonus()), model)
    gradient = support.gradient_of(objective, table, flat, TENPOScalars(0.3, 0.0, 0.0)).vector
    np.testing.assert_allclose(gradient, reference.gradient(loss, flat), atol=2e-5)

    # The trust region bounds the actions' KL, which the encoder's weights move too.
    product, _ = table.scan(support.RUNNER, AddFisherProduct(model), 0 * flat, table.whole, (flat, vector))
    before, _ = distributions(flat.astype(float))
    after, _ = distributions(flat + 1e-4 * vector.astype(float))
    assert vector @ product == pytest.approx(2e8 * support.mean(before.kl(after), table), rel=2e-3)
    assert np.abs(product[plain.size :]).max() > 0


def test_the_inference_loss_and_its_gradient(eager):
    rng = np.random.default_rng(0)
    table = support.random_table(support.MODELS["lstm"], support.random_weights(99, rng), rng)
    table = table.with_columns(
        latents=rng.normal(size=(*table.valid.shape, 2)), discounts=rng.random(table.valid.shape)
    )
    spec = dataclasses.replace(support.MODELS["lstm"].spec, outputs=4, log_stds=0)

    def loss(flat):
        log_q = gaussian(support.outputs(spec, flat, table)).log_prob(table.columns["latents"])
        return -support.mean(table.columns["discounts"] * log_q, table)

    flat = support.random_weights(spec.size, rng)
    gradient = support.gradient_of(InferenceLoss(spec), table, flat).vector
    np.testing.assert_allclose(gradient, reference.gradient(loss, flat), atol=2e-5)


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_each_episode_is_played_with_its_own_latent_on_its_own_task(engine):
    agent, rng = fastrl.TENPO("MultiGoal-v0", engine=engine, rollout_episodes=2, hidden=(4,)), np.random.default_rng(0)
    agent.run.policy = policy = agent.policy.with_weights(rng.normal(0, 0.5, len(agent.policy.weights)))
    latents = rng.normal(size=(4, 2, 2))
    batch, _ = agent.engines.record(actor_of(policy), latents, seeds.streams(rng, 4, 2, 2), 5)
    seen = batch.observations[..., :2], np.broadcast_to(latents.reshape(8, 2), (5, 8, 2))
    np.testing.assert_allclose(
        batch.log_probs, policy.query(seen, "log_prob", action=batch.samples)["log_prob"], atol=1e-4
    )
    distances = np.linalg.norm(batch.next_observations[..., :2] - np.repeat(GOALS, 2, axis=0), axis=2)
    np.testing.assert_allclose(batch.rewards, -distances, atol=1e-5)


def test_the_reward_gains_the_clipped_likelihood_of_the_latent_that_was_used(monkeypatch):
    agent, seen = (
        fastrl.TENPO(
            "MultiGoal-v0",
            inference_coef=0.5,
            entropy_coef=0.25,
            initial_latent_log_std=1,
            normalize_rewards=False,
            **SMALL,
        ),
        [],
    )
    agent.inference.weights[:] = 0  # So q is a standard normal.
    monkeypatch.setattr(tenpo, "targets", lambda *arguments: seen.extend(arguments) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        iterate(agent, 1)
    batch, rewards = seen[1:3]
    log_q = reference.Normal(np.zeros(2), 0).log_prob(batch.observations[..., 2:])
    assert log_q.min() < -3 < log_q.max()
    expected = batch.rewards + 0.5 * log_q.clip(-3, 3) - 0.25 * batch.log_probs
    np.testing.assert_allclose(rewards[batch.valid], expected[batch.valid], atol=1e-5)


def test_learns_four_skills_that_inference_tells_apart_and_resumes_exactly(tmp_path):
    agent = iterate(fastrl.TENPO("MultiGoal-v0", total_steps=50_000, **SMALL), 2)
    agent.save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent"), 2), iterate(agent, 2))
    assert all(agent.history[-1][f"{part}mean_kl"] > 0 for part in ("", "encoder_", "inference_"))
    agent.learn()
    for task, goal in enumerate(GOALS):
        env, policy = gymnasium.make("MultiGoal-v0", goal=goal), agent.policy_for(task)
        path, terminated = [env.reset(seed=0)[0]], False
        while not terminated and len(path) < 50:
            action = policy.act(path[-1])
            np.testing.assert_allclose(action, agent.policy.act((path[-1], agent.latents[task])), atol=1e-4)
            observation, _, terminated, *_ = env.step(action)
            path.append(observation)
        assert terminated
        assert np.linalg.norm(agent.latents - agent.infer(path).mean(axis=0), axis=1).argmin() == task


def test_a_list_of_environments_is_a_list_of_tasks(tmp_path):
    envs = [lambda n=n: Counter(n, reward=n) for n in (3, 1)]
    agent = fastrl.TENPO(envs, rollout_episodes=2, max_episode_steps=4, log_info="success")
    batch, info = agent.engines.record(actor_of(agent.policy), np.zeros((2, 2, 2)), np.ones((2, 2, 2), np.uint64), 4)
    assert (batch.rewards.sum(axis=0).tolist(), info.shape) == ([9, 9, 1, 1], (4, 2))  # With is_success.
    assert [result.mean for result in agent.evaluate_tasks(episodes=2)] == [9, 1]
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="pass it again"):
        fastrl.load(tmp_path / "agent")
    assert_same_run(fastrl.load(tmp_path / "agent", env=envs), agent)


def test_a_run_on_a_list_of_environments_goes_on_in_its_folder_with_its_best_policy(tmp_path):
    envs = [lambda n=n: Counter(n, reward=n) for n in (3, 1)]
    options = {"rollout_episodes": 2, "max_episode_steps": 4, "epochs": 1, "eval_every": 1, "eval_episodes": 1}
    fastrl.TENPO(envs, total_steps=100, **options).learn(8, out=tmp_path).learn(8, out=tmp_path)
    resumed = fastrl.load(tmp_path, env=envs)
    assert resumed.best_policy is not None
    assert resumed.learn(8, out=tmp_path).steps == 24


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastrl.TENPO("CartPole-v1"), "needs tasks"),
        (lambda: fastrl.TENPO([]), "either"),
        (lambda: fastrl.TENPO(["CartPole-v1", "Acrobot-v1"]), "share their spaces"),
        (lambda: fastrl.TENPO("Pendulum-v1", tasks='{"g": 9}'), "list of plain env_kwargs"),
        (lambda: fastrl.TENPO("Pendulum-v1", tasks='[{"gravity": 9}]'), "do not fit"),
        (lambda: fastrl.TENPO("MultiGoal-v0", baseline="shared"), "would move the policy"),
        (lambda: fastrl.TENPO("MultiGoal-v0").policy_for(4), "task must be at most 3"),
        (lambda: fastrl.TENPO("MultiGoal-v0").policy_for(latent=[1, np.nan]), "finite"),
        (lambda: fastrl.TENPO("MultiGoal-v0").infer([0, 0]), "one episode"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_command_line(tmp_path, capsys):
    settings = "--hidden 16 --rollout-episodes 8 --epochs 4 --total-steps 1 --eval-episodes 1 --quiet"
    tasks = json.dumps([{"goal": goal} for goal in reversed(GOALS)])
    main([*f"train tenpo MultiGoal-v0 {settings} --out".split(), str(tmp_path), "--tasks", tasks])
    assert "task 3: return" in capsys.readouterr().out
    assert fastrl.load(tmp_path).settings.tasks[0] == {"goal": [0, -2]}

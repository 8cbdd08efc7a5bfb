"""Bursts give exactly what single iterations give, with less Python."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._ext import bursts as kernels
from fastrl.training import bursts
from tests.training.support import assert_same_run

SMALL = {"preset": False, "hidden": (8,), "batch_size": 16, "learning_starts": 20, "total_steps": 600}
EVERY_STEP = {"train_every": 1, "gradient_steps": 1}
PIECES = "piecewise:0=1e-4,0.3=1e-2,0.8=1e-3"
CASES = {
    "dqn": ("DQN", EVERY_STEP | {"target_update_every": 7, "buffer_size": 50}),
    "dqn-many-envs": ("DQN", {"num_envs": 4, "train_every": 2, "gradient_steps": 1, "n_step": 4, "tau": 0.5}),
    "dqn-long-iterations": ("DQN", {"num_envs": 2, "train_every": 20, "gradient_steps": 11, "buffer_size": 30}),
    "ddpg": ("DDPG", EVERY_STEP | {"action_noise": "ou", "action_noise_std": "cosine:1,0.1,0.5", "n_step": 2}),
    "td3": ("TD3", EVERY_STEP | {"value_learning_rate": "linear:0.01,0.001", "normalize_observations": False}),
    "sac": ("SAC", {"train_every": 3, "gradient_steps": 2, "checkpoint_seconds": 0.0, "learning_rate": PIECES}),
}


def new_agent(case, **settings):
    algorithm, own = CASES[case]
    env = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    return getattr(fastrl, algorithm)(env, env_kwargs={"max_episode_steps": 17}, **SMALL | own | settings)


def singly(agent, *steps, **arguments):
    return agent.learn(*steps, callback=lambda *_: None, **arguments)


@pytest.fixture
def lengths(monkeypatch):
    """The iterations of each burst."""
    seen = []
    play = kernels.collect_and_update

    def watched(task, head, burst, *rest):
        seen.append(len(burst.spreads))
        return play(task, head, burst, *rest)

    monkeypatch.setattr(kernels, "collect_and_update", watched)
    return seen


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_single_iterations(case, lengths, monkeypatch):
    expected = singly(new_agent(case))
    assert not lengths
    monkeypatch.setattr(bursts, "MAX_ITERATIONS", 70)
    agent = new_agent(case).learn()
    assert sum(lengths) > 0.9 * len(agent.history)
    assert_same_run(agent, expected)
    assert agent.episodes.tolist() == expected.episodes.tolist() != []


def test_a_resumed_run_and_policies_handed_out_before_are_unaffected(tmp_path, lengths):
    agent = new_agent("dqn").learn(101)
    policy = agent.policy
    observations = np.random.default_rng(0).normal(size=(50, 4))
    before = policy.query(observations, "prob")["prob"]
    agent.save(tmp_path / "agent")
    assert_same_run(fastrl.load(tmp_path / "agent").learn(), agent.learn())
    assert len(lengths) == 3
    np.testing.assert_array_equal(policy.query(observations, "prob")["prob"], before)


def test_evaluations_checkpoints_and_logs_come_when_they_are_due(tmp_path, lengths):
    due = {"eval_every": 150, "eval_episodes": 1, "checkpoint_every": 250}
    agent = new_agent("dqn", **due).learn(out=tmp_path / "a")
    assert sum(lengths) > 550
    assert_same_run(agent, singly(new_agent("dqn", **due), out=tmp_path / "b"))
    assert [fastrl.load(file).steps for file in sorted(tmp_path.glob("a/checkpoints/*.h5"))] == [250, 500]
    assert len((tmp_path / "a" / "metrics.csv").read_text().splitlines()) == 601


@pytest.mark.parametrize("trouble", ["environment", "update"])
def test_a_failure_comes_at_its_own_iteration(trouble, lengths):
    def reset(state, observation, rng):
        observation[0] = 0

    def step(state, action, observation, rng):
        state[0] += 1
        observation[0] = state[0] / 100
        return state[1] * state[1] if state[0] == 50 else 1.0, False

    root = 1e200 if trouble == "environment" else 1.8e19
    spaces_of_env = {"observation_space": spaces.Box(0, 9, (1,)), "action_space": spaces.Box(-1, 1, (1,))}
    env = fastrl.CompiledEnv(reset, step, initial_state=[0, root], **spaces_of_env, max_episode_steps=99)
    agents = [fastrl.DDPG(env, **SMALL | EVERY_STEP) for _ in range(2)]
    for learn, agent in zip((fastrl.DDPG.learn, singly), agents, strict=True):
        with pytest.raises(fastrl.NonFiniteError):
            learn(agent)
    assert len(lengths) == 1
    assert 49 <= agents[0].steps < 99
    assert_same_run(*agents)


@pytest.mark.parametrize(
    "settings", [{"prioritized_replay": True}, {"param_noise": True}, {"engine": "gymnasium"}, {"num_envs": 3}]
)
def test_what_needs_python_between_iterations_gets_it(settings, lengths):
    assert new_agent("dqn-long-iterations", **settings).learn(200).updates > 0
    assert not lengths


def test_progress_shows_an_episode_that_ended_within_a_burst(capsys):
    agent = new_agent("ddpg").learn(progress=True)
    assert np.isnan(agent.history[-1]["latest_return"])
    assert f"(latest {agent.episodes['return'][-1]:.1f})" in capsys.readouterr().err

"""Compiled environments with Dict observations, action masks and logged values, against their Gymnasium twin."""

import contextlib
from unittest import mock

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fastrl
from fastrl._ext import bursts
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.evaluation import episode_streams
from fastrl.rollouts.populations import unperturbed
from tests.tasks.maze import LIMIT, PARTS, Maze, compiled_maze

KEYS = ("arrival", "is_success", "downs")
POLICY = fastrl.Policy(Maze.observation_space, Maze.action_space, hidden=(8,), seed=1)


def engine_of(env, stepped=False):
    return contextlib.closing(open_engine(EnvSource(env), 5, 0, 2, KEYS, stepped=stepped))


@pytest.mark.parametrize("stepped", [False, True])
def test_engines_give_what_gymnasium_gives(stepped):
    actor = actor_of(POLICY)
    population = unperturbed(actor, episode_streams(0, 40))

    def results(engine):
        collected = [engine.collect(actor, 23), engine.collect(actor, 30)]
        return [*collected, engine.play(actor, population, True), engine.record(actor, population, LIMIT)]

    with engine_of(compiled_maze(), stepped) as compiled, engine_of(Maze) as original:
        expected = results(original)
        assert_equal(results(compiled), expected)
    for _, info in expected:
        assert 0 < info[:, 1].mean() < 1
        assert_array_equal(np.isnan(info[:, 0]), info[:, 1] == 0)
    assert not expected[0][0].masks.all()


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_a_vector_gives_what_gymnasiums_gives(mode):
    ours, theirs = (fastrl.make_vec(env, 4, autoreset_mode=mode) for env in (compiled_maze(), Maze))
    rng = np.random.default_rng(0)

    def same(found, expected):
        assert ours.observation_space.contains(found[0])
        assert_equal(found[:-1], expected[:-1])
        same_info(found[-1], expected[-1])
        return expected[-1]

    def same_info(found, expected):
        assert expected.keys() <= found.keys()
        for key in (key for key in found if not key.startswith("_")):
            given = expected.get(f"_{key}", np.zeros(4, bool))
            assert_array_equal(found[f"_{key}"], given)
            if key == "final_info":
                same_info(found[key], expected[key])
            elif given.any():
                assert_equal(list(found[key][given]), list(expected[key][given]))

    masks = same(ours.reset(seed=0), theirs.reset(seed=0))["action_mask"]
    endings = 0
    for _ in range(40):
        actions = (rng.random((4, 4)) * masks).argmax(axis=1)
        expected = theirs.step(actions)
        masks = same(ours.step(actions), expected)["action_mask"]
        ended = expected[2] | expected[3]
        endings += expected[2].sum()
        if mode == "disabled" and ended.any():
            info = same(*(envs.reset(options={"reset_mask": ended.copy()}) for envs in (ours, theirs)))
            masks[ended] = info["action_mask"][ended]
    assert endings


@pytest.fixture
def maze_id():
    fastrl.register("PartsMaze-v0", compiled_maze())
    yield "PartsMaze-v0"
    del gymnasium.registry["PartsMaze-v0"]


def test_gymnasium_makes_it(maze_id):
    env = gymnasium.make(maze_id)
    original = Maze()
    assert_equal(env.reset(seed=0), original.reset())
    for action in (0, 2) * 3:  # To the time limit, where the mask is empty.
        assert_equal(env.step(action), original.step(action))
    observation, info = env.reset()
    assert env.observation_space.contains(observation)
    assert env.action_space.sample(mask=info["action_mask"]) in (0, 1)


def test_parts_are_matched_by_name():
    backwards = compiled_maze(dict(reversed(PARTS.items())))
    expected = fastrl.evaluate(POLICY, Maze, deterministic=False)
    assert_array_equal(fastrl.evaluate(POLICY, backwards, deterministic=False).returns, expected.returns)


def test_recording():
    ours, theirs = (
        fastrl.record_demonstrations(POLICY, env, episodes=20, deterministic=False) for env in (compiled_maze(), Maze)
    )
    assert_equal((ours.observations, ours.actions, ours.lengths), (theirs.observations, theirs.actions, theirs.lengths))


TINY = {"hidden": (8,), "num_envs": 4, "log_info": KEYS, "seed": 3, "threads": 1}
AGENTS = {
    "PPO": {"rollout_steps": 8, "epochs": 1, "batch_size": 32},
    "ES": {"population": 8, "noise_table_size": 10_000},
    "DQN": {"learning_starts": 20, "train_every": 4, "gradient_steps": 1, "batch_size": 16, "n_step": 2},
}


def logs_of(agent):
    return [[row[f"info/{key}"] for key in KEYS] for row in agent.history]


@pytest.mark.parametrize("name", AGENTS)
def test_training_equals_gymnasiums_and_resumes_exactly(name, tmp_path, monkeypatch):
    play = mock.Mock(wraps=bursts.collect_and_update)
    monkeypatch.setattr(bursts, "collect_and_update", play)

    def made(env):
        return getattr(fastrl, name)(env, total_steps=400, **TINY, **AGENTS[name])

    expected = made(Maze).learn()
    made(compiled_maze()).learn(200).save(tmp_path / "half.h5")
    resumed = fastrl.load(tmp_path / "half.h5", env=compiled_maze()).learn()
    assert resumed.engine == "compiled"
    assert play.call_count == (2 if name == "DQN" else 0)
    assert_array_equal(resumed.policy.weights, expected.policy.weights)
    assert_equal(logs_of(resumed), logs_of(expected))
    assert np.isfinite(expected.history[-1]["info/downs"])


def test_log_info_must_name_a_logged_value():
    with pytest.raises(ValueError, match=r"log_info names 'ups'.*logs only \['downs', 'is_success', 'arrival'\]"):
        fastrl.ES(compiled_maze(), log_info=["ups"])

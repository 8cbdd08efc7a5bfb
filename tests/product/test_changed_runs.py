"""Runs that go on, or are played, under other conditions than those that they began with."""

import copy
import json
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from tests.cli.support import TINY, refusal
from tests.product.agents import tiny
from tests.training.support import iterate, small_es
from tests.updates.support import run_eagerly

HEAVY = ("--env-kwargs", '{"g": 15}')


def train(cli, flags="", *words):
    status, out, err = cli(f"train es Pendulum-v1 {TINY} --total-steps 1600 --quiet {flags}", *words)
    assert status == 0, err
    return out


@pytest.fixture
def run(cli):
    train(cli, "--out a --eval-every 1", *HEAVY)
    return cli


def test_given_env_kwargs_join_the_stored_ones(run):
    def score(kwargs):
        return json.loads(run("eval a --episodes 3 --json --env-kwargs", kwargs)[1])["returns"]

    assert score('{"max_episode_steps": 50}') == score('{"max_episode_steps": 50, "g": 15}')
    assert score('{"max_episode_steps": 50}') != score('{"max_episode_steps": 50, "g": 10}')


def test_another_task_needs_another_folder_and_starts_without_a_best_policy(run):
    assert "other env_kwargs" in refusal(run("resume a --total-steps 3200 --env-kwargs", '{"g": 1}'))
    assert fastrl.load("a", env_kwargs={"g": 1}).best_policy is None
    assert fastrl.load("a", env_kwargs={"g": 15}).best_policy is not None


def test_a_config_keeps_its_engine_and_kwargs_to_its_own_id(run):
    assert run("train es FrozenLake-v1 --config a --out b --quiet --total-steps 1")[0] == 0


def test_slips_that_would_damage_a_run_are_refused(run):
    before = Path("a/checkpoint.h5").read_bytes()
    assert "already taken 1,600" in refusal(run("resume a --total-steps 100"))
    assert "own file" in refusal(run("record a --out a/checkpoint.h5 --overwrite"))
    assert "at least 1" in refusal(run("eval a --engine gymnasium --env-kwargs", '{"max_episode_steps": 0}'))
    assert Path("a/checkpoint.h5").read_bytes() == before


def test_a_lost_checkpoint_points_to_the_latest_numbered_one(cli):
    cli(f"train es Pendulum-v1 {TINY} --total-steps 11200 --checkpoint-every 1 --out a")
    Path("a/checkpoint.h5").unlink()
    assert "step-11200.h5" in refusal(cli("resume a"))


@pytest.mark.parametrize(("own_limit", "length"), [(30, 30), (-1, 5)])
def test_evaluations_are_cut_only_where_episodes_may_never_end(cli, own_limit, length):
    flags = "--max-episode-steps 5 --total-steps 40 --eval-every 1 --out a --env-kwargs"
    assert f"length {length}.0" in train(cli, flags, json.dumps({"max_episode_steps": own_limit}))
    assert fastrl.load("a").history[-1]["eval_length"] == length


def test_a_claimed_folder_is_left_alone(cli):
    Path("runs/es-Pendulum-v1-1").mkdir(parents=True)
    assert "es-Pendulum-v1-2" in train(cli)


def test_scores_on_an_eval_env_are_never_compared_with_others(tmp_path):
    def harsh():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: -100 * reward)

    agent = iterate(iterate(small_es(eval_every=1, eval_episodes=1), 1), 1, eval_env=harsh, out=tmp_path)
    assert read_tree(tmp_path / "best.h5", ["policy"])["eval_return"] == agent.history[-1]["eval_return"] < 0
    with pytest.raises(ValueError, match=r"eval_env=\.\.\.\) again"):
        fastrl.load(tmp_path).learn()


def test_a_state_carries_the_horizon_that_learn_set():
    agent, twin = small_es(), small_es()
    twin.load_state_dict(agent.learn(777).state_dict())
    assert twin.settings.total_steps == 777


def test_relearning_goes_on_after_a_phase_that_a_shorter_run_has_missed(tmp_path, monkeypatch):
    run_eagerly(monkeypatch)
    agent = tiny("ppo", relearn_phases=3, total_steps=1000, eval_every=None, keep_checkpoints=None)
    iterate(agent, 5).save(tmp_path / "ppo.h5")  # Step 160, where the first phase of the shorter run is over.
    assert fastrl.load(tmp_path / "ppo.h5", total_steps=320).learn().history[-1]["handovers"] == 2


@pytest.mark.parametrize(("name", "count"), [("es", 1), ("diverse", 2), ("tenpo", 2), ("infogail", 2)])
def test_the_best_policies_are_those_that_were_scored(name, count, monkeypatch):
    run_eagerly(monkeypatch)
    agent = tiny(name, eval_every=1, eval_episodes=1)
    assert agent.best_policies == []
    iterate(agent, 1)
    assert len(agent.policies) == count
    np.testing.assert_equal(*([each.weights for each in group] for group in (agent.best_policies, agent.policies)))


def test_other_action_bounds_are_pointed_out():
    policy = fastrl.Policy(spaces.Box(-8, 8, (3,)), spaces.Box(10, 20, (1,)))
    with pytest.warns(UserWarning, match="bounds"):
        fastrl.evaluate(policy, "Pendulum-v1", episodes=1)
    assert copy.deepcopy(policy) is policy


def test_a_small_file_that_claims_a_large_network_allocates_nothing(tmp_path):
    small_es().policy.save(path := tmp_path / "policy.h5")
    tree = read_tree(path, ["policy"])
    tree["policy"]["architecture"]["hidden"] = [6000, 6000]
    write_tree(path, "policy", tree)
    tracemalloc.start()
    with pytest.raises(fastrl.FileFormatError, match="weights has shape"):
        fastrl.load_policy(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7

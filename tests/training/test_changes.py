"""Settings that change in the middle of a run take effect, are on record, and resume exactly."""

import json
import shutil

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.runs.config import read_config
from fastrl.training import fields
from fastrl.training.settings import RunSettings
from tests.cli.support import TINY, cli, refusal  # noqa: F401
from tests.product.agents import RUNS, tiny
from tests.runs.test_episode_log import Growing
from tests.training.support import assert_same_run, iterate, small_es
from tests.training.test_bursts import new_agent, singly

# For the settings whose other value does not follow from the present one.
OTHER = {
    "observation_clip": 0.5,
    "min_observation_std": 0.5,
    "population": 6,
    "top_directions": 2,
    "return_transform": "standardized",
    "entropy_method": "max",
    "train_every": 8,
    "learning_starts": 10,
    "target_entropy": 1.0,
    "level_starts": (0, 1),
    "level_ends": (3, 9),
    "critic_clip_low": -0.01,
    "critic_clip_high": 0.01,
}


def other_value(name, value):
    if name in OTHER:
        return OTHER[name]
    if isinstance(value, bool | int):
        return not value if isinstance(value, bool) else value + 1
    return "cosine:0.02,0.01,1e-4" if isinstance(value, str | tuple) else value * 0.7 if value else 0.05


def other_settings(agent):
    """A new value for all that `set` can change, but for the folder's affairs."""
    left_out = fields.declared(RunSettings).keys() - OTHER.keys() | {"loss_terms"}
    return {
        name: other_value(name, getattr(agent.settings, name))
        for name, field in fields.declared(agent.settings).items()
        if field.metadata["change"] == fields.ANY_TIME and name not in left_out
    }


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore:.*does nothing without", "ignore:.*is never reached")
def test_no_part_keeps_an_old_value(name, tmp_path):
    agent = tiny(name)
    changes = other_settings(agent)
    if getattr(agent.settings, "optimizer", None) == "adam":
        changes.pop("value_learning_rate", None)
    changes.pop("rl_importance", None)  # It needs feedback.
    agent.save(tmp_path / "agent.h5")
    agents = [agent.set(**changes), fastrl.load(tmp_path / "agent.h5", **changes), tiny(name, **changes)]
    for each in agents:
        iterate(each, 2)
        if "gail" in name or name == "bc":  # They compare by identity.
            each.run.change_settings(demonstrations=agent.settings.demonstrations)
    assert_same_run(agents[0], agents[2])
    assert_same_run(agents[1], agents[2])
    assert agents[0].changes == agents[1].changes
    assert [change["name"] for change in agent.changes] == list(changes)


@pytest.mark.parametrize("case", ["dqn", "sac"])
def test_bursts_follow_and_a_stored_replay_takes_the_new_discount(case, tmp_path):
    changes = {"gamma": 0.5, "n_step": 3, "train_every": 6, "gradient_steps": 3, "learning_rate": "cosine:0.01,1e-3"}
    agent = new_agent(case).learn(120)
    agent.save(tmp_path / "before.h5")
    agent.set(**changes).learn(120).save(tmp_path / "after.h5")
    assert_same_run(agent.learn(), singly(fastrl.load(tmp_path / "before.h5", **changes)))
    assert_same_run(agent, fastrl.load(tmp_path / "after.h5").learn())
    assert set(agent.replay.buffer.get(np.arange(40))["discount"]) <= {0, 0.5, 0.25, 0.125}


def test_a_new_entropy_coef_replaces_the_tuned_one():
    agent = new_agent("sac").learn(90)
    assert agent.set(entropy_coef=0.2).learn(3).history[-1]["entropy_coef"] < 0.195
    assert agent.set(entropy_coef=0.2, tune_entropy=False).learn(6).history[-1]["entropy_coef"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (small_es, {"population": 4, "top_directions": 3}, "at most the 2 pairs"),
        (small_es, {"momentum": 0.1, "action_noise_std": 0.1}, "action_noise_std"),
        (lambda: tiny("ppo"), {"gamma": 0.5, "rollout_steps": 10**13}, "rollout_steps"),
        (lambda: tiny("hgail"), {"recognition_scale": 0}, "to or from 0"),
        (lambda: tiny("td3", recurrent="gru"), {"n_step": 2}, "shapes the replay"),
    ],
)
def test_a_refused_change_leaves_no_trace(make, changes, message):
    agent = make()
    before = agent.settings
    with pytest.raises(ValueError, match=message):
        agent.set(**changes)
    assert (agent.changes, agent.settings) == ([], before)
    if make is small_es:
        assert_same_run(iterate(agent, 2), iterate(make(), 2))


def test_the_record_outlasts_a_crash_right_after_a_callback(tmp_path):
    def steer(agent, metrics):
        if metrics["iteration"] == 3:
            shutil.copytree(tmp_path / "a", tmp_path / "crashed", dirs_exist_ok=True)
        if metrics["iteration"] in (2, 3):
            agent.set(sigma=metrics["iteration"], momentum=0.9)
        return metrics["iteration"] < 4

    agent = small_es(checkpoint_seconds=0, checkpoint_every=1).learn(callback=steer, out=tmp_path / "a")
    steps = [row["steps"] for row in agent.history]
    expected = [
        {"steps": steps[1], "name": "sigma", "old": 0.1, "new": 2},
        {"steps": steps[2], "name": "sigma", "old": 2, "new": 3},
    ]
    assert fastrl.load(tmp_path / f"a/checkpoints/step-{steps[1]}.h5").changes == expected[:1]
    resumed = fastrl.load(tmp_path / "crashed")
    resumed.learn(callback=steer, out=shutil.copytree(tmp_path / "crashed", tmp_path / "b"))
    assert_same_run(resumed, agent)
    for folder in (tmp_path / "a", tmp_path / "b"):
        logged = [json.loads(line) for line in (folder / "changes.jsonl").read_text().splitlines()]
        assert logged == fastrl.load(folder).changes == expected
        assert read_config(folder).settings["sigma"] == 3


def test_a_change_in_the_last_callback_is_saved(tmp_path):
    small_es(checkpoint_seconds=0).learn(1, out=tmp_path, callback=lambda agent, _: agent.set(sigma=2))
    assert fastrl.load(tmp_path).settings.sigma == 2


def test_a_callback_can_change_the_length_the_evaluations_and_the_checkpoints(tmp_path):
    def steer(agent, metrics):
        if metrics["iteration"] == 1:
            agent.set(total_steps=6400, eval_every=1, eval_episodes=1, checkpoint_every=4800)
        if metrics["iteration"] == 3:
            agent.set(eval_every=None)

    agent = small_es("Pendulum-v1", total_steps=1600).learn(callback=steer, out=tmp_path)
    assert np.isfinite([row["eval_return"] for row in agent.history]).tolist() == [False, True, True, False]
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()] == ["step-4800.h5"]
    assert fastrl.load(tmp_path).best_policy.weights.tolist() == agent.best_policy.weights.tolist()


@pytest.mark.filterwarnings("ignore:.*new episodes", "ignore:log_info names")
def test_logged_keys_can_come_and_go(tmp_path):
    iterate(small_es(Growing, log_info=["absent"]), 1, out=tmp_path)
    told = iterate(fastrl.load(tmp_path, env=Growing, log_info=["回报"]), 1, out=tmp_path).history[-1]["info/回报"]
    iterate(fastrl.load(tmp_path, env=Growing, log_info=[]), 1, out=tmp_path)
    column = fastrl.load_episodes(tmp_path)["info/回报"].reshape(3, 8)
    assert (np.isnan(column).all(axis=1).tolist(), np.nanmean(column)) == ([True, False, True], told)


def test_the_command_line_changes_settings_too(cli):  # noqa: F811
    cli(f"train es Pendulum-v1 {TINY} --total-steps 1600 --eval-episodes 0 --out a")
    flags = "--total-steps 3200 --sigma exponential:1,0.25 --num-envs 3 --top-directions none"
    assert cli(f"resume {flags} a --out b --env-kwargs", '{"g": 5}')[0] == 0
    agent = fastrl.load("b")
    new = {"total_steps": 3200, "sigma": "exponential:1,0.25", "num_envs": 3, "env_kwargs": {"g": 5}}
    assert {change["name"]: change["new"] for change in agent.changes if change["steps"] == 1600} == new
    assert agent.history[-1]["sigma"] == 0.5
    assert "fixed once a run has begun" in refusal(cli("resume a --hidden 3"))
    assert "it belongs to" in refusal(cli("resume a --clip-range 0.1"))
    assert "--population: expected a whole number" in refusal(cli("resume a --population many"))
    lines = cli("episodes b")[1].splitlines()
    assert (lines[0], len(lines)) == ("episode,steps,env,length,return", 17)
    assert lines[-1] == f"16,3200,7,200,{fastrl.load_episodes('b')['return'][-1]}"


def test_all_seeds_take_the_change(cli):  # noqa: F811
    cli(f"train es Pendulum-v1 {TINY} --total-steps 1600 --eval-episodes 0 --seeds 0,1 --jobs 1 --out a")
    shutil.rmtree("a/seed-1")
    assert "fixed once" in refusal(cli("resume a --hidden 3"))
    assert "sigma" in refusal(cli("resume a --sigma -1"))
    assert cli("resume a --total-steps 3200 --sigma 0.5 --jobs 1")[0] == 0
    assert [[row["sigma"] for row in fastrl.load(f"a/seed-{i}").history] for i in (0, 1)] == [[0.1, 0.5], [0.5, 0.5]]
    assert read_config("a").settings["sigma"] == 0.5


def test_a_flag_is_a_switch_for_all_algorithms_or_for_none():
    kinds = {
        (n, f.type is bool) for each in ALGORITHMS.values() for n, f in fields.declared(each.settings_class).items()
    }
    assert len(kinds) == len(dict(kinds))

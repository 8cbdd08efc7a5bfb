"""Checkpoints and run folders."""

import csv
import sys
import tomllib

import numpy as np
import pytest

import fastrl
from tests.toy_envs import Counter
from tests.training.support import assert_same_run, iterate, small_es, small_ppo


def logged_steps(folder):
    with open(folder / "metrics.csv", newline="") as stream:
        return [int(row["steps"]) for row in csv.DictReader(stream)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path, run_python):
    def agents():
        falling = {"learning_rate": "linear:0.01,0.001", "total_steps": 30_000}
        return {
            "es": small_es("Pendulum-v1", sigma="linear:0.1,0.02", **falling),
            "es-in-python": small_es(engine="gymnasium", optimizer="sgd", **falling),
            "ppo-continuous": small_ppo("Pendulum-v1", env_kwargs={"g": 9.0}, **falling),
            "ppo-discrete": small_ppo(clip_range="linear:0.3,0.1", **falling),
        }

    for name, agent in agents().items():
        iterate(agent, 5).save(tmp_path / name)
    script = """
        import os, sys, warnings, fastrl
        from numba.core import event
        from tests.training.support import iterate
        warnings.filterwarnings("error", message=".*(bit-exact|new episodes)")
        if hasattr(os, "sched_setaffinity"):  # On fewer cores, TensorFlow's thread count must come from the file.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with event.install_recorder("numba:run_pass") as compiler:
            for name in sys.argv[1:]:
                iterate(fastrl.load(name), 5).save(name)
        assert not compiler.buffer, "a kernel was compiled again"
    """
    run_python(script, *agents())
    for name, agent in agents().items():
        assert_same_run(fastrl.load(tmp_path / name), iterate(agent, 10))


def test_another_tensorflow_thread_count_is_reported():
    agent = iterate(small_ppo(runner="tensorflow"), 1)
    state = agent.state_dict()
    state["parts"]["graph"]["threads"] += 1
    with pytest.warns(UserWarning, match="not bit-exact"):
        agent.load_state_dict(state)


def test_the_normaliser_lives_in_the_policys_file(tmp_path, run_python):
    space = Counter().observation_space
    policy = fastrl.Policy(space, space, hidden=()).with_weights([1, 0]).with_observation_stats([100], [2])
    policy.save(tmp_path / "policy.h5")
    iterate(small_ppo(), 1).save(tmp_path / "ppo.h5")
    script = """
        import sys, fastrl
        fastrl.load_policy("ppo.h5").act([0, 0, 0, 0])
        print(fastrl.load_policy("policy.h5").act([104]), "tensorflow" in sys.modules)
    """
    assert run_python(script) == "[2.] False"


def test_five_rounds_of_saving_change_nothing_and_consult_no_preset(small_agent, tmp_path, monkeypatch):
    agent = first = iterate(small_agent("Pendulum-v1", preset=True), 1)
    monkeypatch.setattr("fastrl.training.arguments.presets_of", None)
    for _ in range(5):
        agent.save(tmp_path / "agent.h5")
        agent = fastrl.load(tmp_path / "agent.h5")
    assert_same_run(agent, first)
    assert agent.preset == "Pendulum-v1"


def test_python_episodes_start_anew_and_say_so(tmp_path):
    iterate(small_ppo(engine="gymnasium"), 1).save(tmp_path / "ppo.h5")
    with pytest.warns(UserWarning, match="new episodes"):
        agent = fastrl.load(tmp_path / "ppo.h5")
    assert (agent.engine, iterate(agent, 1).steps) == ("gymnasium", 128)


def test_what_a_file_cannot_name_is_asked_for(tmp_path):
    path = tmp_path / "es.h5"
    iterate(small_es(Counter), 1).save(path)
    with pytest.raises(ValueError, match="env="):
        fastrl.load(path)
    with pytest.raises(ValueError, match="observation space"):
        fastrl.load(path, env="CartPole-v1")
    assert iterate(fastrl.load(path, env=Counter), 1).updates == 2
    small_es("Counter-v0", env_kwargs={"ending": object()}).save(path)
    with pytest.raises(ValueError, match="env_kwargs"):
        fastrl.load(path)


def test_env_kwargs_come_back_as_they_were(tmp_path):
    kwargs = {"ending": {1: (2, [3.5, None]), "text": "=1+1", "array": np.arange(3, dtype=np.int8)}}
    small_es("Counter-v0", env_kwargs=kwargs).learn(1, out=tmp_path)
    loaded = fastrl.load(tmp_path).run.source.kwargs
    assert repr(loaded) == repr(kwargs)


def test_loading_imports_no_module(tmp_path, monkeypatch):
    import gymnasium

    small_es("tests.toy_envs:Counter-v0").save(tmp_path / "es.h5")
    monkeypatch.delitem(gymnasium.registry, "Counter-v0")
    monkeypatch.delitem(sys.modules, "tests.toy_envs")
    with pytest.raises(ValueError, match=r"env='tests\.toy_envs:Counter-v0'"):
        fastrl.load(tmp_path / "es.h5")
    assert "tests.toy_envs" not in sys.modules


def test_a_mismatched_state_leaves_the_agent_untouched(small_agent):
    agent, twin = (iterate(small_agent("CartPole-v1"), 1) for _ in range(2))
    others = [small_agent("CartPole-v1", **s).state_dict() for s in ({"hidden": (9,)}, {"num_envs": 3})]
    fitting = small_agent("CartPole-v1", seed=1).state_dict()
    for state in (*others, *({k: v for k, v in fitting.items() if k != missing} for missing in fitting)):
        with pytest.raises(ValueError, match=r"hidden|shape|lacks|envs"):
            agent.load_state_dict(state)
        assert_same_run(agent, twin)


def test_a_run_folder(tmp_path):
    out = tmp_path / "new" / "run ü"
    agent = iterate(small_es(seed=3), 2, out=out)
    visible = {name for name in contents(out) if name[0] != "."}
    assert visible == {"checkpoint.h5", "config.toml", "episodes.npy", "metrics.csv"}
    config = tomllib.loads((out / "config.toml").read_text())
    assert (config["algorithm"], config["env"], config["engine"]) == ("es", "CartPole-v1", "compiled")
    assert config["settings"]["seed"] == 3
    iterate(agent, 1, out=out)
    resumed = iterate(fastrl.load(out), 1, out=out)
    assert logged_steps(out) == [row["steps"] for row in resumed.history]
    assert_same_run(fastrl.load(out), iterate(agent, 1))


def test_checkpoints_are_periodic(tmp_path):
    def saved_during_run(folder, seconds):
        seen = []
        agent = small_es("Pendulum-v1", checkpoint_seconds=seconds)
        agent.learn(4800, out=folder, callback=lambda *_: seen.append(fastrl.load(folder).updates))
        return seen

    assert saved_during_run(tmp_path / "often", 0) == [1, 2, 3]
    assert saved_during_run(tmp_path / "rarely", 3600) == [0, 0, 0]


def test_rows_logged_after_the_last_checkpoint_are_not_doubled(tmp_path):
    agent = iterate(small_es(), 1, out=tmp_path)
    early = (tmp_path / "checkpoint.h5").read_bytes()
    iterate(agent, 2, out=tmp_path)
    (tmp_path / "checkpoint.h5").write_bytes(early)  # As after a power cut.
    iterate(fastrl.load(tmp_path), 2, out=tmp_path)
    assert logged_steps(tmp_path) == [row["steps"] for row in agent.history]


def test_a_failing_callback_loses_no_training(tmp_path):
    with pytest.raises(ZeroDivisionError):
        small_es().learn(out=tmp_path, callback=lambda *_: 1 / 0)
    assert fastrl.load(tmp_path).updates == 1


def test_a_folder_is_never_overwritten(tmp_path):
    run, notes = tmp_path / "run", tmp_path / "notes"
    agent = iterate(small_es(), 1, out=run)
    earlier = fastrl.load(run)
    iterate(agent, 1, out=run)
    notes.mkdir()
    (notes / "metrics.csv").write_text("mine")
    before = contents(run), contents(notes)
    for intruder in (small_es(), iterate(small_es(), 3), small_ppo(), earlier):
        with pytest.raises(ValueError, match="holds another run"):
            intruder.learn(1, out=run)
    with pytest.raises(ValueError, match="not empty"):
        agent.learn(1, out=notes)
    with pytest.raises(ValueError, match="is a file"):
        agent.learn(1, out=notes / "metrics.csv")
    assert (contents(run), contents(notes)) == before


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    with pytest.raises(ValueError, match="another run is writing"):
        small_es(checkpoint_seconds=0).learn(
            out=tmp_path, callback=lambda *_: fastrl.load(tmp_path).learn(out=tmp_path)
        )


def test_users_text_stays_text_in_the_log(tmp_path):
    key = '=SUM(1,2)\r\n"ü'
    iterate(small_es(Counter, log_info=[key, "a\rb"]), 2, out=tmp_path)
    with open(tmp_path / "metrics.csv", newline="", encoding="utf-8") as stream:
        assert [(row[f"info/{key}"], row["info/a\rb"]) for row in csv.DictReader(stream)] == [("", "")] * 2

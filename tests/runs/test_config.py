import contextlib
import os
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.cli.config_arguments import agent_arguments, checked_config
from fastrl.runs.config import CONFIG_VERSION, MAX_CONFIG_BYTES, config_of, read_config, write_config
from fastrl.training.agent import description_of
from fastrl.training.fields import as_data
from tests.cli.support import TINY, refusal
from tests.product.agents import RUNS
from tests.runs.support import shown
from tests.toy_envs import Counter
from tests.training.support import assert_same_run, iterate, small_es

FIXTURES = Path(__file__).parent / "fixtures"
CLEAN = """algorithm = "es"
env = "Pendulum-v1"

[env_kwargs]
g = 9.5

[settings]
total_steps = 1000
hidden = [8]
normalize_observations = false
max_episode_steps = "none"
"""
BY_HAND = """# Für später
Algorithm = 'ES'
env = " Pendulum-v1 "
env-kwargs = '{"g": 9.5}'
total-steps = 1e3   # enough
hidden = 8
\t[ settings ]
normalize_observations = "False"
max_episode_steps = "None\""""


def arguments_in(path):
    return agent_arguments(checked_config(path), {})


def test_a_run_repeats_from_its_config_and_flags_win(cli):
    cli(
        f'train es Pendulum-v1 {TINY} --seed 4 --sigma linear:0.2,0.1 --total-steps 3000 --env-kwargs {{"g":8}} --out a'
    )
    assert cli("train --config a/config.toml --out b")[0] == 0
    assert_same_run(fastrl.load("a"), fastrl.load("b"))
    assert Path("a/config.toml").read_text() == Path("b/config.toml").read_text()
    assert cli("train --seed 5 --config=a --out c")[0] == 0
    assert as_data(fastrl.load("c").settings) == as_data(fastrl.load("a").settings) | {"seed": 5}


ENVS = {name: RUNS[name][0] for name in ("dqn", "pqn", "ippo", "mappo", "selfplay")}
NEEDS = {"tenpo": {"tasks": [{"g": 9.0, "render_mode": None}, {"g": 11.0}]}, "es": {"noise_table_size": 10**5}}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_reads_back_its_own_settings(name, tmp_path):
    needs = {"demonstrations": shown(tmp_path)} if "gail" in name or name == "bc" else NEEDS.get(name, {})
    agent = ALGORITHMS[name](ENVS.get(name, "Pendulum-v1"), **needs)
    write_config(tmp_path, config_of(description_of(agent)))
    assert ALGORITHMS[name](**arguments_in(tmp_path)).settings == agent.settings


def test_a_config_typed_by_hand_uses_the_preset_for_the_rest(tmp_path):
    (tmp_path / "config.toml").write_text('algorithm = "ppo"\nenv = "Pendulum-v1"\nseed = 3')
    agent = fastrl.PPO(**arguments_in(tmp_path))
    assert (agent.preset, agent.settings) == ("Pendulum-v1", fastrl.PPO("Pendulum-v1", seed=3).settings)


@pytest.mark.parametrize("preset", ["memory", "Pendulum-v1", "plain"])
def test_a_config_may_name_any_preset(preset, tmp_path):
    (tmp_path / "config.toml").write_text(f'algorithm = "sac"\nenv = "Pendulum-v1"\npreset = "{preset}"')
    assert fastrl.SAC(**arguments_in(tmp_path)).settings == fastrl.SAC("Pendulum-v1", preset=preset).settings


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f'format_version = "1"\n{CLEAN}'.replace("1000", '"1e3"').replace("[8]", '"8"').encode(),
        BY_HAND.encode(),
    ],
    ids=["clean", "notepad", "powershell", "as flags", "by hand"],
)
def test_however_it_was_saved_it_reads_the_same(tmp_path, content):
    (tmp_path / "config.toml").write_bytes(content)
    settings = {"total_steps": 1000, "hidden": (8,), "normalize_observations": False, "max_episode_steps": None}
    assert repr(arguments_in(tmp_path)) == repr({"env": "Pendulum-v1", "env_kwargs": {"g": 9.5}, **settings})


def test_the_manuals_example(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text(encoding="utf-8")
    (tmp_path / "config.toml").write_text(page.split("```toml")[1].split("```")[0])
    chosen = fastrl.PPO(**arguments_in(tmp_path)).settings
    assert (chosen.total_steps, chosen.max_grad_norm, chosen.reward_sources[0]["scale"]) == (200_000, None, 0.1)


def test_lists_of_text_and_tables_reach_a_setting(tmp_path):
    tables = 'algorithm = "tenpo"\nenv = "Pendulum-v1"\n[[settings.tasks]]\ng = 9\n[[settings.tasks]]\ng = 11'
    (tmp_path / "config.toml").write_text(tables)
    assert fastrl.TENPO(**arguments_in(tmp_path)).settings.tasks == ({"g": 9}, {"g": 11})
    (tmp_path / "config.toml").write_text(CLEAN + 'log_info = ["a,b", "none"]')
    assert arguments_in(tmp_path)["log_info"] == ("a,b", "none")


@pytest.mark.parametrize(
    "kwargs",
    [{"a": "none", "b": [1, {"c": "é\n\\"}]}, {"a": None}, {"a": (1, 2)}, {"a": {1: 2.5}}, {"a": float("inf")}],
)
def test_env_kwargs_come_back_with_their_types(tmp_path, monkeypatch, kwargs):
    monkeypatch.setitem(
        gymnasium.registry, "Any-v0", gymnasium.envs.registration.EnvSpec("Any-v0", lambda **_: Counter())
    )
    small_es("Any-v0", env_kwargs=kwargs).learn(0, out=tmp_path)
    assert read_config(tmp_path).env_kwargs == kwargs


def test_what_a_config_could_not_store_is_never_dropped_in_silence(cli):
    start = small_es().policy
    iterate(small_es(initial_policy=start), 1, out="warm")
    iterate(fastrl.load("warm"), 1, out="warm")  # The loaded agent no longer has the object.
    small_es(Counter).learn(0, out="factory")
    small_es("Pendulum-v1", env_kwargs={"g": np.array(9.0)}, engine="gymnasium").learn(0, out="array")
    fastrl.DQN("CartPole-v1", feedback=lambda *_: 0, buffer_size=1000).learn(0, out="taught")
    for run, name in [("warm", "initial_policy"), ("factory", "env"), ("array", "env_kwargs"), ("taught", "feedback")]:
        assert f"run's {name} could not be stored" in refusal(cli(f"train --config {run}"))
    start.save("start.h5")
    assert cli("train --config warm --initial-policy start.h5 --total-steps 1")[0] == 0


def test_a_config_imports_nothing(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "planted", raising=False)
    Path("planted.py").write_text("open('imported', 'w').close()")
    Path("c.toml").write_text(CLEAN.replace("Pendulum", "planted:Pendulum"))
    assert "add to the command: 'planted:Pendulum-v1'" in refusal(cli("train --config c.toml"))
    assert not Path("imported").exists()
    assert cli(f"train --config c.toml planted:Pendulum-v1 {TINY}")[0] == 0
    assert Path("imported").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "populaton = 8", "unknown key 'populaton' for es; did you mean 'population'"),
        (CLEAN + "clip_range = 0.1", "unknown key 'clip_range' for es"),
        (CLEAN.replace("[settings]", "[setings]"), "did you mean 'settings'"),
        (CLEAN.replace("algorithm", "algoritm"), "did you mean 'algorithm'"),
        (CLEAN.replace('"es"', '"os.system"'), "unknown algorithm"),
        ('env = "CartPole-v1"', "names no algorithm"),
        ('cluster = "local"\n' + CLEAN, "type --cluster on the command line"),
        (CLEAN + 'cluster = "local"', "type --cluster on the command line"),
        ('workers = "local"\n' + CLEAN, "workers must be an integer"),
        ("hidden = [4]\n" + CLEAN, "'hidden' is given twice"),
        (CLEAN + "seed = 1.5", "seed must be an integer"),
        (CLEAN + 'seed = "one"', "seed: expected a whole number"),
        (CLEAN + "seed = 2026-01-01", "'seed' holds a date"),
        (CLEAN + "seed = 1\nseeds = [1, 2]", "both seed and seeds"),
        (CLEAN + "clip_actions = True", "line 12, column 16), in 'clip_actions = True'; text needs"),
        (CLEAN + r'initial_policy = "C:\Users\me.h5"', "single quotes"),
        (CLEAN + r'initial_policy = "runs\best.h5"', "single quotes"),
        (CLEAN + "# f\xfcr", "line 12 is not UTF-8"),
        ("format_version = 2\nnew = 1", "upgrade fastrl"),
        ("a = " + "[" * 5000, "nested"),
        ("a" + ".a" * 50_000 + " = 1", "nested"),
        ("", "it is empty"),
        (CLEAN + "#" * MAX_CONFIG_BYTES, "limit of 256 KiB"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_bad_config_gets_one_line_and_leaves_nothing(cli, content, message):
    Path("c.toml").write_bytes(content.encode("latin-1"))
    err = refusal(cli("train --config c.toml"))
    assert (message in err, "c.toml" in err, os.listdir()) == (True, True, ["c.toml"]), err


def test_a_config_that_is_misplaced(cli):
    Path("c.toml").write_text(CLEAN)
    os.mkfifo("pipe")
    assert "it is for es, not ppo" in refusal(cli("train ppo --config c.toml"))
    assert "--config FILE" in refusal(cli("train c.toml"))
    assert "absent.toml" in refusal(cli("train --config absent.toml"))
    assert "not a regular file" in refusal(cli("train --config pipe"))


@pytest.mark.parametrize("name", [f"format{n}" for n in range(1, CONFIG_VERSION + 1)])
def test_files_of_every_version_keep_their_meaning(name):
    agent = fastrl.ES(**arguments_in(FIXTURES / f"config-{name}.toml"))
    chosen = agent.settings
    assert (agent.preset, agent.engine, agent.run.source.id) == (None, "compiled", "CartPole-v1")
    assert (chosen.seed, chosen.hidden, chosen.threads, chosen.sigma) == (7, (8,), None, "linear:0.2,0.1")


def test_a_damaged_config_is_read_or_refused_by_name(tmp_path):
    rng, file, outcomes = random.Random(0), tmp_path / "c.toml", set()
    lines = (FIXTURES / "config-format1.toml").read_bytes().splitlines()
    values = b"""nan inf -1 1e400 0x7fffffffffffffffff true "" "none" "[" "{" "[[1]]" [] [[]] [1,"a"] [{}] {} {a={b=1}}
        07:32:00 "\\u0000" "linear:" "0-9" 0.5""".split()
    keys = [line.split()[0] for line in lines if b" = " in line] + [b"seeds", b"not_stored", b"env_kwargs", b"settings"]
    for _ in range(400):
        key = rng.choice(keys)
        changed = [line for line in lines if not line.startswith((key + b" =", b"[%s]" % key))]
        data = bytearray(b"\n".join([key + b" = " + rng.choice(values), *changed]))
        for _ in range(rng.choice([0, 0, 1, 3])):
            place = rng.randrange(len(data))
            data[place : place + rng.choice([0, 1, 50])] = rng.randbytes(1)
        file.write_bytes(data)
        try:
            config = checked_config(file)
        except fastrl.FileFormatError as error:
            outcomes.add(str(error).startswith(f"cannot read {file}: "))
            continue
        outcomes.add("read")
        with contextlib.suppress(ValueError):  # Settings that do not go together.
            fastrl.ES.settings_class(**config.settings)
    assert outcomes == {True, "read"}

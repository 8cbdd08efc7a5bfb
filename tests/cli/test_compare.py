import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.statistics import improvement, improvement_interval, interval, iqm
from tests.cli.support import TINY, refusal
from tests.tasks.games import Roles
from tests.toy_envs import Counter
from tests.training.support import iterate, small_es

FIXTURES = Path(__file__).parents[1] / "storage" / "fixtures"
LOGGED = "--metric episode_return"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    iterate(small_es(threads=1), 1, out=folder)
    return read_tree(folder / "checkpoint.h5", ["agent"])


@pytest.fixture
def logged(template, cli):
    """Writes a folder of seeds that have logged these scores."""

    def write(folder, scores, env="CartPole-v1", first_seed=0, steps=100, algorithm="es", **settings):
        for seed, score in enumerate(scores, first_seed):
            tree = template | {
                "algorithm": algorithm,
                "policy": template["policy"]
                | {"weights": template["policy"]["weights"] + np.clip(np.nan_to_num(score), -9, 9)},
                "settings": template["settings"] | {"seed": seed, "total_steps": 100} | settings,
                "environment": template["environment"] | {"id": env},
                "counters": template["counters"] | {"steps": steps},
                "history": {"names": ["steps", "episode_return"], "table": [[steps / 2, -1], [steps, score]]},
            }
            write_tree(f"{folder}/seed-{seed}/checkpoint.h5", "agent", tree)

    return write


def result_of(cli, line):
    status, out, err = cli(f"compare {line} --json")
    assert status == 0, err
    result = json.loads(out)
    assert [f"warning: {each}" for each in result["warnings"]] == err.splitlines()
    return result


def scores_in(result):
    return {
        name: {task: [run["score"] for run in own["runs"]] for task, own in method["tasks"].items()}
        for name, method in result["methods"].items()
    }


def warns(result, text):
    return any(text in warning for warning in result["warnings"])


def test_trained_runs_score_what_eval_gives_them(cli):
    train = f"train es Pendulum-v1 {TINY} --total-steps 3200 --eval-episodes 2 --threads 1 --jobs 1"
    closing = cli(f"{train} --seeds 0-2 --eval-every 1600 --out runs/a")[1]
    cli(f"{train} --seeds 0-1 --sigma 0.5 --out runs/b")
    a, b = (json.loads(cli(f"eval runs/{name} --episodes 3 --seed 5 --json")[1]) for name in "ab")
    x, y = ([seed["mean"] for seed in each["seeds"].values()] for each in (a, b))
    result = result_of(cli, "runs --episodes 3 --seed 5")
    assert scores_in(result) == {"a": {"Pendulum-v1": x}, "b": {"Pendulum-v1": y}}
    assert result["methods"]["b"]["description"] == "es sigma=0.5"
    assert (result["methods"]["a"]["iqm"], result["methods"]["a"]["interval"]) == (iqm(x), list(interval(x, seed=5)))

    best = fastrl.evaluate(fastrl.load_policy("runs/a/seed-1/best.h5"), "Pendulum-v1", episodes=2)
    assert scores_in(result_of(cli, "runs/a/seed-1 --best --episodes 2")) == {"es": {"Pendulum-v1": [best.mean]}}
    assert "none in runs/b/seed-0" in refusal(cli("compare runs --best"))
    assert "with --best" in refusal(cli("compare runs/a/seed-0/best.h5"))
    shutil.rmtree("runs/a/seed-2")
    assert warns(result_of(cli, f"runs {LOGGED}"), "runs/a lacks the seeds [2]")

    assert closing.count("(compiled engine); 95% interval of the mean -") == 3
    assert "; 95% interval of the mean -" in closing.splitlines()[-1]
    assert b["interval"] == pytest.approx([b["mean"] + sign * 12.7062047 * abs(y[0] - y[1]) / 2 for sign in (-1, 1)])
    assert json.loads(cli("eval runs/a/seed-1/best.h5 --episodes 2 --json")[1])["interval"] == list(best.interval)
    assert cli("eval runs/b/seed-0 --episodes 1")[1].endswith("engine); one episode gives no interval\n")


def test_tasks_are_normalised_and_settings_may_differ_between_them(cli, logged):
    logged("runs/1", [0, 10, 40], sigma=0.1)
    logged("runs/2", [-300, -200], "Acrobot-v1", sigma=0.2, steps=150)
    logged("runs/3", [10, 100], algorithm="mine")
    logged("runs/4", [-250, -100, -100], "Acrobot-v1", algorithm="mine")
    logged("runs/5", [7, 8], "Other-v0", algorithm="mine")
    result = result_of(cli, f"runs {LOGGED}")
    es = {"Acrobot-v1": [0, 0.5], "CartPole-v1": [0, 0.1, 0.4]}
    mine = {"Acrobot-v1": [0.25, 1, 1], "CartPole-v1": [0.1, 1]}
    assert result["scales"] == {"Acrobot-v1": {"low": -300, "high": -100}, "CartPole-v1": {"low": 0, "high": 100}}
    assert [each["iqm"] for each in result["methods"].values()] == [iqm(es), iqm(mine)]
    assert result["methods"]["es"]["interval"] == list(interval(es))
    chance = {"probability": improvement(es, mine), "interval": list(improvement_interval(es, mine))}
    assert result["improvements"] == [{"method": "es", "over": "mine", "tasks": list(es), **chance}]
    assert (warns(result, "method lacks Other-v0"), warns(result, "unequal lengths")) == (True, False)

    lines = [" ".join(line.split()) for line in cli(f"compare runs {LOGGED} --scale CartPole-v1 0 50")[1].splitlines()]
    assert {"mine runs/3, runs/4, runs/5 mine", "CartPole-v1 es 3 100 16.67 0.00 to 40.00"} <= set(lines)
    assert {"Acrobot-v1 -300 -100 the lowest and the highest run", "CartPole-v1 0 50 fixed"} <= set(lines)
    assert f"es {iqm(es | {'CartPole-v1': [0, 0.2, 0.8]}):.3f}" in [" ".join(line.split()[:2]) for line in lines]
    alone = result_of(cli, f"runs/1 runs/2 {LOGGED}")
    assert (alone["methods"]["es"]["iqm"], warns(alone, "without a --scale")) == (None, True)


def test_settings_or_arguments_make_the_methods(cli, logged):
    logged("a", [1, 2], sigma=0.1, threads=2)
    logged("b", [3], first_seed=2, sigma=0.1, eval_every=5)
    logged("c", [4, 5], first_seed=3, sigma=0.3)

    def grouped(line):
        return {name: own["CartPole-v1"] for name, own in scores_in(result_of(cli, f"{line} {LOGGED}")).items()}

    assert grouped(".") == {"es sigma=0.1": [1, 2, 3], "es sigma=0.3": [4, 5]}
    assert grouped("c/seed-4 a/seed-0/checkpoint.h5 c/seed-3") == {"c": [4, 5], "a": [1]}
    assert grouped("a b c --by folder") == {"a": [1, 2], "b": [3], "c": [4, 5]}
    assert grouped("a b c --label x --label y --label x") == {"x": [1, 2, 4, 5], "y": [3]}
    assert warns(
        result_of(cli, f"a c --label x --label x {LOGGED}"), "x pools runs on CartPole-v1 that differ in sigma"
    )
    assert "several methods" in refusal(cli(f"compare a a/seed-0 --by folder {LOGGED}"))


def test_a_repeat_is_no_new_run(cli, logged):
    logged("a", [1, 2])
    logged("copy", [1])
    logged("cut", [9], first_seed=1, steps=50)
    logged("other", [3, 4])
    result = result_of(cli, f"cut a a/seed-0 copy {LOGGED}")
    assert scores_in(result) == {"es": {"CartPole-v1": [1, 2]}}
    assert all(
        warns(result, text) for text in ("a/seed-0 was given twice", "copy/seed-0 has", "cut/seed-1 is left out")
    )
    assert "a/seed-0 and other/seed-0 both are seed 0" in refusal(cli(f"compare a other {LOGGED}"))
    assert result_of(cli, f"other a --by folder {LOGGED}")["improvements"][0]["probability"] == 1


def test_weak_evidence_is_named(cli, logged):
    logged("a", [5, 5])
    logged("a", [5], first_seed=2, steps=40, total_steps=200)
    logged("b", [1], sigma=0.7)
    result = result_of(cli, f"a b {LOGGED}")
    assert (result["methods"]["b"]["interval"], result["improvements"][0]["interval"]) == (None, None)
    for text in ("a/seed-2 (40 of 200 steps)", "from 40 to 100 steps", "at least two runs", "too narrow", "no spread"):
        assert warns(result, text), text
    out = cli(f"compare a b {LOGGED}")[1]
    assert (out.count("too few runs"), out.count("no spread"), "5.000 to" in out) == (2, 1, False)


def test_a_score_that_is_not_finite_is_refused(cli, logged):
    logged("a", [1, float("inf")])
    assert "cannot score a/seed-1: its episode_return is inf" in refusal(cli(f"compare a {LOGGED}"))
    logged("b", [1, float("nan")])
    assert warns(result_of(cli, f"b {LOGGED}"), "b/seed-1 last logged episode_return at step 50 of 100")
    iterate(small_es(eval_every=10**5, threads=1), 1, out="c")
    assert "its eval_return is nan" in refusal(cli("compare c --metric eval_return"))


def test_environments_with_arguments_or_without_an_id(cli):
    for length in (3, 4):
        small_es("Counter-v0", env_kwargs={"length": length}).save(f"{length}.h5")
    iterate(small_es(Counter), 1, out="own")
    assert "name it with --env" in refusal(cli("compare own 3.h5"))
    result = result_of(cli, "own 3.h5 4.h5 --env tests.toy_envs:Counter-v0 --episodes 1")
    assert scores_in(result) == {"es": {"Counter-v0": [2], "Counter-v0 length=3": [3], "Counter-v0 length=4": [4]}}
    assert warns(result_of(cli, f"own {LOGGED}"), "do not record their environment")


class Succeeding(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.length > 1}


def test_rates_keep_their_own_scale(cli, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Succeeding-v0", EnvSpec("Succeeding-v0", Succeeding))
    for length in (1, 2):
        small_es("Succeeding-v0", env_kwargs={"length": length}).save(f"{length}.h5")
    result = result_of(cli, "1.h5 2.h5 --score success_rate --episodes 2")
    assert (list(result["scales"].values()), result["methods"]["es"]["iqm"]) == ([{"low": 0, "high": 1}] * 2, 0.5)
    assert cli("eval 2.h5 --episodes 20")[1].endswith("scored the same; 95% interval of success 84% to 100%\n")


def test_a_run_of_the_first_release(cli):
    shutil.copy(FIXTURES / "es-format1.h5", "old.h5")
    agent = fastrl.load("old.h5")
    agent.save("new.h5")
    result = result_of(cli, "old.h5 new.h5 --episodes 2")
    expected = fastrl.evaluate(agent.policy, agent.run.source.id, env_kwargs=agent.run.source.kwargs, episodes=2).mean
    assert [list(own.values()) for own in scores_in(result).values()] == [[[expected]]]


def test_teams_and_self_play(cli):
    for seed in (0, 1):
        fastrl.SelfPlay("tests.tasks.games:Nim-v0", seed=seed).save(f"nim{seed}.h5")
    team = fastrl.IPPO(Roles)
    team.save("team.h5")
    wins = fastrl.evaluate(fastrl.load_policy("nim0.h5"), "Nim-v0", opponent="nim1.h5").win_rate
    result = result_of(cli, "nim0.h5 --score win_rate --opponent nim1.h5")
    assert (scores_in(result), "against nim1.h5" in result["score"]) == ({"selfplay": {"Nim-v0": [wins]}}, True)
    assert "mean return against random" in cli("compare nim0.h5 nim1.h5")[1]
    fastrl.SelfPlay("classic/rps-v2").save("rival.h5")
    fastrl.IPPO("classic/rps-v2").save("friend.h5")
    assert "rival.h5 plays random and friend.h5 plays itself" in refusal(cli("compare rival.h5 friend.h5 --episodes 1"))
    played = fastrl.evaluate(team.policy, Roles, episodes=2)
    for score, value in (("return", played.mean), ("success_rate", played.success_rate)):
        result = result_of(cli, f"team.h5 --env Roles-v0 --episodes 2 --score {score}")
        assert scores_in(result) == {"ippo": {"Roles-v0": [value]}}


def test_names_stay_text(cli, logged):
    pytest.importorskip("matplotlib")
    names = [r"$\frac{a$", "_<b>&\x1b[2J"]
    for name, sigma in zip(names, (0.1, 0.2), strict=True):
        logged(f"runs/{name}/1", [1, 2 + sigma], "Cost$1$-v0", sigma=sigma)
        logged(f"runs/{name}/2", [4], sigma=sigma)
    status, out, _ = cli(f"compare runs {LOGGED} --out c.svg")
    texts = {each.text for each in ElementTree.parse("c.svg").iter()}
    assert (status, r"_<b>&\x1b[2J" in out) == (0, True)
    assert {
        names[0],
        r"_<b>&\x1b[2J",
        "Cost$1$-v0",
        "too few runs for an interval",
        "Normalised, over 2 tasks",
    } <= texts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("empty", "holds no run"),
        ("a --out c.txt", ".png"),
        ("a --metric episode_retrun", "did you mean 'episode_return'"),
        (f"a {LOGGED} --episodes 5", "does not go with --episodes"),
        ("a --label x --label y", "one --label for each"),
        ("a --scale Cartpole 0 1", "did you mean 'CartPole-v1'"),
        ("a --scale CartPole-v1 1 1", "LOW below HIGH"),
        ("a --scale CartPole-v1 0 inf", "finite"),
        ("a --score win_rate --episodes 1", "needs a game"),
        ("a --score success_rate --episodes 1", "is_success"),
        ("a --env Acrobot-v1", "another environment"),
        ("a --episodes 0", "--episodes"),
    ],
)
def test_bad_input_is_refused(cli, logged, line, message):
    logged("a", [1])
    Path("empty").mkdir()
    assert message in refusal(cli(f"compare {line}"))

import csv
import importlib
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import fastrl
from fastrl._base.threads import core_count
from fastrl.algorithms.catalog import REGISTERED
from fastrl.cli.train import train
from fastrl.cli.tune import tune
from fastrl.tuning.trials import Result
from fastrl.tuning.verdict import summary, verdict
from tests.cli.support import TINY, refusal

pytest.importorskip("optuna")

DIAL = "--import tests.tasks.dials tune dial Payout-v0 --total-steps 8 --eval-episodes 1 --config space.toml --jobs 1"
DIAL += " --trial-seeds 2 --check-seeds 0 --out study"
RANGE = "dial = { low = 0, high = 1 }"
side_by_side = pytest.mark.skipif(core_count() < 2 or os.name != "posix", reason="needs two cores and signals")


def search(*lines):
    Path("space.toml").write_text("\n".join(["[search]", "built_in = false", *lines]))


@pytest.fixture(autouse=True)
def _dials(cli):
    with mock.patch.dict(REGISTERED), mock.patch.dict(train.commands), mock.patch.dict(tune.commands):
        REGISTERED["dial"] = importlib.import_module("tests.tasks.dials").Dial
        search(RANGE)
        yield


def rows(file="study/trials.csv"):
    with open(file, newline="") as stream:
        return list(csv.DictReader(stream))


def timeless(table):
    return [row | {"seconds": None} for row in table]


def test_a_study_homes_in_prunes_and_confirms_its_winner(cli):
    status, out, _ = cli(f"{DIAL} --trials 24 --check-seeds 4")
    trials = rows()
    assert (status, len(trials), trials[0]["dial"]) == (0, 24, "0.0")
    assert float(trials[0]["score"]) == pytest.approx(-0.7 + 0.5e-4)  # The mean over both seeds.
    misses = sorted(abs(float(row["dial"]) - 0.7) for row in trials[12:])
    assert misses[9] < 0.2  # Ten of twelve, where random draws would have five.
    pruned = [row for row in trials if row["state"] == "pruned"]
    assert {(row["steps"], row["score"]) for row in pruned} == {("2", "")}
    winner = max((row for row in trials if row["score"]), key=lambda row: float(row["score"]))
    assert tomllib.loads(Path("study/best.toml").read_text())["settings"]["dial"] == float(winner["dial"])
    checked = {(row["trial"], row["seed"]) for row in rows("study/check.csv")}
    assert checked == {(trial, str(seed)) for trial in ("0", winner["trial"]) for seed in range(1500, 1504)}
    assert "The winner is better" in out
    cli(f"{DIAL} --trials {int(pruned[0]['trial']) + 1} --no-prune --out whole")
    assert {row["state"] for row in rows("whole/trials.csv")} == {"complete"}


def test_a_lucky_winner_is_found_out(cli):
    assert "The winner is worse" in cli(f"{DIAL} --trials 3 --check-seeds 4 --fate lucky")[1]


def test_the_untuned_settings_may_win(cli):
    assert "No trial beat the untuned settings" in cli(f"{DIAL} --trials 3 --metric eval_success_rate")[1]
    assert rows()[0]["score"] == "1.0"


def test_verdicts():
    def runs(*scores):
        return [Result("failed") if score is None else Result("complete", [score]) for score in scores]

    assert "may be luck" in verdict(runs(4, 5, 6), runs(1, 2, 3))  # Three runs prove nothing.
    assert "no better" in verdict(runs(1, 1, 1, 1, 1), runs(1, 1, 1, 1, 1))
    assert "no better" in verdict(runs(9, 9, None, None, None), runs(1, 2, 3, 4, 5))
    assert summary(runs(9, None)) == "9.0, without 1 of 2 runs that failed"


def test_best_toml_repeats_the_winning_run(cli):
    search("sigma = { low = 0.05, high = 1 }", "learning_rate = { low = 0.01, high = 1, log = true }")
    task = f"""es CartPole-v1 {TINY} --total-steps 1500 --threads 1 --env-kwargs {{"max_episode_steps":60}}"""
    flags = "--config space.toml --trials 4 --trial-seeds 1 --check-seeds 0 --jobs 1 --eval-every 1500"
    _, out, err = cli(f"tune {task} {flags} --out study")
    assert "eval_every goes into best.toml" in err
    winner = max(rows(), key=lambda row: float(row["score"]))
    assert winner["trial"] != "0"
    command = out.partition("train with: fastrl ")[2]
    assert cli(f"{command} --seed 1000 --out again")[0] == 0
    with fastrl.load("again") as agent:
        assert (agent.sigma, agent.steps) == (float(winner["sigma"]), int(winner["steps"]))
        assert agent.history[-1]["eval_return"] == float(winner["score"])


def test_failed_trials_are_recorded_and_reported(cli):
    search("dial = [0.5, 0.7]", 'fate = ["=fine", "diverge", "invalid", "raise"]')
    status, out, err = cli(f"{DIAL} --trials 9 --quiet")
    assert (status, "3 complete, 0 pruned, 6 failed" in out, err.count("Traceback")) == (0, True, 1)
    errors = {row["fate"]: row["error"].partition(":")[0] for row in rows()[1:]}
    assert errors == {"'=fine": "", "diverge": "NonFiniteError", "invalid": "ValueError", "raise": "KeyError"}
    assert "failed: ValueError: these do not go together" in err


def test_it_is_an_error_if_all_fail_and_the_folder_can_be_used_again(cli):
    status, _, err = cli(f"{DIAL} --trials 2 --fate diverge")
    assert (status, "error: every trial failed" in err, Path("study/best.toml").exists()) == (1, True, False)
    assert cli(f"{DIAL} --trials 2")[0] == 0


def test_an_extended_study_is_the_one_that_would_have_run_unbroken(cli):
    cli(f"{DIAL} --trials 9")
    first = rows()
    assert "9 are finished" in cli(f"{DIAL} --trials 11 --threads 1")[2]
    cli(f"{DIAL} --trials 11 --out unbroken")
    assert (rows()[:9], timeless(rows())) == (first, timeless(rows("unbroken/trials.csv")))


def test_another_task_or_a_damaged_study_is_refused_and_left_alone(cli):
    cli(f"{DIAL} --trials 2")
    file = Path("study/study.json")
    stored = file.read_text()
    for flags in ("--total-steps 10", "--seed 1", "--trial-seeds 3", '--env-kwargs {"reward":1}'):
        assert "holds another study" in refusal(cli(f"{DIAL} --trials 3 {flags}"))
    search("dial = { low = 0, high = 2 }")
    assert "the search of dial was 0.0 to 1.0 and is now 0.0 to 2.0" in refusal(cli(f"{DIAL} --trials 3"))
    assert file.read_text() == stored
    search(RANGE)
    for damaged, message in (
        (stored[:-9], "cannot read"),
        ("[]", "cannot read"),
        (json.dumps(json.loads(stored) | {"format_version": 2}), "upgrade fastrl"),
        (stored.replace('"draws": {"dial": ', '"draws": {"dial": -'), "outside the search space"),
    ):
        file.write_text(damaged)
        assert message in refusal(cli(f"{DIAL} --trials 3"))


def test_a_study_of_format_1_goes_on(cli):
    Path("study").mkdir()
    stored = json.loads((Path(__file__).parent / "fixtures/study-format1.json").read_text())
    del stored["task"]["survival_bonus"]  # As if it were a later release's.
    Path("study/study.json").write_text(json.dumps(stored))
    assert "survival_bonus" in refusal(cli(f"{DIAL} --trials 3 --survival-bonus 1"))
    assert "2 are finished" in cli(f"{DIAL} --trials 3")[2]
    assert [row["state"] for row in rows()] == ["complete"] * 3


def test_mistakes_are_refused_before_any_work(cli, monkeypatch):
    for line, message in (
        (DIAL.replace("Payout-v0", "Payot-v0"), "Payot"),
        (f"{DIAL} --dial 1", "nothing is left to search"),
        (f"{DIAL} --metric eval_retrun", "did you mean 'eval_return'"),
        (f"{DIAL} --eval-episodes 0", "eval_episodes"),
        (f"{DIAL} --out space.toml", "is a file"),
        (f"{DIAL} --out .", "holds no study"),
    ):
        assert message in refusal(cli(line))
    for text, message in (("dial = 1\n[search]\ndial = [1, 2]", "keep one"), ("search = 1", "must be a table")):
        Path("space.toml").write_text(text)
        assert message in refusal(cli(DIAL))
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "the tune extra: pip install" in refusal(cli(DIAL))
    assert os.listdir() == ["space.toml"]


def test_train_says_that_it_does_not_search(cli):
    assert "[search] table does nothing" in cli("train dial Payout-v0 --total-steps 2 --config space.toml")[2]


@side_by_side
def test_a_killed_study_goes_on(cli):
    Path("hold").touch()  # Every trial but the untuned one waits for it to go.
    command = [sys.executable, "-m", "fastrl", *f"{DIAL} --trials 5 --jobs 2".split()]
    with subprocess.Popen(command) as process:
        try:
            while len(list(Path().glob("held-*"))) < 2:
                assert process.poll() is None
                time.sleep(0.02)
            assert "another run is writing" in refusal(cli(f"{DIAL} --trials 5"))
        finally:
            process.kill()
            Path("hold").unlink()
    before = rows()
    assert [row["state"] for row in before] == ["complete", "unfinished", "unfinished"]
    status, _, err = cli(f"{DIAL} --trials 5")
    assert (status, "trial 0:" in err, [row["state"] for row in rows()]) == (0, False, ["complete"] * 5)
    assert [row["dial"] for row in rows()[:3]] == [row["dial"] for row in before]


@side_by_side
def test_a_trial_whose_process_dies_gets_one_more_try(cli):
    search('fate = ["", "die"]')
    status, _, err = cli(f"{DIAL} --trials 2 --jobs 2")
    assert (status, err.count("it starts again")) == (0, 1)
    assert [row["error"] for row in rows()] == ["", "its process ended with exit code -9"]

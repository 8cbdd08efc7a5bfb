import json
import os
import statistics

import pytest

import fastrl
from fastrl.runs.seed_folders import check_seeds
from tests.cli.support import TINY, refusal
from tests.training.support import assert_same_run

TRAIN = f"train es Pendulum-v1 {TINY} --total-steps 3200 --eval-episodes 2"


def test_each_seed_is_the_run_that_it_would_be_alone(cli):
    status, out, _ = cli(f"{TRAIN} --seeds 2,10 --out both")
    cli(f"{TRAIN} --seed 10 --out alone")
    assert_same_run(fastrl.load("both/seed-10"), fastrl.load("alone"))
    means = [fastrl.evaluate(fastrl.load_policy(f"both/seed-{n}"), "Pendulum-v1", episodes=2).mean for n in (2, 10)]
    assert status == 0
    assert f"across 2 seeds: return {statistics.mean(means):.1f} +- {statistics.stdev(means):.1f}," in out
    scores = json.loads(cli("eval both --episodes 2 --json")[1])
    assert {seed: each["mean"] for seed, each in scores["seeds"].items()} == {"2": means[0], "10": means[1]}

    cli("train --config both --jobs 1 --out again")
    assert_same_run(fastrl.load("again/seed-2"), fastrl.load("both/seed-2"))
    assert "not empty" in refusal(cli(f"{TRAIN} --seeds 3,4 --out both"))
    assert "choose one, such as" in refusal(cli("video both"))


def test_resume_also_runs_the_seeds_that_had_not_begun(cli, monkeypatch):
    iteration = fastrl.ES.iterate

    def interrupted(agent, run):
        if (agent.settings.seed, agent.updates) == (1, 1):
            raise KeyboardInterrupt
        return iteration(agent, run)

    with monkeypatch.context() as patch:
        patch.setattr(fastrl.ES, "iterate", interrupted)
        status, _, err = cli(f"{TRAIN} --seeds 0-2 --jobs 1 --out cut")
    assert (status, "fastrl resume cut\n" in err, os.path.exists("cut/seed-2")) == (130, True, False)
    assert cli("resume cut --total-steps 4800")[0] == 0
    cli(f"{TRAIN} --total-steps 4800 --seeds 0-2 --jobs 1 --out whole")
    for seed in range(3):
        assert_same_run(fastrl.load(f"cut/seed-{seed}"), fastrl.load(f"whole/seed-{seed}"))
    cli("resume cut/seed-0 --total-steps 6400")
    cli("resume cut --jobs 1")
    assert [fastrl.load(f"cut/seed-{seed}").settings.total_steps for seed in range(3)] == [6400, 4800, 4800]


def test_ways_to_write_seeds():
    assert check_seeds("seeds", "[7, 0-2]") == check_seeds("seeds", [7, 0, 1, 2]) == (7, 0, 1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 5", "such as 0,1,2"),
        ("--seeds 4-2", "such as 0,1,2"),
        ("--seeds 0-2,1", "seed 1 twice"),
        ("--seeds 0-9999999999999999999", "limit of 1,000"),
        ("--seeds 0,1 --seed 2", "either"),
        ("--seeds 0,1 --population 3", "even"),
        ("--seeds 0,1 --threads 0", "threads"),
        ("--seeds 0,1 --jobs 0", "--jobs"),
        ("--jobs 2", "give --seeds too"),
        ("--eval-every 10 --eval-episodes 0", "eval_episodes"),
    ],
)
def test_bad_seeds_leave_nothing(cli, flags, message):
    assert message in refusal(cli(f"{TRAIN} {flags}"))
    assert os.listdir() == []

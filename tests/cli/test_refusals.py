"""A command that is refused changes no file."""

from pathlib import Path

import pytest

import fastrl
from fastrl.runs.lock import holding
from tests.cli.support import TINY, refusal

TRAIN = f"train es Pendulum-v1 {TINY} --total-steps 3200 --eval-episodes 0"
SEEDS = "--seeds 0-1 --jobs 1 --out run"


def contents():
    return {file: file.read_bytes() for file in Path().rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("line", ["resume run --total-steps 9600", f"{TRAIN} --out run"])
def test_while_the_seeds_are_training(cli, monkeypatch, line):
    learn = fastrl.ES.learn
    results = []

    def with_a_second_command(agent, **arguments):
        if agent.settings.seed == 1 and not results:  # Between two seeds, when neither's folder is held.
            before = contents()
            results.append(None)
            results[:] = [cli(line)[::2], contents() == before]
        return learn(agent, **arguments)

    monkeypatch.setattr(fastrl.ES, "learn", with_a_second_command)
    assert cli(f"{TRAIN} {SEEDS} --quiet")[0] == 0
    assert results == [(2, f"error: another run is writing to {Path.cwd() / 'run'}\n"), True]


def test_while_one_seed_is_resumed_alone(cli):
    cli(f"{TRAIN} {SEEDS}")
    before = contents()
    with holding(Path("run/seed-1")):
        assert "another run is writing" in refusal(cli("resume run --total-steps 9600"))
    assert contents() == before


@pytest.mark.parametrize("flags", ['--total-steps 9600 --env-kwargs {"g":1}', "--total-steps 100", "--threads 0"])
@pytest.mark.parametrize("several", [True, False])
def test_a_resume_that_every_seed_refuses(cli, flags, several):
    cli(f"{TRAIN} {SEEDS if several else '--out run'}")
    with open("run/config.toml", "a") as config:
        config.write("# A note of my own.\n")
    before = contents()
    assert cli(f"resume run {flags} {'--jobs 1' * several}")[0] == 2
    assert contents() == before


def test_seeds_that_all_refuse_to_begin_leave_the_folder_free(cli):
    status, _, err = cli(f"train ppo CartPole-v1 {SEEDS} --learning-rate linear:0.1,0,0.01")
    assert (status, "is 0 by step" in err, contents()) == (2, True, {})
    assert cli(f"{TRAIN} {SEEDS}")[0] == 0

import os
from pathlib import Path

import gymnasium
import pytest

import fastrl
from tests.cli.support import TINY

TRAIN = f"{TINY} --total-steps 1 --eval-episodes 1"


def test_a_tilde_that_no_shell_expanded(cli, tmp_path_factory, monkeypatch):
    pytest.importorskip("matplotlib")
    home = tmp_path_factory.mktemp("home")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    for line in [
        f"train es CartPole-v1 {TRAIN} --out=~/a",
        "train --config=~/a --initial-policy ~/a --out ~/b",
        "resume ~/a --out ~/c",
        "eval ~/a --episodes 1",
        "record ~/a --episodes 1 --out ~/d.h5",
        "plot ~/a --out ~/e.png",
    ]:
        assert cli(line)[0] == 0, line
    assert (sorted(file.name for file in home.glob("[!.]*")), os.listdir()) == (["a", "b", "c", "d.h5", "e.png"], [])
    assert "exists" in cli("record ~/a --out ~/d.h5")[2]


@pytest.fixture
def wanderer(tmp_path_factory, monkeypatch):
    """Registers an environment that moves to its simulator's folder as it is made, and gives that folder."""
    elsewhere = tmp_path_factory.mktemp("simulator")

    def make():
        os.chdir(elsewhere)
        return gymnasium.make("CartPole-v1").unwrapped

    spec = gymnasium.envs.registration.EnvSpec("Wanderer-v0", make, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return elsewhere


@pytest.mark.parametrize(
    ("flags", "folder"),
    [("--out run", "run"), ("", "runs/es-Wanderer-v0-1"), ("--out run --seeds 0,1 --jobs 1", "run/seed-1")],
)
def test_an_environment_may_change_the_working_folder(cli, tmp_path, wanderer, flags, folder):
    cli(f"train es CartPole-v1 {TRAIN} --out first")
    status, out, _ = cli(f"train es Wanderer-v0 {TRAIN} --initial-policy first {flags}")
    assert (status, f"saved {Path(folder, 'checkpoint.h5')} after" in out) == (0, True)
    assert fastrl.load(tmp_path / folder).settings.initial_policy == "first"
    assert not os.listdir(wanderer)


def test_demonstrations_are_found_from_where_the_agent_was_made(cli, wanderer):
    fastrl.Demonstrations([[0.0] * 4], [1]).save("demo.h5")
    with fastrl.GAIL("Wanderer-v0", demonstrations="demo.h5") as agent:
        assert (Path.cwd(), agent.settings.demonstrations) == (wanderer, "demo.h5")


def test_a_refusal_does_not_take_the_empty_working_folder_with_it(cli, tmp_path):
    assert cli("train es CartPole-v1 --population 3")[0] == 2
    assert os.listdir(tmp_path) == []

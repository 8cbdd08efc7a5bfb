import errno
import os
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.storage.demonstrations import files
from tests.training.support import iterate, small_es


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder. The working folder is another empty one."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


def a_policy():
    return fastrl.Policy(spaces.Discrete(2), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("make", "load"),
    [
        (small_es, fastrl.load),
        (a_policy, fastrl.load_policy),
        (lambda: fastrl.Demonstrations(np.ones(3), np.ones(3)), fastrl.load_demonstrations),
        (lambda: fastrl.ReplayBuffer(4, {"x": ((), np.float32)}), fastrl.ReplayBuffer.load),
    ],
    ids=["agent", "policy", "demonstrations", "buffer"],
)
@pytest.mark.parametrize("kind", [str, Path, os.fsencode])
def test_a_tilde_is_the_home_folder(home, make, load, kind):
    saved = make()
    saved.save(kind("~/a.h5"))
    assert type(load(kind("~/a.h5"))) is type(saved)
    assert (os.listdir(home), os.listdir()) == (["a.h5"], [])


def test_a_tilde_in_a_run_folder_a_setting_and_other_projects_files(home):
    agent = iterate(small_es(), 1, out="~/run")
    np.testing.assert_equal(small_es(initial_policy="~/run").policy.weights, agent.policy.weights)
    files.hgail(home / "demo")
    files.hgail_parameters(home / "itr_1.npz")
    assert fastrl.load_demonstrations("~/demo").lengths.tolist() == [3, 5, 2]
    assert "critic" in fastrl.load_hgail_parameters("~/itr_1.npz")
    assert not os.listdir()


@pytest.mark.parametrize("name", ["~draft of mine.h5", "./~/a.h5", "学" * 80 + ".h5", "a" * 255])
def test_odd_names_mean_themselves(home, name):
    a_policy().save(name)
    assert isinstance(fastrl.load_policy(name), fastrl.Policy)
    assert Path.cwd().joinpath(name).is_file()


def test_a_run_folder_stays_put_when_the_working_folder_changes(home):
    work = Path.cwd()
    agent = small_es(checkpoint_every=1, eval_every=1, eval_episodes=1)
    agent.learn(600, out="run", callback=lambda *_: os.chdir(home))
    assert len(agent.history) > 1
    assert fastrl.load(work / "run").steps == agent.steps
    assert len((work / "run" / "metrics.csv").read_text().splitlines()) == len(agent.history) + 1
    assert not os.listdir(home)


@pytest.mark.parametrize("path", [1, None, ["a.h5"]])
def test_what_is_no_path_is_named(path):
    for call in (a_policy().save, fastrl.load, fastrl.load_policy, fastrl.load_demonstrations):
        with pytest.raises(TypeError, match="path must name a file or a folder"):
            call(path)


def test_a_file_system_without_permissions_takes_a_second_save(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    (tmp_path / "a.h5").write_text("old")
    a_policy().save(tmp_path / "a.h5")
    assert isinstance(fastrl.load_policy(tmp_path / "a.h5"), fastrl.Policy)

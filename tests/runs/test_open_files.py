"""Windows neither replaces nor deletes a file that is open, and a spreadsheet keeps others from writing to one."""

import builtins
import errno
import os
from pathlib import Path

import pytest

import fastrl
from fastrl._base import atomic
from fastrl.runs.metrics_file import read_metrics
from tests.training.support import small_es


@pytest.fixture
def held(monkeypatch):
    """The names of the files that another program has open. No time passes while we wait for them."""
    names = set()

    def guarded(function, target):
        def call(*arguments, **keywords):
            if Path(str(target(*arguments))).name in names:
                raise PermissionError(errno.EACCES, "Access is denied", str(arguments[0]))
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(os, "replace", guarded(os.replace, lambda _, new: new))
    monkeypatch.setattr(os, "unlink", guarded(os.unlink, lambda file: file))
    monkeypatch.setattr(builtins, "open", guarded(open, lambda file, mode="r", *_: file if "a" in mode else ""))
    monkeypatch.setattr(atomic, "_SECONDS_BETWEEN_TRIES", (0, 0))
    return names


def test_saving_waits_for_a_reader(held, tmp_path, monkeypatch):
    held.add("a.h5")
    monkeypatch.setattr(atomic.time, "sleep", lambda _: held.clear())
    small_es(seed=3).save(tmp_path / "a.h5")
    assert fastrl.load(tmp_path / "a.h5").settings.seed == 3


def test_a_file_that_stays_open_is_named_and_stays_whole(held, tmp_path):
    (tmp_path / "a.h5").write_text("old")
    held.add("a.h5")
    with pytest.raises(PermissionError, match=r"another program have it open.*a\.h5"):
        small_es().save(tmp_path / "a.h5")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["metrics.csv", "best.h5", "checkpoint.h5"])
def test_a_run_outlasts_an_open_file_and_catches_up(held, tmp_path, name):
    def hold_until_the_fourth(_, metrics):
        held.add(name) if metrics["iteration"] < 4 else held.clear()
        return metrics["iteration"] < 4

    agent = small_es(eval_every=1, eval_episodes=2, checkpoint_seconds=0)
    with pytest.warns(UserWarning, match=f"cannot write .*{name}; the run goes on") as caught:
        agent.learn(out=tmp_path, callback=hold_until_the_fourth)
    assert len(caught) == 1
    assert fastrl.load(tmp_path).steps == agent.steps
    assert fastrl.load_policy(tmp_path / "best.h5").weights.tolist() == agent.best_policy.weights.tolist()
    assert read_metrics(tmp_path / "metrics.csv", ["iteration"])[0]["iteration"].tolist() == [1, 2, 3, 4]


def test_the_last_checkpoint_goes_beside_one_that_stays_open(held, tmp_path):
    agent = small_es()
    with pytest.raises(PermissionError, match=r"the run is saved as .*step-\d+\.h5"):
        agent.learn(1, out=tmp_path, callback=lambda *_: held.add("checkpoint.h5"))
    assert fastrl.load(tmp_path / "checkpoints" / f"step-{agent.steps}.h5").steps == agent.steps > 0


def test_pruning_passes_over_an_open_checkpoint(held, tmp_path):
    agent = small_es(checkpoint_every=1, keep_checkpoints=1).learn(1, out=tmp_path)
    held.add(first := f"step-{agent.steps}.h5")
    agent.learn(1, out=tmp_path).learn(1, out=tmp_path)
    assert set(os.listdir(tmp_path / "checkpoints")) == {first, f"step-{agent.steps}.h5"}

import numpy as np
import pytest

from fastrl.runs.metrics_file import CsvLog, read_metrics
from fastrl.storage.history import History
from tests.training.support import small_es


def logged_steps(folder):
    return read_metrics(folder / "metrics.csv", ["steps"])[0]["steps"].tolist()


def test_the_log_catches_up_with_many_rows_and_new_columns(tmp_path):
    history = History()
    log = CsvLog(tmp_path, history)
    history.append({"steps": 1, "banana": -np.inf})
    log.catch_up(history)
    history.extend({"steps": np.array([2, 3]), "banana": np.array([np.nan, 1e-7])})
    log.catch_up(history)
    assert log.file.read_text() == "steps,banana\n1,-inf\n2,\n3,1e-07\n"
    history.extend({"steps": np.arange(4, 10_000), "late": np.ones(9996)})
    log.catch_up(history)
    assert logged_steps(tmp_path) == list(range(1, 10_000))


def test_learning_again_only_adds_to_the_log(tmp_path):
    agent = small_es().learn(1, out=tmp_path)
    with open(tmp_path / "metrics.csv") as still_open:
        agent.learn(1, out=tmp_path).learn(1, out=tmp_path)
        assert len(still_open.readlines()) == 4
    assert logged_steps(tmp_path) == [row["steps"] for row in agent.history]


@pytest.mark.parametrize("change", ["trained elsewhere", "metrics.csv", "config.toml"])
def test_a_change_between_two_calls_is_made_good(change, tmp_path):
    agent = small_es().learn(1, out=tmp_path)
    config = (tmp_path / "config.toml").read_text()
    if change == "trained elsewhere":
        agent.learn(1)
    else:
        (tmp_path / change).write_text("spoiled")
    agent.learn(0, out=tmp_path)
    assert logged_steps(tmp_path) == [row["steps"] for row in agent.history]
    assert (tmp_path / "config.toml").read_text() == config

"""Metrics that a callback or a script adds."""

import numpy as np
import pytest

import fastrl
from fastrl.runs.metrics_file import read_metrics
from tests.runs.test_logs import assert_logged, reader  # noqa: F401
from tests.training.support import iterate, small_es

NAME = 'my/größe, "x"'


def now_and_then(agent, metrics):
    if metrics["iteration"] in (2, 4, 5):
        metrics[NAME] = np.float32([metrics["iteration"]])
    return metrics["iteration"] < 5


def test_they_reach_every_log_also_across_a_resume(reader, cli, tmp_path):  # noqa: F811
    agent = small_es(tensorboard=True, checkpoint_seconds=0)
    agent.learn(out="a", callback=lambda *given: now_and_then(*given) and len(agent.history) < 3)
    agent = fastrl.load("a").learn(out="a", callback=now_and_then)
    agent.log({"solved": True}).learn(0, out="a")
    expected = {NAME: [np.nan, 2, np.nan, 4, 5], "solved": [np.nan] * 4 + [1]}
    np.testing.assert_equal({name: [row[name] for row in agent.history] for name in expected}, expected)
    np.testing.assert_equal(read_metrics(tmp_path / "a/metrics.csv", list(expected))[0], expected)
    assert fastrl.load("a").history == agent.history
    assert_logged(reader("a"), agent.history)
    assert f"{NAME} 5 at" in cli("plot a --metric", NAME)[1]


def test_a_returned_dict_counts_and_the_csv_is_only_appended_to(tmp_path):
    agent = small_es().learn(1, out=tmp_path, callback=lambda *_: {"mine": 1})
    with open(tmp_path / "metrics.csv") as still_open:
        agent.learn(1, out=tmp_path, callback=lambda *_: {"mine": 2})
        assert [line.rpartition(",")[2] for line in still_open] == ["mine\n", "1.0\n", "2.0\n"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (3, 1, "must be text"),
        ("", 1, "printable"),
        ("a\nb", 1, "printable"),
        ("=1+1", 1, "at the start"),
        ("episode_return", 1, "logs 'episode_return' itself"),
        ("mine", "1", "one number"),
        ("mine", None, "one number"),
        ("mine", np.ones(2), r"shape \(2,\)"),
    ],
)
def test_what_cannot_be_logged_is_named(name, value, message):
    agent = small_es("Pendulum-v1")
    with pytest.warns(UserWarning, match=f"is not logged: .*{message}") as caught:
        agent.learn(3200, callback=lambda _, metrics: metrics.update({name: value}))
    assert (len(caught), caught[0].filename) == (1, __file__)
    before = agent.history[:]
    with pytest.raises((TypeError, ValueError), match=message):
        agent.log({"fine": 1, name: value})
    assert agent.history == before


def test_they_need_an_iteration_and_have_a_limit():
    with pytest.raises(ValueError, match="not taken one yet"):
        small_es().log({"mine": 1})
    with pytest.raises(ValueError, match="at most 1,000"):
        iterate(small_es(), 1).log({f"mine{i}": 1 for i in range(1000)})

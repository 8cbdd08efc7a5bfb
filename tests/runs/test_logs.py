import os
import sys
import types

import numpy as np
import pytest

import fastrl
from fastrl.runs import progress
from tests.cli.support import TINY, refusal
from tests.toy_envs import Counter
from tests.training.support import iterate, small_es


@pytest.fixture
def reader(monkeypatch):
    """TensorBoard's own, told to do without TensorFlow."""
    pytest.importorskip("tensorboard")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return lambda folder: EventAccumulator(str(folder)).Reload()


def assert_logged(events, history):
    names = [name for name in history[0] if name != "steps"]
    expected = {n: [(row["steps"], np.float32(row[n])) for row in history if not np.isnan(row[n])] for n in names}
    logged = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert logged == {name: points for name, points in expected.items() if points}


def test_es_logs_to_tensorboard_without_tensorflow(reader, run_python, tmp_path):
    script = "import sys; from fastrl.cli import main; main(sys.argv[1:]); print('tensorflow' in sys.modules)"
    line = f"train es CartPole-v1 {TINY} --total-steps 600 --eval-every 300 --tensorboard --out run"
    assert run_python(script, *line.split()).endswith("False")
    assert_logged(reader(tmp_path / "run"), fastrl.load(tmp_path / "run").history)


def test_a_resumed_run_has_each_step_once(reader, cli, tmp_path):
    agent = iterate(small_es(), 2, out=tmp_path)
    early = (tmp_path / "checkpoint.h5").read_bytes()
    assert cli(f"resume . --tensorboard --total-steps {agent.steps + 600}")[0] == 0
    assert_logged(reader(tmp_path), fastrl.load(tmp_path).history)  # Also the steps before it was switched on.
    (tmp_path / "checkpoint.h5").write_bytes(early)
    cli(f"resume . --tensorboard --total-steps {agent.steps + 1}")
    assert_logged(reader(tmp_path), fastrl.load(tmp_path).history)


def test_users_text_stays_text_in_a_tag(reader, tmp_path):
    key = "größe <b>$x$"

    class Telling(Counter):
        def step(self, action):
            return *super().step(action)[:4], {key: 2.5}

    iterate(small_es(Telling, log_info=[key], tensorboard=True), 1, out=tmp_path)
    assert [each.value for each in reader(tmp_path).Scalars(f"info/{key}")] == [2.5]


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("tensorboard.compat.proto.event_pb2", f"train es CartPole-v1 {TINY} --tensorboard", "tensorboard"),
        ("tensorboard.compat.proto.event_pb2", f"train es CartPole-v1 {TINY} --tensorboard --seeds 0,1", "tensorboard"),
        ("matplotlib", "plot .", "plot"),
        ("imageio_ffmpeg", "video .", "video"),
    ],
)
def test_a_missing_extra_gets_its_install_command(cli, monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    err = refusal(cli(line))
    assert ("pip install" in err, f"{extra} extra" in err, os.listdir()) == (True, True, [])


def show_a_day(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: second)
    monkeypatch.setattr(progress, "time", clock)
    second = 0
    with progress.Progress("title", 0, 86_400) as shown:
        for second in range(20, 86_401, 20):
            score = 0.004 if second == 20 else np.nan
            shown.update({"steps": second, "episode_return": 21.0, "eval_return": score, "steps_per_second": 1})


def test_a_day_of_progress_makes_a_short_plain_log(monkeypatch, capsys):
    show_a_day(monkeypatch)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert lines[2] == "40/86,400 steps, return 21.0, eval 0.004, 1 steps/s, 00:40 so far, 23:59:20 left"
    assert lines[-1] == "86,400/86,400 steps, return 21.0, eval 0.004, 1 steps/s, 24:00:00 so far"
    assert (out, 144 < len(lines) < 200, err.replace("\n", "").isprintable()) == ("", True, True)


def test_a_notebook_gets_one_output_that_changes(monkeypatch, capsys):
    outputs = []

    class Handle:
        def display(self, data, raw):
            outputs.append(data)

        def update(self, data, raw):
            outputs[-1] = data

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(DisplayHandle=Handle))
    show_a_day(monkeypatch)
    last = "title\n86,400/86,400 steps, return 21.0, eval 0.004, 1 steps/s, 24:00:00 so far"
    assert (outputs, capsys.readouterr()) == ([{"text/plain": last}], ("", ""))

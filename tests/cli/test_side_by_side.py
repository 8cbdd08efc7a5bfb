"""Seeds in processes of their own."""

import os
import signal
import subprocess
import sys
import time

import gymnasium
import psutil
import pytest

import fastrl
from fastrl._base.threads import core_count
from fastrl._base.treefile import read_tree
from fastrl.runs.seats import deal_cores
from tests.cli.support import TINY
from tests.training.support import assert_same_run

pytestmark = pytest.mark.skipif(core_count() < 2 or os.name != "posix", reason="needs two cores and signals")
ENDLESS = f"train es Pendulum-v1 {TINY} --total-steps 1e12 --seeds 0-2 --jobs 2 --out run"


class Doomed(gymnasium.Wrapper):
    """The first to find the file `raise` raises, and the first to find `die` kills its process."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        for fate in ("raise", "die"):
            try:
                os.unlink(fate)
            except FileNotFoundError:
                continue
            if fate == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("the simulator broke")
        return self.env.step(action)


if "Doomed-v0" not in gymnasium.registry:
    gymnasium.register("Doomed-v0", lambda: Doomed())


@pytest.mark.parametrize(
    ("machines", "wanted", "needed", "dealt"),
    [([2], 4, 1, (2, 1)), ([16], 3, 1, (3, 5)), ([8], 9, 3, (2, 4)), ([2], 4, 3, (0, 0)), ([6, 2], 3, 1, (3, 2))],
)
def test_seats_fit_the_machines(machines, wanted, needed, dealt):
    assert deal_cores(machines, wanted, needed) == dealt


def test_failing_seeds_cost_the_others_nothing(cli, tmp_path):
    for fate in ("raise", "die"):
        (tmp_path / fate).touch()
    env = "tests.cli.test_side_by_side:Doomed-v0"
    status, out, err = cli(f"train es {env} {TINY} --total-steps 500 --eval-episodes 1 --seeds 0-3 --jobs 2 --out run")
    assert status == 1
    assert "KeyError: 'the simulator broke'" in err
    assert "error: its process ended with exit code -9" in err
    assert "2 of 4 seeds failed" in err
    assert "across 2 seeds" in out
    assert all(line.startswith(("seed ", "across ")) for line in out.splitlines())

    (tmp_path / "run/seed-0/checkpoint.h5").write_text("damaged")
    status, out, err = cli(f"resume run --env {env}")
    assert (status, "1 of 4 seeds failed (0)" in err, "across 3 seeds" in out) == (2, True, True)


def test_a_seed_on_tensorflow_keeps_the_threads_that_it_has_alone(run_python, tmp_path):
    script = "import sys; from fastrl.cli import main; main(sys.argv[1:])"
    line = "train ppo CartPole-v1 --total-steps 2048 --eval-episodes 0 --out run --seeds 0,1 --runner tensorflow"
    run_python(script, *line.split())
    stored = read_tree(tmp_path / "run/seed-1/checkpoint.h5", ["agent"])
    assert stored["settings"]["threads"] is None
    assert stored["parts"]["graph"]["threads"] == core_count()


def logged_rows(seed):
    try:
        with open(f"run/seed-{seed}/metrics.csv") as log:
            return len(log.readlines()) - 1
    except FileNotFoundError:
        return 0


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [("killpg", "SIGINT", 130), ("killpg", "SIGTERM", -15), ("kill", "SIGTERM", -15), ("kill", "SIGKILL", -9)],
)
def test_a_signal_saves_every_running_seed_and_leaves_no_process(cli, send, number, status):
    command = [sys.executable, "-m", "fastrl", *ENDLESS.split()]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as parent:
        try:
            wait_until(lambda: logged_rows(0) > 0 and logged_rows(1) > 0)
            children = psutil.Process(parent.pid).children(recursive=True)
            getattr(os, send)(parent.pid, getattr(signal, number))
            assert parent.wait(120) == status
            wait_until(lambda: not any(map(is_running, children)))
        finally:
            parent.kill()
        err = parent.stderr.read()
    assert "Traceback" not in err
    assert ("continue with: fastrl resume run" in err) == (number == "SIGINT")
    assert not os.path.exists("run/seed-2")
    agents = [fastrl.load(f"run/seed-{seed}") for seed in (0, 1)]
    assert [len(agent.history) for agent in agents] == [logged_rows(0), logged_rows(1)]
    if number == "SIGINT":
        steps = max(agent.steps for agent in agents) + 1
        assert cli(f"resume run --total-steps {steps} --eval-episodes 0")[0] == 0
        cli(f"train es Pendulum-v1 {TINY} --total-steps {steps} --seed 1 --out alone")
        assert_same_run(fastrl.load("run/seed-1"), fastrl.load("alone"))


def test_a_quiet_run_ends_without_a_word_on_stderr(cli):
    status, _, err = cli(f"train es Pendulum-v1 {TINY} --total-steps 1 --seeds 0-2 --jobs 2 --quiet --out run")
    assert (status, err) == (0, "")

"""Environments in worker processes."""

import contextlib
import multiprocessing
import subprocess
import sys

import numpy as np
import psutil
import pytest

import fastrl
from tests.toy_envs import Counter, Faulty

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_workers_give_what_one_process_gives(mode):
    def trace(workers):
        envs = fastrl.make_vec("FrozenLake-v1", 3, workers=workers, autoreset_mode=mode)
        with contextlib.closing(envs):
            results, endings = [envs.reset(seed=1)], 0
            for t in range(30):
                results.append(envs.step(np.arange(t, t + 3) % 4))
                ended = results[-1][2] | results[-1][3]
                endings += ended.sum()
                if mode == "disabled" and ended.any():
                    results.append(envs.reset(options={"reset_mask": ended}))
            assert endings > 2
            envs.set_attr("label", ["a", "b", "c"])
            return [result[:-1] for result in results], sorted(results[-1][-1]), envs.call("get_wrapper_attr", "label")

    np.testing.assert_equal(trace(2), trace(0))


def test_training_does_not_depend_on_workers():
    def weights(workers):
        settings = {"population": 6, "num_envs": 3, "noise_table_size": 100_000}
        with fastrl.ES("CartPole-v1", engine="gymnasium", workers=workers, **settings) as agent:
            return agent.learn(300).policy.weights

    np.testing.assert_array_equal(weights(2), weights(0))


def test_an_exception_arrives_with_its_traceback():
    envs = fastrl.make_vec("tests.toy_envs:Faulty-v0", 2, env_kwargs={"fault": "raise"}, workers=1)
    envs.reset()
    with pytest.raises(fastrl.EnvError, match=r'(?s)toy_envs.py", line \d+, in step.*the gearbox broke'):
        envs.step([0, 0])
    with pytest.raises(fastrl.EnvError, match="closed"):
        envs.reset()


def test_a_failing_factory_is_reported():
    with pytest.raises(fastrl.EnvError, match="ZeroDivisionError"):
        fastrl.ES(lambda: 1 / 0, workers=1)


def test_a_death_is_reported_while_another_worker_hangs():
    envs = fastrl.make_vec(lambda: Faulty("hang"), 2, workers=2)
    envs.set_attr("fault", ["hang", "exit"])
    envs.reset()
    with pytest.raises(fastrl.EnvError, match="worker 1 died with exit code 7"):
        envs.step([0, 0])


def test_dropping_the_envs_stops_their_workers():
    envs = fastrl.make_vec(Counter, 1, workers=4)
    assert envs.reset()[0].tolist() == [[0]]
    del envs


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import fastrl, multiprocessing; envs = fastrl.make_vec('FrozenLake-v1', workers=1);"
        "print(multiprocessing.active_children()[0].pid, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        assert worker.ppid() == parent.pid
        parent.kill()
        assert parent.stdout.read() == b""  # Returns once the worker, which shares the pipe, has ended too.


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import fastrl\nfastrl.make_vec('FrozenLake-v1', workers=1)\n")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "needs `if __name__ == '__main__':`" in result.stderr.splitlines()[-1]

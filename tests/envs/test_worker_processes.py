"""Workers end with their parent, and say where they cannot start."""

import multiprocessing
import subprocess
import sys

import psutil
import pytest

import fastrl

STUCK = """
import ctypes, os, sys, time
import fastrl
from tests.toy_envs import Counter

class Stuck(Counter):
    def step(self, action):
        print(os.getpid(), flush=True)
        ctypes.PyDLL(None).sleep(100)  # Holds the GIL, as many simulators do.

envs = fastrl.make_vec(Stuck, workers=1)
envs.reset()
envs.step([0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="calls the C library's sleep")
def test_a_stuck_worker_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        try:
            parent.communicate(timeout=60)  # Returns once the worker, which shares the pipe, has ended too.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise


def test_workers_inside_a_pool_say_why_not():
    with (
        multiprocessing.get_context("spawn").Pool(1) as pool,
        pytest.raises(ValueError, match=r"multiprocessing\.Pool"),
    ):
        pool.apply(fastrl.make_vec, ("FrozenLake-v1", 2), {"workers": 2})

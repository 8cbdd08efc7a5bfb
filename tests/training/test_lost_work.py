"""Finished iterations outlive whatever stops a run."""

import functools
import os
import signal
import subprocess
import sys
import time

import pytest

import fastrl
from tests.toy_envs import Counter
from tests.training.support import small_ppo


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_the_checkpoint_holds_the_iterations_before_an_error(algorithm, error, tmp_path):
    class Fragile(Counter):
        calls = 0

        def step(self, action):
            self.calls += 1
            if self.calls == 330:
                raise error
            return super().step(action)

    agent = small_ppo(Fragile(), num_envs=1) if algorithm == "PPO" else fastrl.DQN(Fragile(), train_every=32)
    with pytest.raises((error, fastrl.EnvError)):
        agent.learn(1000, out=tmp_path)
    resumed = fastrl.load(tmp_path, env=Counter())
    assert (resumed.steps, len(resumed.history)) == (320, 10)
    assert resumed.learn(32, out=tmp_path).steps == 352


def test_a_failing_reward_source_costs_only_its_own_iteration(tmp_path):
    class Broken(fastrl.rewards.RewardSource):
        calls = 0

        def score(self, steps):
            self.calls += 1
            return steps.rewards if self.calls < 3 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        small_ppo(reward_sources=[Broken()]).learn(1000, out=tmp_path)
    assert fastrl.load(tmp_path, reward_sources=[Broken()]).steps == 128


STUCK = """
import pathlib, sys, time
import fastrl
from tests.toy_envs import Counter

class Stuck(Counter):
    def step(self, action):
        pathlib.Path("stuck").touch()
        time.sleep(600)

if __name__ == "__main__":
    fastrl.DQN(Stuck, workers=int(sys.argv[1])).learn(out="run")
"""


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGINT, 1)])
def test_a_second_signal_ends_a_stuck_run(number, workers, tmp_path):
    (tmp_path / "script.py").write_text(STUCK)
    command = [sys.executable, "script.py", str(workers)]
    heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # Background jobs ignore them.
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=heed_interrupts) as process:
        try:
            while not (tmp_path / "stuck").exists():
                assert process.poll() is None
                time.sleep(0.05)
            for _ in range(2):
                os.kill(process.pid, number)
                time.sleep(0.3)
            assert process.wait(60) == -number
        finally:
            process.kill()
    assert fastrl.load(tmp_path / "run", env=Counter).steps == 0

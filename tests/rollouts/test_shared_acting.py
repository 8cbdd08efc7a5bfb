import numpy as np
import pytest

import fastrl
from fastrl.rollouts import acting

NOISY = {"action_noise": "ou", "param_noise": True}


@pytest.mark.parametrize(("name", "settings"), [("PPO", {"recurrent": "gru"}), ("DDPG", NOISY)])
def test_threads_change_nothing(name, settings, monkeypatch):
    counts = []
    run_on_threads = acting.run_on_threads
    monkeypatch.setattr(acting, "worthwhile_threads", lambda threads, jobs, _: min(threads, jobs))
    monkeypatch.setattr(acting, "run_on_threads", lambda job, count: counts.append(count) or run_on_threads(job, count))

    def results(threads):
        agent = getattr(fastrl, name)("Pendulum-v1", engine="gymnasium", num_envs=5, threads=threads, **settings)
        behaviour = agent.explorer.behaviour() if name == "DDPG" else None
        batch, _ = agent.run.envs.collect(agent.run.actor, 6, behaviour)
        options = {"episodes": 5, "max_episode_steps": 6, "engine": "gymnasium", "deterministic": name == "DDPG"}
        return *batch, fastrl.evaluate(agent.policy, "Pendulum-v1", threads=threads, **options).returns

    for alone, shared in zip(results(1), results(2), strict=True):
        np.testing.assert_array_equal(alone, shared)
    assert counts == [2] * 12

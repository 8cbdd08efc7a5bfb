import fastrl
from fastrl.algorithms.on_policy.learner import Learner
from tests.arrays.support import run_page


def test_the_page_runs(monkeypatch, tmp_path, eager):
    def one_small_iteration(agent, steps):
        collect = type(agent._engine).collect
        monkeypatch.setattr(agent._engine, "collect", lambda actors, _: collect(agent._engine, actors, 1), False)
        agent.history.append({"steps": 0} | agent._iterate())
        return agent

    monkeypatch.setattr(Learner, "minibatches", lambda _, table, done: table.in_order())
    monkeypatch.chdir(tmp_path)
    for algorithm in (fastrl.PPO, fastrl.Diverse):
        monkeypatch.setattr(algorithm, "learn", one_small_iteration)
    run_page("rewards.md")
    assert fastrl.load_policy("policy-2.h5").act([0, 0]).shape == (2,)

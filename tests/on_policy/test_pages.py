import fastrl
from tests.arrays.support import run_page


def test_the_page_on_policies_runs():
    assert "policy.query" in run_page("policies.md")


def test_the_page_on_the_algorithms_runs(monkeypatch):
    monkeypatch.setattr(fastrl.NPO, "learn", lambda agent, steps: agent.history.append({"mean_kl": 0}) or agent)
    assert "policy_for" in run_page("on-policy.md")

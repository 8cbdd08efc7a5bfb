import numpy as np
import pytest

from fastrl.training import policy_gradient
from tests.product.agents import tiny
from tests.training.support import iterate, small_ppo
from tests.updates.support import run_eagerly


def test_a_target_that_is_never_passed_changes_no_bit():
    plain, limited = iterate(small_ppo(), 3), iterate(small_ppo(target_kl=1e9), 3)
    np.testing.assert_equal(limited.state_dict()["learner"], plain.state_dict()["learner"])
    assert limited.policy.weights.tolist() == plain.policy.weights.tolist()
    assert (limited.history[-1]["epochs_done"], limited.history[-1]["approx_kl"]) == (2, plain.history[-1]["approx_kl"])
    assert "epochs_done" not in plain.history[-1]


def test_it_stops_before_the_first_minibatch_that_is_over(monkeypatch):
    def trained(**changes):
        return iterate(small_ppo(learning_rate=0.01, epochs=8).set(**changes), 1)

    seen = []
    means_of = policy_gradient.means_of
    monkeypatch.setattr(policy_gradient, "means_of", lambda outputs: seen.append(outputs) or means_of(outputs))
    trained()
    kls = seen[0]["approx_kl"]
    records = [steps for steps in range(1, 16) if kls[:steps].max() < 0.99 * kls[steps]]
    assert {steps % 2 for steps in records if steps > 1} == {0, 1}  # Between two epochs, and within one.
    whole = policy_gradient.PolicyAdam.minibatches
    for steps in records:
        agent = trained(target_kl=0.99 * float(kls[steps]))
        assert (agent.updates, agent.history[0]["epochs_done"]) == (steps, steps / 2)
        with monkeypatch.context() as patch:
            patch.setattr(policy_gradient.PolicyAdam, "minibatches", lambda *of, n=steps: whole(*of).part(0, n, 16))
            assert agent.policy.weights.tolist() == trained().policy.weights.tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("npo", {"optimizer": "adam", "loss": "vanilla", "lbfgs_iterations": 10}),
        ("ppo", {"relearn_phases": 1, "relearn_start": 0}),
        ("tenpo", {}),
        ("diverse", {}),
        ("gail", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:lbfgs_iterations")
def test_every_user_of_the_learner_has_it(name, settings, monkeypatch):
    run_eagerly(monkeypatch)
    agent = iterate(tiny(name, epochs=3, learning_rate=0.05, target_kl=1e-7, **settings), 1)
    assert 0 < agent.history[0]["epochs_done"] <= 1

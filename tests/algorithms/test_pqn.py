import types

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.pqn import PQNLoss, lambda_returns
from fastrl.training.baselines import Values
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import AdamStep, DescentScalars, adam_scalars
from tests.tasks.off_policy import Masked
from tests.tasks.perception import catch, recall
from tests.toy_envs import Counter, Match
from tests.training.support import assert_same_run, iterate
from tests.updates import support

# Tests share these shapes, and so their compiled updates.
SMALL = {"preset": False, "hidden": (16,), "num_envs": 4, "rollout_steps": 16, "batch_size": 32, "epochs": 4}
SMALL |= {"learning_rate": "linear:0.03,0.001"}
MODEL = support.MODELS["gru"]


def small(env="CartPole-v1", **settings):
    return fastrl.PQN(env, **SMALL | settings)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [([0, 0], [0, 0], [3.5, 6]), ([0, 0], [0, 1], [3.5, 6]), ([0, 1], [0, 0], [2.5, 2]), ([0, 0], [1, 0], [3, 6])],
)
def test_the_targets_by_hand(terminated, truncated, expected):
    batch = types.SimpleNamespace(terminated=np.bool(terminated), truncated=np.bool(truncated), valid=np.ones(2, bool))
    values = Values(np.array([100.0, 4]), np.array([4.0, 8]), {})
    assert lambda_returns(batch, np.array([1.0, 2]), values, 0.5, 0.5).tolist() == expected


def random_problem():
    rng = np.random.default_rng(0)
    flat = support.random_weights(MODEL.size, rng)
    return flat, support.random_table(MODEL, flat, rng)


def test_the_loss_and_its_gradient():
    flat, table = random_problem()

    def reference(weights):
        q = np.take_along_axis(support.outputs(MODEL.spec, weights, table), table.columns["actions"].astype(int), -1)
        return support.mean((q[..., 0] - table.columns["returns"]) ** 2 / 2, table)

    gradient = support.gradient_of(PQNLoss(MODEL.spec), table, flat)
    assert gradient.loss == pytest.approx(reference(flat), rel=1e-5)
    slopes = [(reference(flat + step) - reference(flat - step)) / 2e-5 for step in 1e-5 * np.eye(len(flat))]
    np.testing.assert_allclose(gradient.vector, slopes, atol=1e-5)


@pytest.mark.parametrize("number", [1, 5, 6, 7, 300, 10**6])
def test_a_step_of_radam(number):
    flat, table = random_problem()
    mean, root = np.random.default_rng(1).normal(0, 0.1, (2, len(flat))).astype(np.float32)
    scalars = DescentScalars(adam_scalars(0.5, None), number - 1, None)
    step = AdamStep(PQNLoss(MODEL.spec), rectified=True)
    state, _ = table.scan(support.RUNNER, step, AdamState(flat, mean, root**2), table.whole, scalars)

    gradient = support.gradient_of(step.loss, table, flat).vector.astype(float)
    move = (0.9 * mean + 0.1 * gradient) / (1 - 0.9**number)
    if (length := 1999 - 2 * number * 0.999**number / (1 - 0.999**number)) > 5:
        trust = np.sqrt((length - 4) * (length - 2) * 1999 / (1995 * 1997 * length))
        move *= trust / np.sqrt((0.999 * root**2 + 0.001 * gradient**2) / (1 - 0.999**number))
    np.testing.assert_allclose(flat - state.weights, 0.5 * move, rtol=2e-3, atol=2e-7)


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_only_a_termination_stops_the_bootstrap_and_q_has_the_rewards_units(ending, value):
    class Still(Counter):
        def step(self, action):
            return np.zeros(1, np.float32), *super().step(action)[1:]

    agent = small(lambda: Still(1, ending), gamma=0.5, reward_scale=0.25, epsilon=1).learn(3000)
    np.testing.assert_allclose(agent.q_values([0]), value, atol=0.03)
    assert agent.query([0], "value")["value"] == agent.q_values([0]).max()
    assert agent.history[-1]["q_mean"] == pytest.approx(value, abs=0.03)


def test_forbidden_actions_are_neither_taken_nor_counted_in_a_target():
    class Tempting(Masked):
        """The forbidden action is the best one at the start, so its Q is high everywhere."""

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + 9 * (action == 2), *rest

    agent = small(Tempting, gamma=1, q_lambda=0, epsilon=1)
    weights = agent.policy.weights.copy()
    weights[-1] = 9
    agent = small(Tempting, gamma=1, q_lambda=0, epsilon=1, initial_policy=agent.policy.with_weights(weights))
    agent.learn(3000)
    assert agent.q_values(1, 2) > 3
    np.testing.assert_allclose(agent.q_values(0), [1, 1, 10], atol=0.1)
    assert agent.query(1, "value", mask=[1, 1, 0])["value"] == pytest.approx(1, abs=0.1)


def test_actions_that_do_not_start_at_0():
    agent = small(Match).learn(1500)
    assert agent.policy.act(np.array([-1, 0, 1])).tolist() == [-1, 0, 1]
    np.testing.assert_allclose(agent.q_values(np.array([-1, 1]), np.array([-1, 0])), [1, 0], atol=0.15)


def test_it_learns_from_images(plain_graphs):
    settings = {"convolutions": "4:2:2", "hidden": (32,), "num_envs": 32, "batch_size": 128, "epochs": 2}
    agent = small(catch(), **settings, threads=1, learning_rate="linear:0.02,0.005", gamma=0.9, epsilon=0.5).learn(
        30_000
    )
    assert fastrl.evaluate(agent.policy, catch(), episodes=100).mean > 0.7


def test_with_memory_it_recalls_a_cue_also_through_random_actions():
    agent = small(recall(), recurrent="gru", recurrent_size=4, sequence_length=8, epsilon=1, gamma=1).learn(4000)
    assert fastrl.evaluate(agent.policy, recall(), episodes=20).mean == 1
    state = None
    for observation in [[-1, 0], *[[0, 0]] * 4, [0, 1]]:
        action, state, q = agent.step(observation, state, return_q=True)
    assert (action, q) == (0, pytest.approx(1, abs=0.2))


def test_it_plays_in_the_kernel_and_resumes_exactly(tmp_path):
    agent = iterate(small(total_steps=1000), 3)
    agent.save(tmp_path / "agent.h5")
    assert_same_run(iterate(agent, 2), iterate(fastrl.load(tmp_path / "agent.h5"), 2))
    assert (agent.runner, agent.updates) == ("kernel", 40)
    assert [row["epsilon"] for row in agent.history][::4] == pytest.approx([1, 0.05])


def test_a_loss_term_counts():
    term = fastrl.LossTerm("low", lambda policy, batch: (policy(batch.observations)[:, 0] + 5) ** 2, 100)
    agent = small(loss_terms=[term]).learn(2000)
    assert agent.q_values(np.zeros(4), 0) == pytest.approx(-5, abs=0.3)


def test_other_actions_are_refused():
    with pytest.raises(ValueError, match="PQN needs Discrete actions"):
        fastrl.PQN("Pendulum-v1")

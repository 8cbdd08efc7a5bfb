import types

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.algorithms.td7 import TD7Scalars, TD7Settings, TD7State, TD7Step, lap_loss
from fastrl.graphs.library import tf
from fastrl.networks.embeddings import EmbeddingNetworks, unit_mean_size
from fastrl.networks.spec import NetworkSpec
from fastrl.options import policy_checkpoints
from fastrl.updates.adam import AdamScalars
from tests.algorithms.off_policy import ACTIONS, INPUTS, assert_gradient, nets, random_problem, take_step
from tests.references import embeddings as reference
from tests.training.support import assert_same_run

MODEL = EmbeddingNetworks.like(NetworkSpec(INPUTS, (4,), ACTIONS, "relu"), 3, (4,), (5,))
SCALARS = TD7Scalars(AdamScalars(0.01), AdamScalars(0.02), tau=1.0)
SMALL = {"preset": False, "hidden": (8,), "embedding_size": 6, "batch_size": 16, "learning_starts": 50, "threads": 1}
SHORT = {"max_episode_steps": 30}


def small(**settings):
    return fastrl.TD7("Pendulum-v1", env_kwargs=SHORT, **SMALL | {"target_update_every": 40} | settings)


def problem():
    groups = {"actor": MODEL.actor_specs, "critics": MODEL.critic_specs, "encoders": MODEL.encoder_specs}
    weights, rows, rng = random_problem({name: sum(spec.size for spec in specs) for name, specs in groups.items()})
    weights |= {f"{name}_encoders": rng.normal(0, 0.5, len(weights["encoders"])) for name in ("fixed", "older")}
    weights |= {"target_range": np.array([0.6, 9]), "value_range": np.array([-9.0, 9])}
    return weights, rows | {"rewards": 3 * rows["rewards"], "actor_number": 1, "targets_move": False}


def next_values(weights, rows):
    later = rows["next_observations"]
    action = reference.action(MODEL, weights["actor_target"], weights["older_encoders"], later)
    action = (action + rows["target_noise"]).clip(-1, 1)
    return reference.q(MODEL, weights["critics_target"], weights["older_encoders"], later, action).min(0)


def test_the_worked_values():
    assert_array_equal(unit_mean_size(tf.constant([[1.0, -3.0], [0.0, 0.0]])), [[0.5, -1.5], [0, 0]])
    weights, rows = problem()
    # Two critics that are only their last biases, and the first range of values, which makes each target its reward.
    critics = np.zeros((2, len(weights["critics"]) // 2))
    critics[:, -1] = 2.5, -1
    weights |= {"critics": critics.ravel(), "value_range": np.zeros(2)}
    rows |= {"rewards": np.full_like(rows["rewards"], 2), "weights": np.ones_like(rows["rewards"])}
    _, outputs = take_step(TD7Step(MODEL), TD7State, weights, rows, SCALARS)
    assert_allclose(2 * outputs["value_loss"], 3.125)  # It is logged for each critic.
    assert_allclose(outputs["errors"] ** TD7Settings().priority_alpha, 1.5518, atol=1e-4)
    assert_array_equal(lap_loss(tf.constant([0.5, 3.0])), [0.125, 3])


def test_the_gradients_are_those_of_the_papers_losses():
    weights, rows = problem()
    unlimited = next_values(weights, rows)
    weights["value_range"] = np.sort(unlimited)[[1, -2]]
    changed, outputs = take_step(TD7Step(MODEL), TD7State, weights, rows, SCALARS)
    states, actions, fixed = rows["observations"], rows["actions"], weights["fixed_encoders"]
    targets = rows["rewards"] + rows["discounts"] * unlimited.clip(*weights["value_range"])

    def encoder_loss(flat):
        wanted = reference.embed(MODEL, weights["encoders"], rows["next_observations"])
        return np.mean((reference.embed_pair(MODEL, flat, states, actions) - wanted) ** 2)

    def errors(flat):
        return abs(reference.q(MODEL, flat, fixed, states, actions) - targets)

    def value_loss(flat):
        return np.mean(rows["weights"] * np.where(errors(flat) < 1, errors(flat) ** 2 / 2, errors(flat)).sum(0))

    def policy_loss(flat):
        return -reference.q(
            MODEL, changed["critics"], fixed, states, reference.action(MODEL, flat, fixed, states)
        ).mean()

    assert errors(weights["critics"]).min() < 1 < errors(weights["critics"]).max()
    assert_gradient(changed, weights, "encoders", encoder_loss)
    assert_gradient(changed, weights, "critics", value_loss)
    assert_gradient(changed, weights, "actor", policy_loss)
    assert_allclose(outputs["errors"], errors(weights["critics"]).max(0).clip(1), rtol=1e-5)
    assert_allclose(changed["target_range"], [min(0.6, targets.min()), 9], rtol=1e-5)
    for name in ("actor_target", "critics_target", "fixed_encoders", "older_encoders", "value_range"):
        assert_array_equal(changed[name], weights[name].astype(np.float32))


def test_the_targets_and_the_encoders_move_in_the_right_order_while_the_actor_waits():
    weights, rows = problem()
    rows |= {"actor_number": 0, "targets_move": True}
    changed, _ = take_step(TD7Step(MODEL), TD7State, weights, rows, SCALARS)
    assert_array_equal(changed["actor"], weights["actor"].astype(np.float32))
    assert_array_equal(changed["older_encoders"], weights["fixed_encoders"].astype(np.float32))
    copies = {"fixed_encoders": "encoders", "actor_target": "actor", "critics_target": "critics"}
    for copy, source in (copies | {"value_range": "target_range"}).items():
        assert_array_equal(changed[copy], changed[source])


def test_the_first_250_targets_are_the_rewards():
    agent = small(target_update_every=250, policy_checkpoints=False, runner="kernel").learn(275)
    rewards = agent.replay.buffer.get(np.arange(275))["reward"]
    assert agent.updates == 250
    assert np.isin(nets(agent)["value_range"], rewards).all()
    assert nets(agent.learn(25))["target_range"][0] < rewards.min()


def test_the_policy_and_q_read_the_fixed_encoder(tmp_path):
    agent = small(policy_checkpoints=False).learn(100)
    model, state = agent.learner.step.model, nets(agent)
    assert abs(state["fixed_encoders"] - state["encoders"]).max() > 1e-4
    states = np.random.default_rng(0).normal(size=(9, 3))
    actions = reference.action(model, state["actor"], state["fixed_encoders"], states)
    agent.save(tmp_path / "agent")
    assert_allclose(fastrl.load_policy(tmp_path / "agent").act(states), 2 * actions, atol=1e-5)
    q = reference.q(model, state["critics"], state["fixed_encoders"], states, actions).min(0)
    assert_allclose(agent.q_values(states), q, atol=1e-5)


def test_weights_begin_uniform_by_their_layers_inputs():
    named = fastrl.TD7("Pendulum-v1", **SMALL | {"hidden": (100,), "embedding_size": 50}).policy.named_weights
    for name, inputs in (("encoder/l0", 3), ("encoder/out", 100), ("input/out", 3), ("joint0", 100)):
        for array in (named[f"{name}/w"], named[f"{name}/b"]):
            assert 0.85 < abs(array).max() * inputs**0.5 <= 1


def test_new_steps_get_the_largest_present_priority_once_the_targets_have_moved():
    agent = small(policy_checkpoints=False).learn(50)
    buffer = agent.replay.buffer
    buffer.update_priorities([0], [1e9])
    buffer.update_priorities([0], [1.0])
    assert agent.updates < 40 < agent.learn(25).updates
    priorities = agent.state_dict()["parts"]["replay"]["content"]["priorities"]
    assert priorities["largest"] == priorities["masses"].max()
    priorities = agent.learn(200).state_dict()["parts"]["replay"]["content"]["priorities"]
    assert 1 < priorities["largest"] < 10


class Scripted(gymnasium.Env):
    """Episodes of 4 steps with the given returns."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, returns):
        self.returns = iter(returns)

    def reset(self, *, seed=None, options=None):
        self.left = 4
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.full(3, self.left / 4, np.float32), 0 if self.left else next(self.returns), not self.left, False, {}


@pytest.mark.parametrize("shift", [0, -110])
def test_checkpoints_follow_the_papers_rules(shift):
    """From 12 updates on, an assessment has 3 episodes, and the bar falls from 100 to 90 (or from -10 to -11)."""
    near = 95 if shift == 0 else 99.5
    returns = [999, 50, 100, 99, near, 200, 80, 300, near, 200, 400, 94]
    settings = SMALL | {"learning_starts": 4, "assessment_after": 12, "assessment_episodes": 3}
    agent = fastrl.TD7(Scripted([each + shift for each in returns]), **settings)
    rows = {}

    def note(agent, metrics):
        acting = agent.explorer.exploration(False, agent.steps).actor.weights
        rows[agent.steps] = agent.updates, metrics["checkpoint_return"] - shift, agent.policy.weights, acting

    agent.learn(48, callback=note)
    # Iterations also end at multiples of train_every.
    expected = {8: (4, 50), 12: (8, 100), 16: (12, 100), 25: (12, None), 28: (24, None), 40: (36, near), 48: (44, near)}
    bar = 90 if shift == 0 else 99
    assert {steps: row[:2] for steps, row in rows.items()} == {s: (u, b or bar) for s, (u, b) in expected.items()}
    # The policy is the one that played the last assessment that passed, before the updates that followed it.
    for now, assessed in ((12, 8), (16, 8), (28, 8), (40, 28), (48, 28)):
        assert_array_equal(rows[now][2], rows[assessed][3])
        assert not np.array_equal(rows[now][2], rows[now][3])


def test_an_episode_that_another_policy_began_is_not_assessed():
    run = small(num_envs=2, learning_starts=0).run
    kept = []
    checkpoints = policy_checkpoints.PolicyCheckpoints(run, lambda: kept.append(checkpoints.best_return))

    def step(ages, ended):
        run.steps += 2
        batch = {"episode_steps": ages, "terminated": ended, "truncated": [False] * 2, "valid": [True] * 2}
        batch = {name: np.array([row]) for name, row in (batch | {"episode_returns": [5.0, -1.0]}).items()}
        return checkpoints.observe(types.SimpleNamespace(**batch)), checkpoints.take_updates()

    assert [step([0, 7], [False, True]), step([1, 0], [True, False]), kept] == [(False, 0), (True, 4), [5]]


def test_endless_episodes_get_a_warning(monkeypatch):
    monkeypatch.setattr(policy_checkpoints, "PATIENCE", 5)
    with pytest.warns(UserWarning, match="policy_checkpoints=False"):
        small(learning_starts=10).learn(25)


def test_a_run_resumes_exactly_in_the_middle_of_an_assessment(tmp_path):
    settings = {"num_envs": 2, "assessment_after": 60, "assessment_episodes": 4, "normalize_observations": True}
    agent = small(**settings, total_steps=700).learn(260)
    assert agent.state_dict()["learner"]["assessment"]["owed_steps"] > 0
    agent.save(tmp_path / "agent")
    assert_same_run(fastrl.load(tmp_path / "agent").learn(), agent.learn())
    assert agent.updates > 500


def test_it_goes_on_from_a_policy_of_its_own():
    first = small(policy_checkpoints=False).learn(100)
    second = fastrl.TD7("Pendulum-v1", preset=False, embedding_size=6, initial_policy=first.policy)
    assert_array_equal(second.learner.acting_weights(), first.policy.weights)


def test_an_initial_policy_that_does_not_fit_says_what_would():
    with pytest.raises(ValueError, match=r"needs embedding_size=6 and encoder_hidden=\(8,\)"):
        fastrl.TD7("Pendulum-v1", initial_policy=small().policy)
    with pytest.raises(ValueError, match="must come from TD7"):
        fastrl.TD7("Pendulum-v1", initial_policy=fastrl.TD3("Pendulum-v1").policy)


def test_a_run_that_ends_within_the_default_warm_up_gets_a_warning():
    settings = {name: value for name, value in SMALL.items() if name != "learning_starts"}
    with pytest.warns(UserWarning, match="learning_starts=25,000 is never reached in a run of 100 steps") as caught:
        fastrl.TD7("Pendulum-v1", **settings | {"preset": "plain"}).learn(100).learn(50)
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


def test_a_stored_debt_of_updates_that_no_run_could_pay_is_refused():
    agent = small()
    state = agent.state_dict()
    state["learner"]["assessment"]["owed_steps"] = 10**15
    with pytest.raises(ValueError, match="owed_steps"):
        agent.load_state_dict(state)


def test_a_warm_run_and_its_resume_import_no_tensorflow(run_python, tmp_path):
    small().learn(100)  # Its programs are now on disk.
    script = f"""
        import sys
        import fastrl
        agent = fastrl.TD7("Pendulum-v1", env_kwargs={SHORT}, **{SMALL}).learn(100, out={str(tmp_path / "run")!r})
        print(fastrl.load({str(tmp_path / "run")!r}).learn(50).updates > agent.updates > 0, "tensorflow" in sys.modules)
    """
    assert run_python(script).split() == ["True", "False"]


def test_convolutions_are_refused():
    with pytest.raises(ValueError, match="dense"):
        small(convolutions="nature")

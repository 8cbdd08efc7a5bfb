import functools
import types

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.ddpg import DDPGState
from fastrl.algorithms.td3 import OfflineStep, TD3Settings, TD3Step
from fastrl.algorithms.td7 import TD7State, TD7Step
from fastrl.graphs.library import tf
from fastrl.updates.transitions import Transitions
from tests.algorithms import test_td7
from tests.algorithms.off_policy import ACTIONS, assert_gradient, take_step
from tests.algorithms.test_off_policy_steps import SCALARS, actor_critic_problem
from tests.references import embeddings, off_policy
from tests.toy_envs import Sampler, aim
from tests.training.support import assert_same_run, iterate

# Tests share these shapes, and so their compiled updates.
SMALL = {"preset": False, "offline": True, "hidden": (16,), "batch_size": 32, "gradient_steps": 50, "gamma": 0.5}
SMALL |= {"learning_rate": "linear:0.02,0.001"}
OWN = {"TD3": {"tau": 0.1}, "TD7": {"embedding_size": 4, "target_update_every": 20}}
STATES = np.linspace(-1, 1, 9)[:, None]


@functools.cache
def aimless():
    """Uniform actions on `aim`, whose mean is 2."""
    env = aim()
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(), action_head="uniform:17")
    return fastrl.record_demonstrations(policy, env, episodes=100, deterministic=False)


def small(name, env=None, **settings):
    return getattr(fastrl, name)(env or aim(), **SMALL | OWN[name] | {"demonstrations": aimless()} | settings)


@pytest.mark.parametrize(("demonstrated", "distance"), [([[0, 0], [0, 0]], 0), ([[1, 0], [0, 0]], 0.25)])
def test_td3s_loss_by_hand(demonstrated, distance):
    model = types.SimpleNamespace(action=lambda *_: tf.zeros((2, 2)), q=lambda *_: [tf.constant([10.0, -30])])
    batch = Transitions(actions=np.float32(demonstrated), cloning_coef=TD3Settings().cloning_coef)
    assert float(OfflineStep(model).policy_loss(None, None, None, batch, SCALARS).total) == 1.25 + distance


def test_the_gradient_of_td3s_actor():
    networks, nets, rows = actor_critic_problem(ACTIONS, 2)
    rows |= {"actor_number": 1, "cloning_coef": 0.4}
    changed, _ = take_step(TD3Step(networks, offline=True), DDPGState, nets, rows, SCALARS)

    def action(flat):
        return np.tanh(off_policy.outputs(networks.actor, flat, rows["observations"]))

    def q(flat):
        return off_policy.critics(networks.critic, changed["critics"], rows["observations"], action(flat))[0]

    def policy_loss(flat):
        return np.mean((action(flat) - rows["actions"]) ** 2) - 2.5 / abs(q(nets["actor"])).mean() * q(flat).mean()

    assert_gradient(changed, nets, "actor", policy_loss)


def test_the_offline_preset_goes_before_the_ids_own():
    steps = fastrl.Demonstrations(np.zeros((2, 3)), np.zeros(2), extras={"rewards": [0, 0], "truncated": [0, 1]})
    presets = [fastrl.TD3("Pendulum-v1", demonstrations=steps, offline=offline).preset for offline in (True, False)]
    assert presets == ["Pendulum-v1/offline", "Pendulum-v1"]


def test_the_papers_preset_learns_from_a_file(tmp_path):
    aimless().save(path := tmp_path / "steps.h5")
    agent = iterate(fastrl.TD3(aim(), demonstrations=path, preset="offline", gradient_steps=3), 1)
    assert (agent.offline, agent.hidden, agent.steps, agent.updates) == (True, (256, 256), 3, 3)
    assert np.isfinite(agent.history[-1]["value_loss"])


def test_the_gradient_of_td7s_actor():
    model = test_td7.MODEL
    weights, rows = test_td7.problem()
    rows |= {"cloning_coef": 0.7}
    changed, _ = take_step(TD7Step(model, offline=True), TD7State, weights, rows, test_td7.SCALARS)
    states, fixed = rows["observations"], weights["fixed_encoders"]

    def q(flat):
        return embeddings.q(model, changed["critics"], fixed, states, embeddings.action(model, flat, fixed, states))

    def policy_loss(flat):
        distance = np.mean((embeddings.action(model, flat, fixed, states) - rows["actions"]) ** 2)
        return 0.7 * abs(q(weights["actor"])).mean() * distance - q(flat).mean()

    assert_gradient(changed, weights, "actor", policy_loss)


@pytest.mark.parametrize("name", OWN)
def test_it_improves_on_the_demonstrations_as_far_as_cloning_coef_lets_it(name):
    free, held = (small(name, cloning_coef=coef).learn(1000) for coef in (0.05, 1000))
    assert abs(free.policy.act(STATES) - (2 + 3 * STATES)).mean() < 0.5
    assert abs(held.policy.act(STATES) - 2).mean() < 0.5
    assert (free.steps, free.updates, free.runner, len(free.replay.buffer)) == (1000, 1000, "kernel", 800)


@pytest.mark.parametrize("name", OWN)
def test_it_never_plays_and_resumes_exactly(name, tmp_path):
    class Closed(Sampler):
        def step(self, action):
            raise AssertionError("a step was played")

    env = Closed(aim().observation_space, aim().action_space)
    aimless().save(path := tmp_path / "steps.h5")
    agent = iterate(small(name, env, demonstrations=path, total_steps=500, cloning_coef="linear:1,0.1"), 2)
    agent.save(tmp_path / "agent.h5")
    assert_same_run(iterate(agent, 2), iterate(fastrl.load(tmp_path / "agent.h5", env=env), 2))


@pytest.mark.parametrize("name", OWN)
def test_what_is_missing_or_idle_is_named(name):
    with pytest.raises(ValueError, match="offline=True needs demonstrations="):
        small(name, demonstrations=None)
    with pytest.warns(UserWarning, match="learning_starts does nothing with offline"):
        small(name, learning_starts=5)
    with pytest.warns(UserWarning, match="cloning_coef does nothing without offline"):
        small(name, offline=False, cloning_coef=1)
    with pytest.raises(ValueError, match="offline is fixed"):
        small(name).set(offline=False)

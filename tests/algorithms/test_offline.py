import functools

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.td7 import TD7State, TD7Step
from tests.algorithms import test_td7
from tests.algorithms.off_policy import assert_gradient, take_step
from tests.references import embeddings
from tests.toy_envs import Sampler, aim
from tests.training.support import assert_same_run, iterate

# Tests share these shapes, and so their compiled updates.
SMALL = {"preset": False, "offline": True, "hidden": (16,), "batch_size": 32, "gradient_steps": 50, "gamma": 0.5}
SMALL |= {"learning_rate": "linear:0.02,0.001"}
OWN = {"TD7": {"embedding_size": 4, "target_update_every": 20}}
STATES = np.linspace(-1, 1, 9)[:, None]


@functools.cache
def aimless():
    """Uniform actions on `aim`, whose mean is 2."""
    env = aim()
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(), action_head="uniform:17")
    return fastrl.record_demonstrations(policy, env, episodes=100, deterministic=False)


def small(name, env=None, **settings):
    return getattr(fastrl, name)(env or aim(), **SMALL | OWN[name] | {"demonstrations": aimless()} | settings)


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

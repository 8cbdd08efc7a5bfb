"""Whole runs of quantile DQN, DQN with several entries, discrete SAC, and DQN, SAC and TQC with memory."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl._ext import bursts as kernels
from tests.algorithms.off_policy import NO_UPDATES, set_outputs, stored
from tests.tasks.choices import doors
from tests.tasks.perception import recall
from tests.toy_envs import Sampler
from tests.training.support import assert_same_run

pytestmark = pytest.mark.filterwarnings("ignore:learning_starts")
SMALL = {"hidden": (16,), "batch_size": 32, "learning_starts": 64, "learning_rate": 0.01, "runner": "kernel"}
SMALL |= {"train_every": 16, "gradient_steps": 8, "gamma": 0.5, "total_steps": 1600, "threads": 1}
MEMORY = {"recurrent": "gru", "recurrent_size": 8, "sequence_length": 6, "burn_in": 1, "activation": "tanh"}
SITUATIONS = np.float32([[cue, locked] for cue in range(2) for locked in range(3)])
DOORS = SITUATIONS[:, 1:] != np.arange(3)
WITH_CUE = np.hstack([DOORS, np.ones((6, 2), bool)])
BEST = np.column_stack([np.where(DOORS[:, 2], 1, 0), SITUATIONS[:, 0]])


def singly(agent, *steps):
    return agent.learn(*steps, callback=lambda *_: None)


@pytest.mark.parametrize(
    ("algorithm", "with_cue", "settings"), [("DQN", True, {"quantiles": 4}), ("DQN", True, {}), ("SAC", False, {})]
)
def test_it_learns_within_masks_in_bursts_and_resumes_exactly(algorithm, with_cue, settings, tmp_path, monkeypatch):
    def new():
        return getattr(fastrl, algorithm)(doors(with_cue), **SMALL, **settings)

    expected = singly(new())
    bursts = []
    play = kernels.collect_and_update
    monkeypatch.setattr(kernels, "collect_and_update", lambda *arguments: bursts.append(1) or play(*arguments))
    new().learn(800).save(tmp_path / "agent.h5")
    agent = fastrl.load(tmp_path / "agent.h5", env=doors(with_cue)).learn()
    assert len(bursts) >= 2
    assert_same_run(agent, expected)

    masks = WITH_CUE if with_cue else DOORS
    actions, q = agent.act(SITUATIONS, mask=masks, return_q=True)
    assert_array_equal(actions, BEST if with_cue else BEST[:, 0])
    every = agent.q_values(SITUATIONS)
    columns = BEST.astype(int) + np.array([1, 3])
    assert_allclose(q, np.take_along_axis(every, columns[:, : 1 + with_cue], axis=1).mean(axis=1), rtol=1e-6)
    assert_allclose(agent.query(SITUATIONS, "value", mask=masks)["value"], q, rtol=1e-6)


def test_random_actions_are_uniform_over_what_each_entry_allows():
    agent = fastrl.DQN(doors(True), **NO_UPDATES).learn(6000)
    rows = stored(agent)
    found, counts = np.unique(np.hstack([rows["obs"][:, 1:], rows["action"]]), axis=0, return_counts=True)
    assert found.tolist() == [
        [lock, door, cue] for lock in range(3) for door in range(3) for cue in range(2) if door != lock
    ]
    assert_allclose(counts, counts.mean(), rtol=0.2)


def test_discrete_sac_explores_by_its_softmax():
    agent = fastrl.SAC(doors(), hidden=())
    set_outputs(agent, "actor", np.log([1, 3, 100]))
    actions = agent.act(np.zeros((4000, 2)), rng=np.random.default_rng(0), mask=[1, 1, 0])
    assert_allclose(np.bincount(actions + 1, minlength=3) / 4000, [0.25, 0.75, 0], atol=0.03)


def test_the_quantiles_are_those_of_the_return_and_their_mean_is_q():
    def step(state, action, obs, rng):
        return rng.uniform(0.0, 40.0) if action[0] else 10.0, True

    bandit = {"observation_space": spaces.Box(0, 1, (1,)), "action_space": spaces.Discrete(2), "max_episode_steps": 1}
    env = fastrl.CompiledEnv(lambda state, obs, rng: None, step, initial_state=[0], **bandit)
    settings = SMALL | {"total_steps": 4000, "learning_rate": "linear:0.1,0.001", "epsilon": 1}
    agent = fastrl.DQN(env, **settings, quantiles=4, dueling=True).learn()
    quantiles = agent.q_quantiles([0])
    assert_allclose(quantiles, [[10, 10, 10, 10], [5, 15, 25, 35]], atol=1.5)
    assert_allclose(quantiles.mean(axis=1), agent.q_values([0]), rtol=1e-5)
    assert_array_equal(agent.q_quantiles([[0], [0]], [1, 0]), quantiles[::-1])


@pytest.mark.parametrize("dueling", [False, True])
def test_quantiles_start_from_an_initial_policys_values(dueling):
    plain = fastrl.DQN(doors(), hidden=(4,), seed=5)
    agent = fastrl.DQN(doors(), initial_policy=plain.policy, quantiles=3, dueling=dueling)
    expected = plain.q_values(SITUATIONS)[..., None].repeat(3, axis=2)
    assert_allclose(agent.q_quantiles(SITUATIONS), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "continuous", "settings"),
    [
        ("DQN", False, {"target_update_every": 64}),
        ("SAC", False, {"tau": 0.1, "n_step": 3, "target_entropy": 0.5}),
        ("SAC", True, {"tau": 0.1}),
        ("TQC", True, {"tau": 0.1, "n_step": 2, "quantiles": 3, "dropped_quantiles": 1, "recurrent": "lstm"}),
    ],
)
def test_memory_recalls_a_cue_and_q_knows_it(algorithm, continuous, settings):
    env = recall(continuous)
    if continuous:
        settings = settings | {"entropy_coef": 0.05}
    agent = getattr(fastrl, algorithm)(env, **SMALL | MEMORY | {"gamma": 0.9, "total_steps": 2400} | settings).learn()
    assert fastrl.evaluate(agent.policy, env, episodes=50).mean > 0.8
    vector = fastrl.make_vec(env, 8)
    observations, _ = vector.reset(seed=0)
    state = None
    for _ in range(env.max_episode_steps):
        actions, state, q = agent.step(observations, state, return_q=True)
        observations, rewards, *_ = vector.step(actions)
    assert_allclose(q, rewards, atol=0.3)


def test_the_memory_also_sees_the_steps_with_random_actions():
    agent = fastrl.DQN(doors(), **MEMORY, epsilon=1)
    greedy = exploring = None
    for observation in SITUATIONS:
        _, greedy = agent.step(observation, greedy)
        _, exploring = agent.step(observation, exploring, rng=np.random.default_rng(0))
    assert greedy[:8].all()
    assert_array_equal(exploring[8:16], greedy[:8])


def test_windows_hold_each_observations_mask():
    agent = fastrl.DQN(doors(), **MEMORY, **NO_UPDATES, num_envs=2).learn(200)
    drawn = agent.replay.buffer.sample(24, beta=1, batches=10)
    assert_array_equal(drawn["mask"], drawn["obs"][..., 1:] != np.arange(3))


def rating(observation, action):
    return float(action[0] == -1) + float(action[1] == 1)


def small_weights(policy, batch):
    return policy(batch.observations)[:, 0] ** 2


NOISY = {"quantiles": 3, "dueling": True, "prioritized_replay": True, "param_noise": True, "num_envs": 2}
TERMS = {"loss_terms": fastrl.LossTerm("small", small_weights)}


@pytest.mark.parametrize(
    ("algorithm", "with_cue", "settings", "code"),
    [
        ("DQN", True, NOISY | MEMORY, {}),
        ("DQN", True, NOISY, TERMS | {"feedback": rating}),
        ("SAC", False, {"prioritized_replay": True, "n_step": 2, "value_l2": 0.1, "value_hidden": (3,)}, TERMS),
    ],
)
def test_the_options_combine_and_resume_exactly(algorithm, with_cue, settings, code, tmp_path):
    agent = getattr(fastrl, algorithm)(doors(with_cue), **SMALL | settings, **code).learn(160)
    agent.save(tmp_path / "agent.h5")
    assert_same_run(fastrl.load(tmp_path / "agent.h5", env=doors(with_cue), **code).learn(96), agent.learn(96))
    assert all(math.isfinite(value) for name, value in agent.history[-1].items() if "loss" in name or "gap" in name)
    if "feedback" in code:
        assert (agent.policy.act(SITUATIONS) == [-1, 1]).all(axis=1)[DOORS[:, 0]].all()


def sampler(space):
    return lambda: Sampler(spaces.Box(0, 1), space)


@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(3), spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-2, 5]])]
)
def test_dqn_takes_entries_of_any_shape(space):
    agent = fastrl.DQN(sampler(space), **SMALL | {"n_step": 1}).learn(480)
    best = np.ones(3) if isinstance(space, spaces.MultiBinary) else space.start + space.nvec - 1
    assert_array_equal(agent.act([0.5]), best)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fastrl.SAC(doors(True)), "SAC needs Box or Discrete actions.*DQN"),
        (lambda: fastrl.TQC(doors()), "TQC needs Box actions.*SAC, DQN"),
        (lambda: fastrl.SAC(doors(), expert=lambda observation: 0), "expert needs Box actions"),
        (lambda: fastrl.SAC(doors(), players=2), "players needs Box actions"),
        (lambda: fastrl.SAC(doors()).clone_behavior(SITUATIONS, BEST[:, 0]), "clone_behavior needs Box actions"),
        (lambda: fastrl.SAC(doors(), target_entropy=-1), r"target_entropy must be at least 0 and below log\(3\)"),
        (lambda: fastrl.SAC(doors()).set(target_entropy=1.1), "target_entropy must be"),
        (lambda: fastrl.DQN(doors(), recurrent="gru", feedback=rating), "feedback.*recurrent"),
        (lambda: fastrl.DQN(doors(), recurrent="gru", recurrent_size=1, dueling=True), "at least 2 features"),
        (lambda: fastrl.DQN(doors(), recurrent="gru", **TERMS), "loss_terms.*recurrent"),
        (lambda: fastrl.DQN(doors(), recurrent="gru").q_values([0, 0]), "agent.step"),
        (lambda: fastrl.DQN(doors(), quantiles=0), "quantiles"),
        (lambda: fastrl.DQN(doors(), quantiles=10**7), "quantiles.*memory"),
        (lambda: fastrl.DQN(doors()).q_quantiles([0, 0]), "quantiles=25"),
        (lambda: fastrl.DQN(doors(True)).q_values([0, 0], [2, 0]), "actions hold 2"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_quantiles_have_no_huber_delta():
    with pytest.warns(UserWarning, match="huber_delta does nothing"):
        fastrl.DQN(doors(), quantiles=3, huber_delta=1)

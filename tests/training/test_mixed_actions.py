"""Dict and Tuple actions from environments of every kind through training, demonstrations and files."""

import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastrl
from fastrl.cli import main
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ActionCodec
from fastrl.graphs.library import tf
from fastrl.rewards import Context, RewardSource
from fastrl.rewards.pairs import Pairs
from tests.references import networks as reference
from tests.tasks.mixed import Workshop, darts, nested_actions

SMALL = {"hidden": (4,), "num_envs": 2, "threads": 1}
STEPS = {**SMALL, "rollout_steps": 16, "batch_size": 32, "epochs": 1, "total_steps": 10**6}
PLACES = [(where, form) for where in ("info", "observation", "method") for form in ("sample", "flat")]


def sampler(env, **arguments):
    return fastrl.Policy(env.observation_space, env.action_space, hidden=(4,), initial_log_std=0.0, **arguments)


def returns(policy, env, **options):
    return fastrl.evaluate(policy, env, episodes=7, deterministic=False, **options).returns


@pytest.mark.parametrize(("where", "form"), PLACES)
def test_masks_hold_in_single_and_vector_environments(where, form):
    """The environment itself fails on an action that it has forbidden."""
    make = functools.partial(Workshop, where, form)
    policy = sampler(make())
    assert_array_equal(returns(policy, make), returns(policy, make()))
    for mode in AutoresetMode:
        assert len(returns(policy, SyncVectorEnv([make] * 3, autoreset_mode=mode))) == 7


def test_workers_follow_masks_and_a_dict_in_another_order():
    policy = sampler(Workshop())
    turned = functools.partial(Workshop, form="flat", reverse=True)
    assert_array_equal(returns(policy, turned, workers=1), returns(policy, Workshop))
    envs = fastrl.make_vec(Workshop, 2, workers=1)
    assert len(returns(policy, envs)) == 7
    envs.close()


def test_a_flat_mask_among_the_inputs_cannot_change_its_order():
    by_part, flat = (functools.partial(Workshop, "observation", form) for form in ("sample", "flat"))
    assert_array_equal(returns(sampler(by_part()), by_part(reverse=True)), returns(sampler(by_part()), by_part))
    with pytest.raises(ValueError, match=r"another order.*mean other choices"):
        returns(sampler(flat()), flat(reverse=True))


def test_other_parts_are_refused_and_other_bounds_warned_of():
    env = Workshop()
    policy = sampler(env)
    env.action_space["aim"] = spaces.Box(-5, 5, (2,))
    with pytest.warns(UserWarning, match="has the bounds of Box.-5"):
        returns(policy, env)
    env.action_space["tool"] = spaces.Discrete(3)
    with pytest.raises(ValueError, match="the policy has the action space"):
        returns(policy, env)


@pytest.mark.parametrize("where", ["info", "observation", "method"])
def test_a_mask_that_allows_nothing_is_an_error(where):
    env = Workshop(where, "flat")
    env._mask = lambda: np.int8([0] * 3 + [1] * 9)
    if where == "method":
        env.action_masks = env._mask
    with pytest.raises(ValueError, match=r"action_mask.*forbids every action, by leaving action\['tool'\] no choice"):
        returns(sampler(env), env)


def test_a_compiled_environment_gets_its_parts_by_name():
    envs = fastrl.make_vec(darts(), 4)
    seen, info = envs.reset(seed=0)
    assert_array_equal(info["action_mask"][:, :3], np.arange(1, 4) != seen[:, 3:])
    best = {"flip": np.zeros((4, 1), int), "aim": seen[:, :2] * [1, 4] + [1, 0], "tool": seen[:, 2]}
    assert_allclose(envs.step(best)[1], 0.2, atol=1e-6)
    with pytest.raises(ValueError, match=r"actions\['tool'\] hold 0"):
        envs.step(best | {"tool": np.zeros(4)})
    policy = sampler(darts(), action_head="uniform:3")
    episode = fastrl.rollout(policy, darts(), deterministic=False)
    assert episode.actions["aim"].shape == (5, 2)
    assert not episode.actions["flip"].any()
    assert np.isfinite(returns(policy, darts())).all()


def _look(state, obs, rng):
    obs["action_mask"]["b"] = (0, 0, 1)
    obs["action_mask"]["a"] = (0, 1)


def _use(state, action, obs, rng):
    return (1, 2)[action["a"] + action["b"] - 2] + 10 * action["c"][1][0, 1], False


def test_a_compiled_observation_gives_masks_by_name():
    bits = spaces.MultiBinary
    env = fastrl.CompiledEnv(
        _look,
        _use,
        initial_state=[0],
        observation_space=spaces.Dict(action_mask=spaces.Dict([("b", bits(3)), ("a", bits(2))])),
        action_space=spaces.Dict(
            a=spaces.Discrete(2),
            b=spaces.Discrete(3),
            c=spaces.Tuple([spaces.Box(0, 1), spaces.Box(np.float32([[0, 3]]), np.float32([[1, 3]]))]),
        ),
        max_episode_steps=2,
    )
    assert returns(sampler(env), env).tolist() == [64] * 7
    envs = fastrl.make_vec(env)
    envs.reset(seed=0)
    action = envs.action_space.sample() | {"a": [1], "b": [2]}
    assert envs.step(action)[1].tolist() == [32]
    with pytest.raises(TypeError, match="float Box"):
        dataclasses.replace(env, action_space=spaces.Dict(a=spaces.Box(0, 3, (1,), int)))


def test_a_robot_gets_its_parts_by_name():
    pytest.importorskip("mujoco")

    def push(sim):
        sim.qfrc_applied[0] = sim.action["side"] * sim.action["force"][0]

    env = fastrl.MujocoEnv(
        '<mujoco><worldbody><body><joint type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody></mujoco>',
        observe=lambda sim: sim.qfrc_applied,
        reward=lambda sim: sim.previous_action["force"][0],
        control=push,
        action_space=spaces.Dict(force=spaces.Box(0, 9), side=spaces.Discrete(3, start=-1)),
    )
    envs = fastrl.make_vec(env)
    envs.reset(seed=0)
    assert envs.step({"force": [[2.0]], "side": [-1]})[0].tolist() == [[-2]]
    assert envs.step({"force": [[3.0]], "side": [1]})[1].tolist() == [2]


class Watcher(RewardSource):
    name = "watcher"

    def score(self, steps):
        self.steps = steps
        return np.zeros(len(steps))


def test_ppo_starts_from_the_rollouts_likelihood_and_shows_users_code_the_parts():
    def term(policy, batch):
        scores = policy(batch.observations)
        assert [scores[key].shape[1] for key in ("tool", "aim", "flip")] == [3, 2, 2]
        assert [batch.actions[key].shape[1] for key in ("tool", "aim", "flip")] == [1, 2, 1]
        return policy.log_prob(batch.observations, batch.actions) + 1000 * tf.reduce_max(batch.actions["tool"])

    watcher = Watcher()
    extra = {"reward_sources": [watcher], "loss_terms": [fastrl.LossTerm("own", term, 0.0)], "clip_actions": False}
    agent = fastrl.PPO(darts(), **STEPS, **extra, runner="kernel")
    before = agent.policy
    metrics = agent.learn(32).history[-1]
    assert abs(metrics["approx_kl"]) < 1e-6
    steps = watcher.steps
    assert not steps.actions["aim"].flags.writeable
    log_probs = before.query(steps.observations, "log_prob", action=steps.actions)["log_prob"] + np.log(4)
    assert metrics["loss/own"] == pytest.approx(2000 + log_probs.mean(), abs=1e-3)
    assert metrics["entropy"] == pytest.approx(np.log(2) + np.log(2 * np.pi * np.e), abs=1e-3)


def test_a_run_from_the_command_line_resumes_exactly_and_records(tmp_path):
    fastrl.register("Darts-v0", darts())
    flags = ["--hidden", "4", "--num-envs", "2", "--rollout-steps", "16", "--batch-size", "32", "--epochs", "1"]
    try:
        main(["train", "ppo", "Darts-v0", *flags, "--total-steps", "64", "--out", str(tmp_path / "run")])
        agent = fastrl.load(tmp_path / "run", total_steps=200)
        agent.save(tmp_path / "half.h5")
        resumed = fastrl.load(tmp_path / "half.h5").learn(32)
        assert_array_equal(resumed.policy.weights, agent.learn(32).policy.weights)
        main(["record", str(tmp_path / "run"), "--episodes", "2", "--out", str(tmp_path / "demos.h5")])
    finally:
        del gymnasium.registry["Darts-v0"]
    assert fastrl.load_demonstrations(tmp_path / "demos.h5").actions["aim"].shape == (10, 2)


def test_es_learns_what_needs_both_parts():
    settings = {"hidden": (16,), "noise_table_size": 10**5, "action_noise_std": 0.01, "threads": 1}
    agent = fastrl.ES(darts(), total_steps=400_000, **settings).learn()
    assert fastrl.evaluate(agent.policy, darts()).mean > 0.7  # With either part ignored, the most is 0.5.


@pytest.fixture(scope="module")
def recorded():
    env = Workshop(form="flat", reverse=True)
    return fastrl.record_demonstrations(sampler(env), env, episodes=4, deterministic=False)


def test_demonstrations_keep_parts_and_masks(recorded, tmp_path):
    assert_array_equal(recorded.extras["action_masks"]["tool"], np.arange(3) != recorded.observations[:, :1])
    recorded.save(tmp_path / "demos.h5")
    loaded = fastrl.load_demonstrations(tmp_path / "demos.h5")
    assert_equal((loaded.actions, loaded.extras), (recorded.actions, recorded.extras))
    assert isinstance(loaded.actions["hands"], tuple)
    cut = fastrl.load_demonstrations(tmp_path / "demos.h5", max_steps=3)
    assert_array_equal(cut.actions["hands"][2], recorded.actions["hands"][2][:3])
    assert len(cut.extras["action_masks"]["hands"][1]) == 3


def test_a_tuple_of_actions_is_rows_unless_it_has_an_array_for_each_part():
    seen = np.zeros((3, 1))
    assert fastrl.Demonstrations(seen, (0, 1, 0)).actions.shape == (3,)
    assert fastrl.Demonstrations(seen, tuple(np.zeros((3, 2)))).actions.shape == (3, 2)
    assert fastrl.Demonstrations(seen, tuple(np.eye(3))).actions.shape == (3, 3)
    assert [part.shape for part in fastrl.Demonstrations(seen, ([0, 1, 0], [1, 1, 0])).actions] == [(3,), (3,)]
    with pytest.raises(ValueError, match=r"actions\[1\] has 2 rows, but there are 3"):
        fastrl.Demonstrations(seen, (np.zeros(3), np.zeros((2, 2))))


def test_cloning_adds_the_choices_log_loss_to_the_boxes_squared_error(recorded):
    count = len(recorded.observations)
    agent = fastrl.BC(
        Workshop, demonstrations=recorded, hidden=(), batch_size=count, gradient_steps=1, validation_split=0
    )
    agent.run.weights = np.random.default_rng(0).normal(size=len(agent.policy.weights))
    policy = agent.policy
    inputs = (recorded.observations - policy.observation_mean) / policy.observation_std
    outputs = inputs @ policy.named_weights["out/w"] + policy.named_weights["out/b"]
    masks = MaskCodec(nested_actions()).rows("masks", recorded.extras["action_masks"], (count,))
    rows = ActionCodec(nested_actions()).encode(recorded.actions, (count,))
    log_prob = reference.Categorical(outputs, (2, 2, 2, 3, 3), masks).log_prob(rows[:, :5] - [0, 0, -1, 5, 1])
    error = np.square(np.tanh(outputs[:, 12:]) - (rows[:, 5:] - [1, 0, 0]) / [1, 4, 1]).mean()
    assert agent.learn(1).history[-1]["cloning_loss"] == pytest.approx(error - log_prob.mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda actions: actions["aim"], "their actions must be a dict of the parts"),
        (lambda actions: actions | {"tool": actions["tool"] + 3}, r"actions\['tool'\] hold"),
        (lambda actions: actions | {"aim": actions["tool"]}, r"their actions\['aim'\] have the shape"),
    ],
)
def test_demonstrations_of_other_actions_are_refused(recorded, change, message):
    with pytest.raises(ValueError, match=message):
        fastrl.BC(Workshop, demonstrations=fastrl.Demonstrations(recorded.observations, change(recorded.actions)))


def test_a_critic_sees_choices_one_hot_and_each_box_on_its_own_scale():
    space = spaces.Dict(a=spaces.Box(0, 8), b=spaces.Discrete(2, start=4), c=spaces.Box(0, np.inf))
    pairs = Pairs(Context(observation_space=spaces.Box(0, 1), action_space=space, observation_size=1), False, "range")
    rows = pairs.rows(np.zeros((2, 1)), {"a": [[2], [8]], "b": [5, 4], "c": [[10], [30]]})
    pairs.stats.update(rows)
    assert_allclose(pairs.scaled(rows), [[0, 0, 1, -0.5, -1], [0, 1, 0, 1, 1]], atol=1e-6)


@pytest.mark.parametrize("name", ["DQN", "PQN", "DDPG", "TD3", "TD7", "SAC", "TQC"])
def test_other_algorithms_name_one_that_takes_such_actions(name):
    with pytest.raises(ValueError, match=rf"{name} needs .*got Dict.*use PPO"):
        getattr(fastrl, name)(Workshop)

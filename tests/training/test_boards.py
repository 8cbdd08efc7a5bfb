"""Several images, and boards, in training. tests/promises has a board as the first release read it."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import fastrl
from fastrl.rewards import Diversity
from fastrl.rewards.pairs import Pairs
from fastrl.training.run import Rollout
from tests.promises.cases import CASES
from tests.tasks.perception import catch
from tests.toy_envs import Sampler
from tests.training.support import assert_same_run, iterate, small_ppo

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*new episodes", "ignore:.*not bit-exact")
MOVES = spaces.Discrete(3)
SEEN = spaces.Dict(
    board=spaces.Box(0, 1, (3, 3, 2), np.int8),
    clock=spaces.Box(-1, 1, (2,)),
    map=spaces.Box(0, 5, (2, 4, 5), np.uint8),
)
PADDED = {"convolutions": "2:3:2:same"}


def showing(space, actions=MOVES):
    return functools.partial(Sampler, space, actions)


def test_a_critic_has_convolutions_on_an_image_that_the_policy_lacks(tmp_path):
    """Before the weights have moved, every ratio of the graph's probability to the kernel's is 1."""
    keys = {"policy_keys": ("clock", "board"), "value_keys": ("map", "board"), "frame_stack": 2}
    agent = small_ppo(showing(SEEN), **PADDED, **keys, epochs=1, batch_size=64, clip_range=1e-5)
    assert agent.baseline.spec.encoder.images == ((4, 5, 4), (3, 3, 4))
    assert iterate(agent, 1).history[0]["clip_fraction"] == 0
    assert agent.run.policy.observation_std[:116].tolist() == [1] * 36 + [5] * 80
    observation = SEEN.sample()
    whole = agent.query(observation, ["log_prob", "value"])
    assert agent.policy.query(observation, "log_prob")["log_prob"] == whole["log_prob"]
    assert agent.query(observation | {"map": 5 - observation["map"]}, "value")["value"] != whole["value"]
    agent.save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent", env=showing(SEEN))
    assert loaded.query(observation, ["log_prob", "value"]) == whole


def test_a_compiled_board_stays_in_the_kernel_unless_it_must_be_moved(tmp_path):
    env = dataclasses.replace(catch(), observation_space=spaces.Box(0, 255, (2, 2, 25), np.float32))
    assert not small_ppo(env, channel_axis="last").run.needs_frames
    assert small_ppo(env, channel_axis="first").run.needs_frames
    with pytest.warns(UserWarning, match="25 channels of 2x2") as caught:
        agent = small_ppo(env, convolutions="")
    assert len(caught) == 1
    iterate(agent, 1).save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent", env=env), 1), iterate(agent, 1))


@pytest.mark.parametrize(("high", "scale", "message"), [(5, 255, "0.02, which leaves"), (255, 1, "clipped at 10")])
def test_a_scale_that_does_not_suit_the_values_is_reported_once(high, scale, message):
    agent = small_ppo(showing(spaces.Box(0, high, (4, 4), np.uint8)), image_scale=scale)
    rollout = Rollout(*agent.run.envs.collect(agent.run.actor, 4))
    with pytest.warns(UserWarning, match=message):
        agent.run.count(rollout)
    agent.run.count(rollout)


def test_an_initial_policy_keeps_its_reading_unless_the_settings_say_otherwise():
    case = CASES["diverse-board"]
    old = fastrl.load_policy(Path(__file__).parents[1] / "promises" / "format_1" / "diverse-board.h5")
    assert old.named_weights["conv0/w"].shape == (3, 3, 8, 2)
    new = fastrl.PPO(case.env, initial_policy=old).policy
    observation = old.observation_space.sample()
    np.testing.assert_allclose(*(each.query(observation, "hidden")["hidden"] for each in (new, old)), atol=1e-4)
    with pytest.raises(ValueError, match="the given policy has images"):
        fastrl.PPO(case.env, initial_policy=old, channel_axis="last")
    with pytest.raises(ValueError, match="grow_policy needs a policy without memory, images"):
        fastrl.PPO(case.env, initial_policy=old, grow_policy=True, hidden=(9,))


def test_a_users_network_gets_each_image_prepared():
    def sums(layers, _):
        assert layers.part("map").shape[1:] == (4, 5, 2)
        planes = [tf.reduce_sum(layers.part(key), axis=(1, 2)) for key in ("board", "map")]
        return tf.concat([*planes, layers.part("clock")], axis=1)

    observation = SEEN.sample()
    policy = fastrl.Policy(SEEN, MOVES, network=sums, image_keys=["board", "map"])
    expected = [*observation["board"].sum(axis=(0, 1)), *observation["map"].sum(axis=(1, 2)) / 5, *observation["clock"]]
    np.testing.assert_allclose(policy.query(observation, "hidden")["hidden"], expected, rtol=1e-5)


def test_reward_sources_scale_and_unstack_every_image():
    depth = spaces.Box(0, np.inf, (3, 3))
    agent = small_ppo(
        showing(spaces.Dict({**SEEN, "depth": depth})), frame_stack=2, image_keys=["board", "depth", "map"]
    )
    context = agent.rewards.context
    assert context.image_shapes == ((3, 3, 4), (3, 3, 2), (4, 5, 4))
    steps = agent.rewards.steps_of(agent.run.envs.collect(agent.run.actor, 6)[0])
    boards, depths, maps, clocks = np.split(steps.next_observations, [36, 54, 134], axis=1)

    pairs = Pairs(context, True, "none")
    rows = pairs.rows(steps.next_observations, steps.actions)
    pairs.stats.update(rows)
    standard = [(each - each.mean(axis=0)) / each.std(axis=0) for each in (depths, clocks)]
    expected = np.hstack([boards, standard[0], maps / 5, standard[1]])
    np.testing.assert_allclose(pairs.scaled(rows)[:, :136], expected, atol=1e-4)

    source = Diversity(policies=2, hidden=())
    source.start(context)
    state = source.state_dict()
    images = (boards, 2), (standard[0], 1), (maps / 5, 2)
    newest = [each.reshape(12, -1, 2, channels)[:, :, 1].reshape(12, -1) for each, channels in images]
    matrix = np.random.default_rng(0).normal(size=(69, 2))
    state["network"]["weights"][:] = [*matrix.ravel(), 0, 0]
    source.load_state_dict(state)
    np.testing.assert_allclose(source.classify(steps)["logits"], np.hstack([*newest, standard[1]]) @ matrix, atol=1e-3)

"""Rows and environments that run side by side have the bits that each has alone."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._base.buffers import frozen
from fastrl._ext.rollout import Population
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.populations import members_of
from tests._ext.test_forward import activations, generators, hidden_sizes, randomised, unbounded, widths


@given(
    inputs=widths,
    hidden=hidden_sizes,
    outputs=widths,
    activation=activations,
    layer_norm=st.booleans(),
    rows=st.integers(1, 11),
    rng=generators,
)
def test_a_pass_over_rows_has_the_bits_of_one_row_at_a_time(inputs, hidden, outputs, activation, layer_norm, rows, rng):
    network = {"hidden": hidden, "activation": activation, "layer_norm": layer_norm}
    policy = randomised(fastrl.Policy(unbounded(inputs), unbounded(outputs), **network), rng)
    actor = actor_of(policy)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    np.testing.assert_array_equal(actor.spec.predict(actor.weights, actor.scaling, x, 1), policy.act(x))


@given(hidden=hidden_sizes, activation=activations, rank=st.integers(0, 2), explore=st.booleans(), rng=generators)
def test_episodes_of_uneven_lengths_have_the_bits_of_each_alone(hidden, activation, rank, explore, rng):
    engine = open_engine(EnvSource("CartPole-v1"), 1, 0, 3)
    actor = actor_of(randomised(fastrl.Policy(*engine.spaces, hidden=hidden, activation=activation), rng))
    count = 23
    noise = frozen(rng.normal(size=4 * len(actor.weights) + 50), np.float32)
    offsets = rng.integers(3, size=count)
    sigmas = rng.choice(np.float32([0.3, -0.3]), count)
    streams = rng.bit_generator.random_raw((count, 2))
    population = Population(actor.weights, noise, offsets, sigmas, streams, rng.random(count) < 0.5, rank=rank)
    together, _ = engine.play(actor, population, explore)
    alone = [engine.play(actor, members_of(population, slice(i, i + 1)), explore)[0] for i in range(count)]
    assert len(set(together.lengths)) > 1
    np.testing.assert_equal(list(together), [np.concatenate(parts) for parts in zip(*alone, strict=True)])


def _reset(state, observation, rng):
    state[0] = rng.uniform()


def _step(state, action, observation, rng):
    if state[0] > 0.9:
        raise ValueError("too far")
    return 1.0, False


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_is_traced_in_the_seat_where_it_happened(seed):
    task = {"observation_space": unbounded(1), "action_space": spaces.Discrete(2), "max_episode_steps": 2}
    env = fastrl.CompiledEnv(_reset, _step, initial_state=[0], **task)
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(16,))
    with pytest.raises(fastrl.EnvError, match=r"step raised ValueError in the env of episode \d+: too far"):
        fastrl.evaluate(policy, env, seed=seed)
    with pytest.raises(fastrl.EnvError, match=r"step raised ValueError in env \d+: too far"):
        open_engine(EnvSource(env), 8, seed, 1).collect(actor_of(policy), 50)

"""Engines' states: replacing the memories, and refusing what is malformed."""

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine

KINDS = ["compiled", "stepped", "gymnasium"]
CARTPOLE = gymnasium.make("CartPole-v1")
ACTOR = actor_of(fastrl.Policy(CARTPOLE.observation_space, CARTPOLE.action_space, recurrent="gru", recurrent_size=4))


def started(kind):
    source = EnvSource("CartPole-v1", None, "gymnasium" if kind == "gymnasium" else "compiled")
    engine = open_engine(source, 2, 0, 1, stepped=kind == "stepped")
    engine.collect(ACTOR, 3)
    return engine


@pytest.mark.parametrize("kind", KINDS)
def test_running_episodes_go_on_from_new_memories_except_in_gymnasium(kind):
    engine = started(kind)
    memories = np.arange(8, dtype=np.float32).reshape(2, 4)
    goes_on = engine.set_memories(memories)
    batch, _ = engine.collect(ACTOR, 1)
    assert goes_on == (kind != "gymnasium")
    np.testing.assert_array_equal(batch.memories[0], memories * goes_on)
    np.testing.assert_array_equal(batch.episode_steps[0], 3 * goes_on)

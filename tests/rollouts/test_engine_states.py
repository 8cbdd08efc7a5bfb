"""Engines' states: replacing the memories, and refusing what is malformed."""

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.policy_engines import PolicyEngines
from fastrl.rollouts.tasks import TaskEngines
from tests.training.support import assert_same_run, iterate, small_es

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


def malformed(state):
    """The state with one thing wrong, at any depth."""
    yield from ([], None, 3, "states", state | {"unknown": 1})
    for name, value in state.items():
        if name != "memories":  # Only recurrent policies have them.
            yield {key: kept for key, kept in state.items() if key != name}
        for wrong in malformed(value) if isinstance(value, dict) else ([], None, "x", 0.5, np.zeros((7, 1))):
            yield state | {name: wrong}


@pytest.mark.parametrize("kind", KINDS)
def test_a_malformed_state_is_refused_and_changes_nothing(kind):
    engines, twins = (PolicyEngines([started(kind), started(kind)]) for _ in range(2))
    other = PolicyEngines([started(kind), started(kind)])
    other.collect([ACTOR] * 2, 2)
    for state in malformed(other.state_dict()):
        with pytest.raises((TypeError, ValueError)):
            engines.load_state_dict(state)
    for state in malformed(other.each[0].state_dict()):
        with pytest.raises((TypeError, ValueError)):
            engines.each[0].load_state_dict(state)
    np.testing.assert_equal(engines.collect([ACTOR] * 2, 2), twins.collect([ACTOR] * 2, 2))


def test_tasks_have_an_empty_state():
    with pytest.raises(ValueError, match="the environments' state"):
        TaskEngines([started("compiled")], 1).load_state_dict([])


def test_an_agent_on_gymnasium_refuses_a_list_for_its_environments():
    agent, twin, other = (iterate(small_es(engine="gymnasium"), count) for count in (1, 1, 2))
    with pytest.raises(TypeError, match="the environments' state must be a dict"):
        agent.load_state_dict(other.state_dict() | {"envs": []})
    assert_same_run(agent, twin)

"""What each agent's batch holds."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl.policies.policy import actor_of
from fastrl.rollouts.games.transitions import Moves, Timeline, transitions
from fastrl.training.teams import actors_of
from tests.references import games as reference
from tests.tasks.games import PAIR, Script, Shifts


def collected(agent, steps):
    return agent.run.envs.collect([actors_of(agent.policy)], steps)


def rows(batch, name):
    return getattr(batch, name)[batch.valid].tolist()


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 3))
def test_moves_gather_their_rewards_across_batches(seed, steps, width):
    rng = np.random.default_rng(seed)
    shape = (3 * steps, width)
    ends = rng.random(shape) < 0.2
    acts_next = (rng.random(shape) < 0.4) & ~ends
    made = np.pad(acts_next | (ends & (rng.random(shape) < 0.5)), ((1, 0), (0, 0)), constant_values=True)[:-1]
    times = np.broadcast_to(np.arange(3.0 * steps)[:, None, None], (*shape, 1))
    actor = actor_of(fastrl.Policy(PAIR, PAIR, hidden=()))
    moves = Moves.blank(shape, actor, 1, float, 0)._replace(
        made=made, rewards=rng.normal(size=shape), observations=times
    )
    waiting, batches = Moves.blank((width,), actor, 1, float, 0), []
    for part in np.split(np.arange(3 * steps), 3):
        own = Moves(*(array[part] for array in moves))
        timeline = Timeline(own, acts_next[part], ends[part], ends[part], np.ones_like(ends[part]), times[part])
        batch, waiting = transitions(timeline, waiting, steps + 1)
        assert not (batch.valid[1:] & ~batch.valid[:-1]).any()
        batches.append(batch)
    for game in range(width):
        tables = [np.dstack([b.observations, b.next_observations, b.rewards])[b.valid[:, game], game] for b in batches]
        expected = reference.transitions(made[:, game], moves.rewards[:, game], (acts_next | ends)[:, game])
        np.testing.assert_allclose(np.concatenate(tables), np.reshape(expected, (-1, 3)), atol=1e-12)


def test_agents_that_leave_join_late_or_never_come():
    (early, cut, late, never), finished = collected(fastrl.MAPPO(Shifts, num_envs=1), 7)
    assert rows(early, "rewards") == [1, 2, 1, 2]
    assert rows(early, "terminated") == [False, True, False, True]
    assert rows(cut, "truncated") == [False, False, True, False, False]
    assert rows(late, "observations") == [[time, 2, 100 + time] for time in (1, 2, 3, 4, 1)]
    assert rows(late, "episode_steps") == [0, 1, 2, 3, 0]
    assert rows(late, "next_observations")[3] == [5, 2, 105]  # The last state, from before the reset.
    assert not never.valid.any()
    np.testing.assert_equal(finished.returns, [[3, 36, 94, np.nan]])
    assert (finished.lengths.tolist(), finished.steps.tolist()) == ([5], [5])


def test_without_a_state_the_critic_gets_all_observations_and_who_is_there():
    (_, cut, _, _), _ = collected(fastrl.MAPPO(Shifts, num_envs=1, use_state=False), 3)
    assert rows(cut, "observations")[2] == [2, 1, *(0, 0, 2, 1, 2, 2, 0, 0), *(0, 1, 1, 0)]


def advantages(agent, by_agent, value=0.0):
    """With a value function that is constant."""
    (network,), (trainee,) = agent.learner.networks, agent.learner.team.trainees
    network.baseline.weights = np.append(0 * network.baseline.weights[:-1], np.float32(value))
    batch = trainee.batch_of(by_agent)
    return network.advantages.estimate(batch).table.columns["advantages"].T[batch.valid.T].tolist()


PLAIN = {"num_envs": 1, "gamma": 1, "gae_lambda": 1, "normalize_rewards": False, "normalize_advantages": False}


def test_a_truncation_or_a_pause_keeps_the_bootstrap_and_a_termination_does_not():
    agent = fastrl.IPPO(Shifts, **PLAIN)
    early, cut, late = [3 - 1000, 2 - 1000], [36, 25, 13], [69, 47, 24]
    assert advantages(agent, collected(agent, 4)[0], 1000) == [*early, *cut, *late]


def test_the_loser_sees_its_loss():
    agent = fastrl.SelfPlay(functools.partial(Script, [(0, (0, 0)), (1, (0, 0)), (0, (1, -1))]), **PLAIN)
    first_move, third_move, second_move = advantages(agent, collected(agent, 3)[0])
    assert (first_move, second_move, third_move) == (1, -1, 1)


@pytest.mark.parametrize("truncates", [False, True])
def test_three_players_of_whom_one_moves_twice(truncates):
    script = [(0, (1, 0, 64)), (0, (2, 0, 0)), (1, (4, 1, 0)), (2, (8, 2, 1)), (1, (16, 4, 2))]
    agent = fastrl.SelfPlay(functools.partial(Script, script, truncates), num_envs=1)
    before, _ = collected(agent, 3)
    assert [rows(batch, "rewards") for batch in before] == [[1], [], []]
    after, finished = collected(agent, 2)
    assert [rows(batch, "rewards") for batch in after] == [[30], [3, 4], [3]]
    assert [rows(batch, "truncated" if truncates else "terminated") for batch in after] == [[1], [0, 1], [1]]
    assert rows(after[1], "next_observations")[0] == [4, 1]
    assert not truncates or rows(after[0], "next_observations") == [[5, 0]]
    assert finished.returns.tolist() == [[31, 7, 67]]


def test_a_player_that_vanishes_still_gets_its_loss():
    class Abrupt(Script):
        def step(self, action):
            super().step(action)
            self.agents = self.agents if self.time < len(self.script) else []

    agent = fastrl.SelfPlay(lambda: Abrupt([(0, (0, 0)), (1, (-1, 1))]), num_envs=1)
    assert [(rows(each, "rewards"), rows(each, "terminated")) for each in collected(agent, 2)[0]] == [
        ([-1], [True]),
        ([1], [True]),
    ]

"""The kernel of self-play, against the same game stepped from Python and against NumPy."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl
from fastrl._ext.games import draw_lineups
from fastrl.policies.policy import actor_of
from fastrl.rollouts.games import compiled_engine
from tests.references.games import masked_log_prob
from tests.tasks.games import nim

GAME = nim()


def versions_of(agent, rng, count):
    """Each with weights and statistics of its own for each player."""

    def changed(policy):
        policy = policy.with_weights(rng.normal(size=policy.weights.shape))
        return policy.with_observation_stats(rng.normal(size=2), rng.uniform(1, 2, 2), clip=10)

    return [[changed(agent.policy_for("player_0")) for _ in range(2)] for _ in range(count)]


def played(seed, steps, count, **arguments):
    agent = fastrl.SelfPlay(GAME, seed=seed, hidden=(4,), **arguments)
    versions = versions_of(agent, np.random.default_rng(seed), count)
    cast = [[actor_of(policy) for policy in both] for both in versions]
    return versions[0], [agent.run.envs.collect(cast, steps, 0.6) for _ in range(3)], agent.run.envs.state_dict()


@pytest.mark.parametrize("recurrent", [None, "gru"])
@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(1, 9), st.integers(1, 3), st.integers(1, 5))
def test_the_kernel_plays_as_python_does(monkeypatch, recurrent, seed, steps, versions, num_envs):
    monkeypatch.setattr(compiled_engine, "worthwhile_threads", lambda threads, jobs, _: min(threads, jobs))
    arguments = {"num_envs": num_envs, "recurrent": recurrent, "threads": 2}
    _, fused, fused_state = played(seed, steps, versions, **arguments)
    _, stepped, stepped_state = played(seed, steps, versions, engine="gymnasium", **arguments)
    for (batches, finished), (others, expected) in zip(fused, stepped, strict=True):
        np.testing.assert_equal(finished, expected)
        for batch, other in zip(batches, others, strict=True):
            np.testing.assert_equal(batch, other)
    np.testing.assert_equal(fused_state, stepped_state)


def test_only_the_present_version_is_recorded_and_its_moves_are_legal():
    present, results, _ = played(0, 50, 3, num_envs=4)
    for batches, finished in results:
        assert finished.lineups.max() == 2
        for player, batch in enumerate(batches):
            seen, masks, actions = (array[batch.valid] for array in (batch.observations, batch.masks, batch.samples))
            assert (seen[:, 1] == player).all()
            assert (actions[:, 0] < seen[:, 0]).all()
            expected = [masked_log_prob(present[player], *row) for row in zip(seen, masks, actions[:, 0].astype(int))]  # noqa: B905
            np.testing.assert_allclose(batch.log_probs[batch.valid], expected, atol=1e-4)


def test_seats_and_past_opponents_are_drawn_evenly():
    games, lineups = np.arange(30_000), np.zeros((30_000, 3), np.int64)
    draw_lineups(games, np.random.default_rng(0).bit_generator.random_raw(30_000), 5, 0.25, lineups)
    mixed = lineups[lineups.any(axis=1)]
    assert len(mixed) / len(games) == pytest.approx(0.25, abs=0.01)
    assert ((mixed == 0).sum(axis=1) == 1).all()
    assert (mixed == 0).mean(axis=0) == pytest.approx([1 / 3] * 3, abs=0.02)
    assert np.bincount(mixed.ravel())[1:] / (2 * len(mixed)) == pytest.approx([0.25] * 4, abs=0.02)


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_player_that_does_not_exist_is_refused(engine):
    with pytest.raises(ValueError, match=r"info\['player'\] must be 0 or 1.*got 7"):
        fastrl.SelfPlay(nim(player_sum=7), engine=engine).learn(1)


def test_a_game_is_no_task_for_one_agent_but_can_be_played_by_hand():
    for game in (GAME, "Nim-v0", nim):
        with pytest.raises(TypeError, match=r"several agents.*SelfPlay"):
            fastrl.PPO(game)
    env = gymnasium.make("Nim-v0")
    env.reset(seed=0)
    assert env.step(0)[4]["player"] == 1

import functools

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.rollouts.scores import outcomes_of
from tests.tasks.games import PAIR, Roles, Script, Shifts, nim


def always(action):
    policy = fastrl.Policy(PAIR, spaces.Discrete(3), hidden=())
    return policy.with_weights([0] * 6 + [50 * (choice == action) for choice in range(3)])


def test_a_team_scores_the_mean_over_the_agents_that_took_part():
    result = fastrl.evaluate(always(0), Shifts, episodes=3)
    np.testing.assert_equal(result.agent_means, {"early": 3, "cut": 36, "late": 94, "never": np.nan})
    assert (result.mean, result.lengths.tolist()) == (pytest.approx(133 / 3), [5] * 3)
    assert fastrl.evaluate(always(0), Shifts(), episodes=2, max_episode_steps=1).mean == 6


def test_a_game_succeeds_if_every_agent_does():
    right, wrong = (fastrl.TeamPolicy({"a": always(0), "b": always(action)}) for action in (1, 2))
    results = [fastrl.evaluate(team, "Roles-v0", episodes=2) for team in (right, wrong)]
    assert [(each.mean, each.success_rate) for each in results] == [(4, 1), (2, 0)]


def test_results_do_not_depend_on_the_number_of_environments():
    team = fastrl.SelfPlay(nim).policy
    first, second = (fastrl.evaluate(team, nim, episodes=31, deterministic=False, num_envs=n) for n in (1, 7))
    assert len(set(first.returns)) > 3
    np.testing.assert_equal(vars(first), vars(second))


def test_the_policy_takes_each_seat_in_turn():
    game = functools.partial(Script, [(0, (0, 0, 0)), (1, (0, 0, 0)), (2, (1, 1, -2))])
    result = fastrl.evaluate(always(0), game, episodes=7)
    assert (result.seats, result.outcomes.tolist()) == ((0, 1, 2, 0, 1, 2, 0), [0, 0, -1, 0, 0, -1, 0])
    assert [own.loss_rate for own in result.by_seat.values()] == [0, 0, 1]
    assert result.rating == pytest.approx(400 * np.log10(3 / 5))  # Five draws of seven, and one further draw.
    assert outcomes_of(np.array([[2, 1, np.nan]] * 3), np.arange(3)).tolist() == [1, -1, -1]


def test_an_opponent_is_a_policy_a_file_or_a_function(tmp_path):
    always(1).save(tmp_path / "ones.h5")
    masks = []

    def twos(observation, mask):
        masks.append((observation[0], mask.tolist()))
        return min(1, int(observation[0]) - 1)

    results = [fastrl.evaluate(always(0), nim, opponent=each) for each in (always(1), tmp_path / "ones.h5", twos)]
    assert 0 < results[0].win_rate < 1
    assert results[0].returns.tolist() == results[1].returns.tolist() == results[2].returns.tolist()
    assert (2, [True, True, False]) in masks


@pytest.mark.parametrize(
    ("opponent", "message"),
    [
        ("rnadom", "'random'.*no file 'rnadom'"),
        (3, "an opponent must be"),
        (lambda observation, mask: 2, "chose 2, which the mask forbids"),
        (lambda observation, mask: 9, "chose 9, but"),
        (fastrl.Policy(PAIR, spaces.Discrete(2)), "the opponent's agent 'player_0'.*Discrete"),
    ],
)
def test_a_bad_opponent_is_refused(opponent, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.evaluate(always(0), nim, opponent=opponent)


def test_a_team_and_a_single_agent_are_not_mistaken_for_each_other():
    team = fastrl.TeamPolicy({"a": always(0)})
    with pytest.raises(ValueError, match="unknown agent 'b'; expected one of 'a'"):
        fastrl.evaluate(team, Roles)
    with pytest.raises(TypeError, match="CartPole-v1 has a single agent"):
        fastrl.evaluate(team, "CartPole-v1")
    with pytest.raises(TypeError, match="CartPole-v1 has a single agent"):
        fastrl.evaluate(always(0), "CartPole-v1", opponent="random")
    mixed = fastrl.TeamPolicy({"a": always(0), "b": always(1)})
    for use in (fastrl.rollout, fastrl.record_demonstrations, lambda team, env: fastrl.PPO(env, initial_policy=team)):
        with pytest.raises(ValueError, match="different policies; use policy_for"):
            use(mixed, "CartPole-v1")
    with pytest.raises(ValueError, match="different policies; use policy_for"):
        fastrl.DDPG("Pendulum-v1", expert=mixed)

import dataclasses
import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.options.opponents import rating_after
from tests.tasks.games import Roles, Script, nim

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"hidden": (16,), "num_envs": 8, "rollout_steps": 32, "batch_size": 64, "learning_rate": 0.01, "threads": 1}
POOL = {"pool_size": 3, "snapshot_every": 1024, "total_steps": 8192}


@pytest.fixture(scope="module")
def trained():
    agent = fastrl.SelfPlay("Nim-v0", **SMALL, **POOL, eval_every=4096)
    versions = {}
    return agent.learn(callback=lambda *_: versions.update({agent.steps: agent.policy})), versions


def test_it_learns_to_beat_chance_and_its_past(trained):
    agent, _ = trained
    assert fastrl.evaluate(fastrl.SelfPlay(nim).policy, nim, episodes=400, deterministic=False).win_rate < 0.6
    last = agent.history[-1]
    assert last["eval_wins/random"] > 0.75 > 0.25 > last["eval_losses/random"]
    assert min(last["eval_rating/random"], last["rating"]) > 50
    assert agent.policy.act(np.array([3.0, 0.0])) == agent.policy_for("player_0").act([3, 0]) == 2


def test_the_pool_holds_the_latest_snapshots_as_they_were(trained):
    agent, versions = trained
    assert list(agent.past_policies) == [6144, 7168, 8192]
    for steps, past in agent.past_policies.items():
        for name in ("weights", "observation_mean", "observation_std"):
            np.testing.assert_equal(getattr(past, name), getattr(versions[steps], name))
    ratings = agent.evaluate_opponents(episodes=50)
    assert list(ratings) == ["random", "past/6144", "past/7168", "past/8192"]
    assert ratings["random"].rating > ratings["past/8192"].rating
    assert agent.evaluate_opponents({"timid": lambda observation, mask: 0})["timid"].win_rate > 0.8


def test_ratings_follow_elo():
    assert rating_after(0, np.zeros(1), np.ones(1)) == pytest.approx(8, abs=0.1)
    assert rating_after(400, np.zeros(11), np.array([1] * 10 + [-1])) == pytest.approx(400)
    rating = 0
    for _ in range(30):
        rating = rating_after(rating, np.full(4000, 100), np.repeat([1, 0, -1], [2500, 1000, 500]))
    assert rating == pytest.approx(100 + 400 * np.log10(3))


def test_the_moves_of_past_versions_are_not_trained_on():
    def moves(**settings):
        agent = fastrl.SelfPlay(nim, **SMALL, **settings).learn(256)
        return agent.state_dict()["parts"]["observations0"]["count"], agent.history[-1]

    everyone, metrics = moves(pool_size=0)
    assert 240 <= everyone <= 256
    assert "rating" not in metrics
    assert 100 < moves(past_share=1)[0] < 150


def test_a_compiled_game_resumes_exactly_and_keeps_its_opponents(trained, tmp_path):
    trained[0].policy.save(rival := tmp_path / "rival.h5")
    settings = SMALL | POOL | {"snapshot_every": 256, "opponents": ["random", rival], "eval_every": 512}
    unbroken = fastrl.SelfPlay("Nim-v0", **settings).learn(1536)
    fastrl.SelfPlay("Nim-v0", **settings).learn(768).save(path := tmp_path / "agent.h5")
    rival.unlink()
    resumed = fastrl.load(path).learn(768)
    np.testing.assert_equal(*({**each.state_dict(), "history": None} for each in (resumed, unbroken)))
    assert resumed.history[-1][f"eval_losses/{rival}"] == unbroken.history[-1][f"eval_losses/{rival}"] > 0
    assert fastrl.load(path, num_envs=3).past_policies.keys() == {256, 512, 768}


@pytest.mark.parametrize(("place", "value"), [("running/lineups", 9), ("running/lineups", -1), ("stepper/states", 5)])
def test_damaged_games_are_refused(trained, tmp_path, place, value):
    trained[0].save(path := tmp_path / "agent.h5")
    tree = read_tree(path, ["agent"])
    part, name = place.split("/")
    tree["envs"][part][name] = np.full_like(tree["envs"][part][name], value)
    write_tree(path, "agent", tree)
    with pytest.raises(ValueError, match="past opponent"):
        fastrl.load(path).learn(1)


class Unlike(Script):
    def action_space(self, agent):
        return spaces.Discrete(3 + agent)


class Undying(Script):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Roles, {}, "turn-based.*parallel_to_aec.*IPPO or MAPPO"),
        ("Roles-v0", {}, "Roles-v0 is a parallel one"),
        (functools.partial(Script, [(0, (0,))]), {}, "two or more players"),
        (functools.partial(Unlike, [(0, (0, 0))]), {}, r"equal spaces, but agent 1.*Discrete\(4\)"),
        (functools.partial(Undying, [(0, (0, 0))]), {}, "agent 0 is selected although it is done"),
        (nim, {"opponents": ["nobody.h5"]}, "no file 'nobody.h5'"),
        (nim, {"opponents": [print]}, "agent.rate also takes"),
        (nim, {"pool_size": 10**9}, "at most 1000"),
        (nim, {"cluster": "local"}, "does not run on a cluster"),
    ],
)
def test_bad_input_gets_a_clear_error(env, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.SelfPlay(env, **settings).learn(1)


def test_a_game_that_never_passes_the_turn_is_warned_of():
    with pytest.warns(UserWarning, match=r"only 'player_0' has moved.*info\['player'\]"):
        fastrl.SelfPlay(nim(player_sum=0), **SMALL, pool_size=0).learn(1)


@pytest.fixture(scope="module")
def game():
    return runpy.run_path(str(EXAMPLES / "compiled_game.py"))["TIC_TAC_TOE"]


def test_random_tic_tac_toe_has_its_known_odds(game):
    team = fastrl.SelfPlay(game).policy
    result = fastrl.evaluate(team.with_weights(0 * team.weights), game, episodes=40_000, deterministic=False)
    first, second = result.by_seat.values()
    assert (first.win_rate, first.loss_rate, first.draw_rate) == pytest.approx((0.585, 0.288, 0.127), abs=0.01)
    assert (second.loss_rate, second.win_rate, second.draw_rate) == pytest.approx((0.585, 0.288, 0.127), abs=0.01)


def test_the_examples_agree_with_pettingzoo_and_let_a_person_play(game, tmp_path, monkeypatch, capsys):
    policy = fastrl.SelfPlay(game).policy
    ours, theirs = (
        fastrl.evaluate(policy, each, episodes=60, deterministic=False) for each in (game, "classic/tictactoe-v3")
    )
    assert len(set(ours.returns)) == 3
    np.testing.assert_equal((ours.returns, ours.lengths), (theirs.returns, theirs.lengths))

    fastrl.SelfPlay("classic/tictactoe-v3", num_envs=1).save(path := tmp_path / "agent.h5")
    answers = iter(["ten", *"123456789" * 2, "q"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    runpy.run_path(str(EXAMPLES / "play_tic_tac_toe.py"))["main"](path)
    said = capsys.readouterr().out
    assert all(words in said for words in ("not a free square", "The policy takes", "You are O", "Goodbye"))
    assert any(words in said for words in ("You win", "You lose", "A draw"))


def test_a_compiled_game_refuses_goal_functions():
    with pytest.raises(ValueError, match="SelfPlay has no hindsight"):
        dataclasses.replace(nim(), compute_reward=lambda achieved, desired: 0.0)

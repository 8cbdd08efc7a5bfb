"""The commands, on runs with several agents."""

import json

import pytest

import fastrl
from tests.cli.support import refusal

# The shapes of the algorithms' own tests, whose programs are then in the cache.
TEAM = "--hidden 8 --num-envs 4 --rollout-steps 16 --batch-size 64 --learning-rate 0.01 --threads 1 --quiet"
GAME = "--hidden 16 --num-envs 8 --rollout-steps 32 --batch-size 64 --learning-rate 0.01 --threads 1 --quiet"


def test_a_team_trains_resumes_and_is_scored_filmed_and_plotted(cli):
    status, out, _ = cli(f"train mappo tests.tasks.games:Roles-v0 --total-steps 512 --eval-every 256 --out run {TEAM}")
    assert (status, "best.h5" in out, "  b: return 4.0" in out) == (0, True, True)
    assert cli("resume run --total-steps 640 --quiet")[0] == 0
    assert fastrl.load_episodes("run")["length"].tolist() == [4] * 160
    assert json.loads(cli("eval run/best.h5 --json")[1])["agents"] == {"a": 4, "b": 4}
    assert "as b: won" in cli("eval run --opponent random")[1]
    assert "policy_for" in refusal(cli("record run"))
    assert "parallel one" in refusal(cli("train selfplay Roles-v0"))
    assert "IPPO or MAPPO" in refusal(cli("train ppo Roles-v0"))
    assert "classic/tictactoe-v3" in cli("list")[1]

    pytest.importorskip("matplotlib")
    assert cli("plot run --metric episode_return/b --out curve.png")[0] == 0
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert "return 4.0 in 4 steps" in cli("video run --out team.mp4")[1]
    assert ffmpeg.count_frames_and_secs("team.mp4")[0] == 5


def test_self_play_with_several_seeds_and_a_saved_opponent(cli):
    assert (
        cli(f"train selfplay tests.tasks.games:Nim-v0 --total-steps 2048 --seeds 0-1 --jobs 1 --out run {GAME}")[0] == 0
    )
    scores = json.loads(cli("eval run --json")[1])["seeds"]["1"]
    assert scores["win_rate"] > 0.6
    assert list(scores["seats"]) == ["player_0", "player_1"]
    assert "against run/seed-1: won" in cli("eval run/seed-0 --opponent run/seed-1")[1]

    assert (
        cli(f"train selfplay Nim-v0 --total-steps 256 --eval-every 256 --opponents run/seed-0 --out next {GAME}")[0]
        == 0
    )
    assert cli("train --config next --out again --quiet")[0] == 0
    first, second = (fastrl.load(run).history[-1]["eval_losses/run/seed-0"] for run in ("next", "again"))
    assert first == second > 0
    pytest.importorskip("matplotlib")
    assert "run (2 seeds): rating" in cli("plot run")[1]

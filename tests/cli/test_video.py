import ctypes.util
import os
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import fastrl
from tests.cli.support import refusal
from tests.toy_envs import Counter
from tests.training.support import small_es

ffmpeg = pytest.importorskip("imageio_ffmpeg")


class Brightening(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, fault=None):
        super().__init__(length=5)
        self.render_mode, self.drawn, self.flaw = render_mode, 0, fault

    def render(self):
        self.drawn += 1
        shape = (15 + self.drawn * (self.flaw == "size"), 21, 3)
        picture = np.full(shape, [20 * self.drawn, 0, 200], float if self.flaw == "type" else np.uint8)
        return None if self.flaw == "blank" else picture


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setitem(gymnasium.registry, "Bright-v0", gymnasium.envs.registration.EnvSpec("Bright-v0", Brightening))
    small_es("Bright-v0").learn(0, out="run")


def watched(path):
    """(the frames, their seconds in all)"""
    reader = ffmpeg.read_frames(path, output_params=["-fps_mode", "passthrough"])
    about = next(reader)
    return np.array([np.frombuffer(each, np.uint8).reshape(*about["size"][::-1], 3) for each in reader]), about[
        "duration"
    ]


@pytest.mark.parametrize("name", ["a.gif", "-a 100%d: ü.MP4"])
def test_every_step_is_shown_in_its_colour_and_at_its_pace(cli, run, name):
    assert cli("video run --episodes 2", f"--out={name}")[:2] == (0, "return 5.0 in 5 steps\n" * 2 + f"saved {name}\n")
    frames, seconds = watched(shutil.copy(name, "plain" + name[-4:]))
    np.testing.assert_allclose(frames[:, 5, 5], [[20 * n, 0, 200] for n in range(1, 13)], atol=8)
    assert seconds == pytest.approx(1.2, abs=0.02)


def test_steps_too_fast_to_show_are_not_drawn(cli, run):
    cli("video run --fps 100")
    frames, seconds = watched("run/video.gif")
    assert (frames[:, 0, 0, 0].tolist(), seconds) == ([20, 40, 60], pytest.approx(0.06))


def test_classic_control_needs_no_display(cli, run):
    pytest.importorskip("pygame")
    small_es().save("pole.h5")
    status, _, err = cli("video pole.h5 --max-episode-steps 4")
    frames = watched("pole.gif")[0]
    assert (status, err, frames.shape) == (0, "", (5, 400, 600, 3))
    assert (frames[0] != frames[-1]).any()


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")
def test_mujoco_needs_no_display(cli, run):
    pytest.importorskip("mujoco")
    env = gymnasium.make("Hopper-v5")
    fastrl.Policy(env.observation_space, env.action_space).save("hop.h5")
    line = 'video hop.h5 --env Hopper-v5 --env-kwargs {"width":64,"height":48} --max-episode-steps 6 --out a.mp4'
    assert cli(line)[::2] == (0, "")
    frames = watched("a.mp4")[0]
    assert (frames.shape, frames[0].std() > 20) == ((3, 48, 64, 3), True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ('--env-kwargs {"fault":"size"}', "one size"),
        ('--env-kwargs {"fault":"type"}', "uint8"),
        ("--env MultiGoal-v0", "no pictures"),
        ("--env tests.toy_envs:Counter-v0", "cannot draw"),
        ("--out a.avi", ".gif or .mp4"),
        ("--fps 0", "fps must be at least"),
        ("--task 0", "has none"),
    ],
)
def test_a_refused_video_leaves_the_old_one(cli, run, flags, message):
    Path("run/video.gif").write_text("old")
    before = sorted(os.listdir("run"))
    assert message in refusal(cli(f"video run {flags}"))
    assert (Path("run/video.gif").read_text(), sorted(os.listdir("run"))) == ("old", before)


def test_failures_are_not_taken_for_a_video(cli, run, monkeypatch):
    assert "returned no pictures" in cli('video run --env-kwargs {"fault":"blank"}')[2]
    small_es().save("pole.h5")
    monkeypatch.setitem(sys.modules, "pygame", None)
    assert 'pip install "gymnasium[classic-control]" "imageio' in refusal(cli("video pole.h5"))
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", shutil.which("false"))
    status, _, err = cli("video run")
    assert (status, "ffmpeg failed" in err, list(Path().rglob("*.gif"))) == (1, True, [])

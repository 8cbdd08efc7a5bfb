"""An agent's replay holds each frame once and as bytes, and gives what one of whole observations gives."""

import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

import fastrl
from fastrl._base import checks
from fastrl._base.treefile import read_tree, write_tree
from fastrl.training import replay_buffers
from tests.tasks.perception import catch
from tests.tasks.screens import Static, channels_last, in_dict, stacked
from tests.training.support import assert_same_run

pytestmark = pytest.mark.filterwarnings("ignore:learning_starts", "ignore:.*goes on with new episodes")
NO_UPDATES = {"preset": False, "hidden": (2,), "learning_starts": 10**9, "total_steps": 10**9, "threads": 1}
NO_UPDATES |= {"buffer_size": 120, "train_every": 12, "n_step": 3}
SEEN = {"convolutions": ""}
COLOUR = (8, 8, 3)
made = functools.partial


class Aiming(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(in_dict(stacked(), ("achieved_goal", "desired_goal")))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return achieved_goal[..., 0] * desired_goal[..., 0]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return desired_goal[..., 0] > 0.8


def overflowing():
    """It declares bytes, but one frame in eight has a value that is none."""
    env = in_dict(stacked())

    def spoiled(seen):
        image = seen["image"].astype(np.float32)
        image[image[:, 0, 0] < 32, 0, 0] = 300.5
        return seen | {"image": image}

    return TransformObservation(env, spoiled, env.observation_space)


def scaled():
    return TransformObservation(stacked(), lambda image: image / np.float32(255), spaces.Box(0, 1, (4, 8, 8)))


def two_images():
    """A stack of frames, and one of boolean boards."""
    env = stacked()
    space = spaces.Dict(board=spaces.Box(0, 1, (8, 8, 4), bool), image=env.observation_space)
    return TransformObservation(env, lambda image: {"board": (image > 127).transpose(1, 2, 0), "image": image}, space)


# An environment, settings, and the planes that a step brings to each image.
CASES = {
    "frame_stack": (Static, {"frame_stack": 4, "num_envs": 3}, 1),
    "frame_stack-colour-resized": (made(Static, (12, 12, 3)), {"frame_stack": 3, "image_size": (8, 8)}, 3),
    "frame_stack-dict": (lambda: in_dict(Static()), {"frame_stack": 4}, 1),
    "wrapper": (stacked, SEEN | {"prioritized_replay": True}, 1),
    "wrapper-zeros": (made(stacked, "zero"), SEEN | {"buffer_size": None}, 1),
    "wrapper-own-padding": (made(stacked, np.full((8, 8), 9, np.uint8)), SEEN, 1),
    "dict-colour-dense": (lambda: in_dict(stacked(shape=COLOUR)), {}, 1),
    "wrapper-colour": (made(stacked, shape=COLOUR), SEEN, 3),
    "two-images": (two_images, SEEN, 1),
    "channels-last": (channels_last, SEEN, 1),
    "channels-last-colour": (made(channels_last, shape=COLOUR), SEEN | {"channel_axis": "last"}, 3),
    "no-stack": (made(Static, COLOUR), SEEN, 3),
    "dict": (lambda: in_dict(stacked(), ("a", "z")), SEEN, 1),
    "dict-dense-one-frame": (lambda: in_dict(Static(), ("a", "z")), {}, 1),
    "dict-no-bytes": (overflowing, {}, 1),
    "floats": (scaled, {}, 1),
    "windows": (stacked, SEEN | {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 4, "num_envs": 2}, 1),
    "hindsight": (Aiming, {"hindsight": "future", "num_envs": 2}, 1),
}


def whole(monkeypatch, make):
    """What `make` gives where replays hold whole observations."""
    with monkeypatch.context() as patch:
        patch.setattr(replay_buffers, "observation_frames", lambda run: {"obs": []})
        return make()


def content_of(agent):
    state = agent.state_dict()["parts"]["replay"]
    return state.get("rows", state)["content"]


def assert_draws_the_same(agent, other):
    np.testing.assert_equal(*(each.replay.buffer.sample(200, beta=1, batches=2) for each in (agent, other)))


@pytest.mark.filterwarnings("ignore:a step paid", "ignore:an episode went on")
@pytest.mark.parametrize("case", CASES)
def test_each_frame_is_held_once_and_comes_back_as_it_was(case, monkeypatch, tmp_path):
    env, settings, planes_a_step = CASES[case]
    agent = fastrl.DQN(env, **NO_UPDATES | settings).learn(300)
    plain = whole(monkeypatch, lambda: fastrl.DQN(env, **NO_UPDATES | settings).learn(300))
    content = content_of(agent)
    steps = len(agent.replay.buffer) + len(content.get("waiting", {}).get("obs", ()))
    assert len(content["frames"]["obs"]) == 1 + (case == "two-images")
    for planes in content["frames"]["obs"]:
        assert 1 <= (len(planes["bytes"]) + len(planes["floats"])) / (planes_a_step * steps) < 1.25
        assert bool(len(planes["floats"])) == (case in ("dict-no-bytes", "floats"))
    assert_draws_the_same(agent, plain)

    agent.save(tmp_path / "frames.h5")
    plain.save(tmp_path / "whole.h5")
    changes = {"env": env, "num_envs": 4, "gamma": 0.5}
    plain = whole(monkeypatch, lambda: fastrl.load(tmp_path / "whole.h5", **changes).learn(48))
    loaded, converted = (fastrl.load(tmp_path / name, **changes).learn(48) for name in ("frames.h5", "whole.h5"))
    assert_same_run(loaded, converted)
    assert_draws_the_same(loaded, plain)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_in_every_reset_mode(mode, monkeypatch):
    def trained():
        envs = SyncVectorEnv([made(stacked, "zero", length=2)] * 3, autoreset_mode=mode)
        return fastrl.DQN(envs, **NO_UPDATES | SEEN).learn(300)

    agent = trained()
    content = content_of(agent)
    # Each step brings a frame, and so does each reset. The oldest steps also have those before them.
    assert len(content["frames"]["obs"][0]["bytes"]) <= 120 + len(content["finals"]["next_obs"]) + 1 + 3 * 3
    assert_draws_the_same(agent, whole(monkeypatch, trained))


def test_demonstrations_share_their_frames(monkeypatch):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(60, 8, 8), dtype=np.uint8)
    extras = {"rewards": rng.random(60), "terminated": np.arange(60) % 10 == 9}
    settings = NO_UPDATES | {"demonstrations": fastrl.Demonstrations(images, np.zeros(60, int), extras=extras)}
    make = made(fastrl.DQN, Static, frame_stack=4, num_envs=4, **settings)
    agent = make()
    assert sorted(content_of(agent)["frames"]["obs"][0]["bytes"].tolist()) == sorted(images.reshape(60, -1).tolist())
    assert_draws_the_same(agent, whole(monkeypatch, make))


def test_a_run_on_stacked_frames_learns_the_same_and_resumes_exactly(monkeypatch, tmp_path):
    settings = NO_UPDATES | {"frame_stack": 2, "learning_starts": 24, "gradient_steps": 2, "batch_size": 8}
    unbroken = fastrl.DQN(catch(), **settings).learn(240)
    fastrl.DQN(catch(), **settings).learn(156).save(tmp_path / "agent.h5")
    assert_same_run(fastrl.load(tmp_path / "agent.h5", env=catch()).learn(84), unbroken)
    plain = whole(monkeypatch, lambda: fastrl.DQN(catch(), **settings).learn(240))
    assert unbroken.updates > 0
    np.testing.assert_equal(unbroken.state_dict()["learner"], plain.state_dict()["learner"])

    tree = read_tree(tmp_path / "agent.h5", ["agent"])
    planes = tree["parts"]["replay"]["content"]["frames"]["obs"][0]
    planes["bytes"] = planes["bytes"][:-1]
    write_tree(tmp_path / "agent.h5", "agent", tree)
    with pytest.raises(fastrl.FileFormatError, match=r"agent\.h5.*numbers of frames must be from"):
        fastrl.load(tmp_path / "agent.h5", env=catch())


def test_the_first_release_s_replay_loads_whole():
    """It wrote DQN(in_dict(stacked()), convolutions="", hidden=(1,), buffer_size=12, n_step=1) after 16 steps."""
    path = Path(__file__).parent / "fixtures" / "dqn-stacked-format1.h5"
    stored = read_tree(path, ["agent"])["parts"]["replay"]["content"]
    agent = fastrl.load(path, env=in_dict(stacked()))
    rows = agent.replay.buffer.get(np.arange(12))
    np.testing.assert_equal({name: rows[name] for name in stored["rows"]}, stored["rows"])
    is_final = stored["links"] < 0
    np.testing.assert_equal(rows["next_obs"][is_final], stored["finals"]["next_obs"])
    np.testing.assert_equal(rows["next_obs"][~is_final], stored["rows"]["obs"][stored["links"][~is_final]])
    assert content_of(agent)["frames"]["obs"][0]["bytes"].nbytes < stored["rows"]["obs"].nbytes / 10


@pytest.mark.parametrize("name", ["seen", "dense"])
def test_a_stored_replay_of_frames_still_loads(name):
    """Its frames must go on being found where they were. Each is DQN(in_dict(stacked())) after 12 steps."""
    agent = fastrl.load(Path(__file__).parent / "fixtures" / f"dqn-{name}-frames-format2.h5", env=in_dict(stacked()))
    images = agent.replay.buffer.get(np.arange(12))["obs"][:, :256]
    planes = images.reshape(-1, 64, 4).swapaxes(1, 2) if name == "seen" else images
    assert (
        12 <= len(np.unique(planes.reshape(-1, 64), axis=0)) <= len(content_of(agent)["frames"]["obs"][0]["bytes"]) < 16
    )


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (made(Static, (84, 84)), {"frame_stack": 4}),
        (made(stacked, shape=(84, 84)), SEEN),
        (lambda: in_dict(channels_last(shape=(84, 84))), SEEN | {"recurrent": "gru", "recurrent_size": 2}),
        (made(channels_last, shape=(84, 84)), {"feedback": lambda observation, action: None}),
    ],
)
def test_a_million_steps_are_allowed_in_eight_gibibytes(env, settings, monkeypatch):
    monkeypatch.setattr(checks, "memory_limit", lambda: 2**33)
    fastrl.DQN(env, **NO_UPDATES | settings | {"buffer_size": 10**6}).close()
    with pytest.raises(ValueError, match="2,000,000 needs 13,"):
        fastrl.DQN(env, **NO_UPDATES | settings | {"buffer_size": 2 * 10**6})

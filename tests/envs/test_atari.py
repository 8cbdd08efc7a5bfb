import sys
import warnings

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.stepped_engine import SteppedEngine
from fastrl.storage.episodes import Ended
from tests.cli.support import cli, refusal  # noqa: F401

ale_py = pytest.importorskip("ale_py")

INVADERS = "ALE/SpaceInvaders-v5"  # Each hit pays 5 points or more, and a game has three lives.
FRAMES = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
SMALL = {"convolutions": "4:8:8", "hidden": (8,), "num_envs": 2}


def player(actions=6, space=FRAMES):
    """Nearly uniform."""
    return fastrl.Policy(space, gymnasium.spaces.Discrete(actions), convolutions="2:8:8", hidden=())


def collected(steps, **env_kwargs):
    engine = SteppedEngine(EnvSource(INVADERS, env_kwargs, "atari"), 1, 0, (), None)
    return engine.collect(actor_of(player()), steps)


def test_training_sees_signs_and_lives_while_scores_are_raw_and_whole():
    raw, info = collected(900, reward_clipping=False)
    signed, signed_info = collected(900, episodic_life=True)
    end = raw.terminated.argmax()
    assert raw.rewards.max() >= 5
    np.testing.assert_array_equal(signed.rewards, np.sign(raw.rewards))
    np.testing.assert_array_equal(signed.observations, raw.observations)  # A lost life restarts nothing.
    assert np.count_nonzero(signed.terminated[: end + 1]) == 3
    for batch, rows in ((raw, info), (signed, signed_info)):
        ended = Ended.in_batch(batch, rows)
        assert len(ended.returns) == len(rows) == np.count_nonzero(raw.terminated)
        assert (ended.returns[0], ended.lengths[0]) == (raw.rewards[: end + 1].sum(), end + 1)


def test_a_time_limit_truncates_and_keeps_the_last_frames():
    batch, _ = collected(7, max_episode_steps=5)
    assert (batch.truncated[:, 0].tolist(), batch.terminated.any()) == ([0, 0, 0, 0, 1, 0, 0], False)
    before, last, first = (rows.reshape(84, 84, 4) for rows in (*batch.next_observations[3:5], batch.observations[5]))
    np.testing.assert_array_equal(last[..., :3], before[..., 1:])
    assert first[..., 3].any()
    assert not first[..., :3].any()


@pytest.mark.parametrize(("env_id", "stickiness"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0.0)])
def test_the_frames_are_those_of_ales_own_vector_environment(env_id, stickiness):
    theirs = ale_py.AtariVectorEnv("pong", 2, repeat_action_probability=stickiness, num_threads=1)
    ours = EnvSource(env_id, engine="atari").open(2)
    np.testing.assert_array_equal(ours.reset([7, 8])[0], theirs.reset(seed=7)[0].reshape(2, -1))
    for actions in np.random.default_rng(0).integers(6, size=(40, 2)):
        np.testing.assert_array_equal(ours.step(actions[:, None]).successors, theirs.step(actions)[0].reshape(2, -1))


@pytest.mark.parametrize("serves", [True, False])
def test_a_policy_that_never_fires_still_finishes_breakout(serves):
    idle = player(4).with_weights(np.zeros_like(player(4).weights))
    env_kwargs = {"fire_after_lost_life": serves}
    played = fastrl.evaluate(idle, "ALE/Breakout-v5", episodes=1, max_episode_steps=300, env_kwargs=env_kwargs)
    assert (played.lengths[0] < 300) == serves


def test_evaluation_and_its_video_are_one_game_with_raw_scores():
    options = {"deterministic": False, "max_episode_steps": 200}
    together = fastrl.evaluate(player(), INVADERS, episodes=2, threads=2, **options)
    in_turn = fastrl.evaluate(player(), INVADERS, episodes=2, num_envs=1, **options)
    episode = fastrl.rollout(player(), INVADERS, render=True, **options)
    assert together.engine == "atari"
    assert together.returns.tolist() == in_turn.returns.tolist()
    assert together.returns[0] == episode.rewards.sum() >= 5 * np.count_nonzero(episode.rewards) > 0
    assert (episode.frames[-1].shape, episode.fps) == ((210, 160, 3), 15)
    # The last picture, in grey and 84x84, shows what the policy saw before its last step.
    grey = episode.frames[-2] @ [0.299, 0.587, 0.114]
    shrunk = grey.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean(axis=(1, 3))
    assert np.abs(shrunk - episode.observations[-1, -1]).mean() < 0.5


@pytest.mark.parametrize("name", ["PPO", "DQN", "PQN", "SAC"])
def test_an_id_alone_gives_the_standard_network(name):
    with warnings.catch_warnings(action="error"):
        agent = getattr(fastrl, name)("ALE/Breakout-v5", num_envs=1, env_kwargs={"episodic_life": True})
    assert (agent.engine, agent.preset) == ("atari", None if name == "SAC" else "atari")
    assert agent.policy.observation_space == FRAMES
    assert agent.policy.named_weights["l0/w"].shape == (3136, 512)
    assert ("conv0/gain" in agent.policy.named_weights) == (name == "PQN")


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"engine": "gymnasium"}, (210, 160, 3)),
        ({"image_size": (42, 42), "frame_stack": 2, "convolutions": "2:8:8"}, (210, 160, 3)),
        ({"env_kwargs": {"obs_type": "ram"}}, (128,)),
    ],
)
def test_raw_games_stay_raw_also_once_stored(arguments, shape, tmp_path):
    fastrl.PPO("ALE/Pong-v5", hidden=(2,), num_envs=1, **arguments).save(tmp_path / "raw.h5")
    agent = fastrl.load(tmp_path / "raw.h5", engine="auto")
    assert (agent.engine, agent.preset, agent.policy.observation_space.shape) == ("gymnasium", None, shape)
    played = fastrl.evaluate(
        agent.policy, "ALE/Pong-v5", episodes=1, max_episode_steps=2, env_kwargs=arguments.get("env_kwargs")
    )
    assert played.engine == "gymnasium"


def test_make_vec_preprocesses_only_on_request():
    assert fastrl.make_vec("ALE/Pong-v5").single_observation_space.shape == (210, 160, 3)
    envs = fastrl.make_vec("ALE/Pong-v5", engine="atari", env_kwargs={"stack_num": 2})
    assert envs.reset(seed=2**40)[0].shape == (1, 2, 84, 84)
    with pytest.raises(ValueError, match="actions hold 6"):
        envs.step(np.array([6]))


@pytest.mark.parametrize(
    ("env", "env_kwargs", "message"),
    [
        ("CartPole-v1", {}, "needs the id of an Atari game"),
        (INVADERS, {"stack_num": 0}, "stack_num"),
        (INVADERS, {"img_width": -1}, "img_width"),
        (INVADERS, {"repeat_action_probability": 2}, "repeat_action_probability"),
        (INVADERS, {"mode": 1}, "cannot be preprocessed with mode=1"),
        (INVADERS, {"stack_nun": 2}, "did you mean 'stack_num'"),
        ("Pong-v4", {}, r"frameskip=\(2, 5\)"),
        ("ALE/Pnog-v5", {}, "ALE/Pong-v5"),
    ],
)
def test_what_cannot_be_played_is_refused(env, env_kwargs, message):
    with pytest.raises(ValueError, match=message):
        fastrl.PQN(env, engine="atari", env_kwargs=env_kwargs)


def test_what_is_not_used_is_named():
    with pytest.warns(UserWarning, match="cannot be preprocessed with difficulty=1, so it gives its raw frames"):
        assert fastrl.PPO(INVADERS, env_kwargs={"difficulty": 1}, hidden=(), num_envs=1).engine == "gymnasium"
    with pytest.warns(UserWarning, match="workers does nothing for an Atari game"):
        fastrl.PPO(INVADERS, workers=2, **SMALL)


def test_a_missing_extra_says_what_to_install(cli, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5")
    assert "from the atari extra: pip install" in refusal(cli("train pqn ALE/Pong-v5"))


@pytest.mark.filterwarnings("ignore:a Gymnasium environment's state", "ignore:.*oneDNN")
def test_the_commands(cli, run_python):  # noqa: F811
    small = "--convolutions 4:8:8 --hidden 8 --num-envs 2 --rollout-steps 8 --eval-episodes 1 --eval-every 16"
    assert (
        cli(f"train pqn {INVADERS} {small} --total-steps 16 --out run --env-kwargs", '{"max_episode_steps": 6}')[0] == 0
    )
    assert cli("resume run --total-steps 32")[0] == 0
    assert fastrl.load("run").steps == 32
    assert fastrl.load_episodes("run")["length"].tolist() == [6] * 4
    # A new process knows the id without being told to import anything.
    assert "return" in run_python("import fastrl.cli; fastrl.cli.main(['eval', 'run', '--episodes', '1'])")
    pytest.importorskip("imageio_ffmpeg")
    assert "in 6 steps" in cli("video run")[1]

"""The adapter against Stable-Baselines3's own vector environment, monitor and n-step buffer."""

import csv

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import buffers, env_util, evaluation, vec_env  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402

from fastrl.integrations.sb3 import ReplayBuffer, make_vec_env  # noqa: E402
from tests.integrations.tasks import Chatty, LosesLives  # noqa: E402


@pytest.mark.parametrize("workers", [0, 1])
def test_infos_and_attributes_arrive_as_they_are(workers):
    ours = make_vec_env(Chatty, 2, workers=workers)
    theirs = env_util.make_vec_env(Chatty, 2)
    results = []
    for envs in (ours, theirs):
        envs.set_options([{"start": 0}, {"start": 1}])
        first = envs.reset()
        steps = [envs.step(np.array([0, 1])) for _ in range(4)]
        for info in (info for step in steps for info in step[3]):
            info.get("episode", {}).pop("t", None)
        results.append((first, steps, envs.unwrapped.reset_infos))
    np.testing.assert_equal(*results)
    assert [info["share"] for info in results[0][1][0][3]] == [0, 0.5]
    assert [type(info["share"]) for info in results[0][1][0][3]] == [int, float]

    ours.set_attr("count", 7, indices=-1)
    assert ours.env_method("add", 2, indices=[1]) == [9]
    assert ours.get_attr("count") == [1, 9]
    assert (ours.has_attr("add"), ours.has_attr("absent")) == (True, False)
    with pytest.raises(AttributeError, match="absent"):
        ours.get_attr("absent")
    assert ours.get_attr("mark", 0) == [None]  # The workers have outlived that.
    ours.close()


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_each_environment_has_its_spec(engine):
    envs = make_vec_env("Pendulum-v1", 2, engine=engine, env_kwargs={"g": 5.0, "max_episode_steps": 9})
    described = [(spec.id, spec.max_episode_steps, spec.kwargs["g"]) for spec in envs.get_attr("spec")]
    assert described == [("Pendulum-v1", 9, 5.0)] * 2
    assert envs.get_attr("action_space", 0) == [envs.action_space]


def logged(folder):
    (file,) = folder.iterdir()
    return [(float(row["r"]), int(row["l"])) for row in csv.DictReader(file.read_text().splitlines()[1:])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {"env": Chatty, "wrapper_class": LosesLives, "wrapper_kwargs": {"scale": 0.1}},
        {"env": lambda: LosesLives(Monitor(Chatty()), scale=0.1)},
    ],
    ids=["wrapper_class", "own monitor"],
)
def test_a_lost_life_is_no_episode(tmp_path, arguments):
    envs = make_vec_env(n_envs=2, monitor_dir=tmp_path / "new", **arguments)
    model = sb3.DQN("MlpPolicy", envs, buffer_size=99, learning_starts=99, train_freq=1).learn(12)
    assert model.replay_buffer.dones[:6].all()
    np.testing.assert_allclose(model.replay_buffer.rewards[:6], 0.1)
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == logged(tmp_path / "new") == [(3, 3)] * 4
    assert evaluation.evaluate_policy(model, envs, 2) == (3, 0)
    envs.close()


def test_a_compiled_task_is_logged_and_can_be_wrapped(tmp_path):
    envs = make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 2}, monitor_dir=tmp_path)
    envs.reset()
    for _ in range(2):
        envs.step(np.array([0, 1]))
    envs.close()
    assert logged(tmp_path) == [(2, 2)] * 2
    wrapper = gymnasium.wrappers.TimeAwareObservation
    assert make_vec_env("CartPole-v1", wrapper_class=wrapper).reset().shape == (1, 5)
    with pytest.raises(ValueError, match="wrapper_class needs Python environments"):
        make_vec_env("CartPole-v1", wrapper_class=wrapper, engine="compiled")
    with pytest.raises(ValueError, match="wrapper_kwargs needs"):
        make_vec_env("CartPole-v1", wrapper_kwargs={"a": 1})


def test_n_step_rewards_are_clipped_one_by_one():
    normalizer = vec_env.VecNormalize(make_vec_env(Chatty), norm_obs=False, clip_reward=2)
    results = []
    for kind in (ReplayBuffer, buffers.NStepReplayBuffer):
        buffer = kind(5, spaces.Box(0, 9, (1,)), spaces.Discrete(2), n_steps=3, gamma=0.5)
        for step, reward in enumerate([0, 0, 8, -8, 1, 8, 8]):
            seen = np.float32([[step]])
            buffer.add(seen, seen + 1, np.zeros(1), np.float32([reward]), np.array([step == 4]), [{}])
        samples = buffer.sample(200, normalizer)
        results.append(np.unique(np.hstack([samples.observations, samples.rewards]), axis=0))
    np.testing.assert_allclose(results[0], [[2, 1.25], [3, -1.5], [4, 1], [5, 3], [6, 2]], atol=1e-6)
    np.testing.assert_allclose(*results, atol=1e-6)

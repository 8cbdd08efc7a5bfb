import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.arrays.support import run_page
from tests.tasks.screens import Static

sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3.common import buffers, env_util, evaluation, vec_env  # noqa: E402

from fastrl.integrations.sb3 import ReplayBuffer, make_vec_env  # noqa: E402

torch.set_num_threads(1)


class Counter(gymnasium.Env):
    """Counts up from a random start. Action 1 terminates, and the third step is truncated."""

    action_space = spaces.Discrete(2)

    def __init__(self, as_dict=False):
        self.as_dict, count = as_dict, spaces.Box(0, 2**24, (1,))
        self.observation_space = spaces.Dict(count=count, age=spaces.Discrete(4)) if as_dict else count

    def observe(self):
        count = np.float32([self.start + self.age])
        return {"count": count, "age": self.age} if self.as_dict else count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.age = self.np_random.integers(2**23), 0
        return self.observe(), {"start": self.start}

    def step(self, action):
        self.age += 1
        return self.observe(), float(self.age), action == 1, self.age == 3, {"age": self.age}


def test_steps_equal_those_of_the_librarys_own_vector_env():
    ours, theirs = make_vec_env(Counter, 3, seed=1), env_util.make_vec_env(Counter, 3, seed=1)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    for actions in (np.random.default_rng(0).random((30, 3)) < 0.2).astype(int):
        results = ours.step(actions), theirs.step(actions)
        for info in results[0][3] + results[1][3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(*results)
        assert ours.unwrapped.reset_infos == theirs.reset_infos


def test_a_compiled_time_limit_is_marked_and_keeps_its_last_observation():
    envs = make_vec_env("Pendulum-v1", 2, seed=0, engine="compiled")
    first = envs.reset()
    steps = [envs.step(np.zeros((2, 1), np.float32)) for _ in range(200)]
    assert [bool(done.any()) for _, _, done, _ in steps] == [False] * 199 + [True]
    for before, info in zip(steps[-2][0], steps[-1][3], strict=True):
        assert (info["TimeLimit.truncated"], info["episode"]["l"]) == (True, 200)
        assert info["terminal_observation"][2] == pytest.approx(before[2] + 0.75 * before[1], abs=1e-4)
    envs.seed(0)
    np.testing.assert_equal(envs.reset(), first)
    with pytest.raises(AttributeError, match="engine='gymnasium'"):
        envs.set_attr("g", 1)


def test_ordinary_environments_can_be_reached():
    envs = make_vec_env("Pendulum-v1", 2, engine="gymnasium")
    envs.set_attr("g", 1, indices=1)
    assert envs.get_attr("g") == envs.env_method("get_wrapper_attr", "g") == [10, 1]
    assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True, True]
    envs.set_options({"x_init": 0.0, "y_init": 0.0})
    assert envs.reset().tolist() == [[1, 0, 0]] * 2


def rows_of(samples):
    columns = []
    for entry in samples:
        if entry is not None:
            columns += [entry[key] for key in sorted(entry)] if isinstance(entry, dict) else [entry]
    table = np.unique(torch.cat(columns, dim=1).numpy(), axis=0)
    return table, [column.dtype for column in columns]


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        (buffers.ReplayBuffer, {}),
        (buffers.ReplayBuffer, {"handle_timeout_termination": False}),
        (buffers.DictReplayBuffer, {}),
        (buffers.NStepReplayBuffer, {"n_steps": 2, "gamma": 0.5}),
    ],
)
def test_samples_equal_those_of_the_librarys_own_buffers(theirs, options):
    results = []
    for kind in (ReplayBuffer, theirs):
        envs = make_vec_env(lambda: Counter(theirs is buffers.DictReplayBuffer), 2)
        policy = "MultiInputPolicy" if theirs is buffers.DictReplayBuffer else "MlpPolicy"
        model = sb3.DQN(policy, envs, buffer_size=50, replay_buffer_class=kind, replay_buffer_kwargs=options, seed=0)
        samples = model.learn(80).replay_buffer.sample(3000)
        if samples.discounts is not None:
            samples = samples._replace(discounts=samples.discounts * (1 - samples.dones))
        results.append((model.replay_buffer.size(), *rows_of(samples)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("transposes", [False, True])
def test_stacked_frames_are_held_once(transposes):
    envs = vec_env.VecFrameStack(make_vec_env(lambda: Static((16, 16, 1), length=30), 2, seed=0), 4)
    envs = vec_env.VecTransposeImage(envs) if transposes else envs
    arguments = 400, envs.observation_space, envs.action_space, "cpu", 2
    ours, theirs = ReplayBuffer(*arguments), buffers.ReplayBuffer(*arguments)
    obs = envs.reset()
    for _ in range(100):
        new, reward, done, infos = envs.step(action := np.zeros(2, int))
        successors = np.array([info.get("terminal_observation", each) for info, each in zip(infos, new, strict=True)])
        for buffer in (ours, theirs):
            buffer.add(obs, successors, action, reward, done, infos)
        obs = new
    assert len(stored := pickle.dumps(ours)) < 1.5 * 200 * 16 * 16  # Whole stacks would take 4.

    def pairs(buffer):
        drawn = buffer.sample(4000)
        return {row.tobytes() for row in torch.cat([drawn.observations, drawn.next_observations], 1).numpy()}

    assert pairs(pickle.loads(stored)) == pairs(theirs)


def test_ppo_learns_on_compiled_environments():
    envs = make_vec_env("CartPole-v1", 32, engine="compiled")
    model = sb3.PPO("MlpPolicy", envs, n_steps=32, batch_size=256, learning_rate=2e-3, gamma=0.98, n_epochs=5, seed=0)
    originals = env_util.make_vec_env("CartPole-v1", 10, seed=1000)
    assert evaluation.evaluate_policy(model.learn(25_000), originals, 10)[0] > 150  # Random play scores 22.


class Match(gymnasium.Env):
    """Pays 1 for repeating the observation, a coin that flips at each step, until a time limit of 3."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.age = int(self.np_random.integers(2)), 0
        return self.coin, {}

    def step(self, action):
        reward, self.coin, self.age = float(action == self.coin), 1 - self.coin, self.age + 1
        return self.coin, reward, False, self.age == 3, {}


def test_dqn_learns_the_true_values_from_our_replay():
    settings = {"learning_rate": 3e-3, "train_freq": 1, "target_update_interval": 80, "gamma": 0.5}
    model = sb3.DQN("MlpPolicy", make_vec_env(Match, 4), replay_buffer_class=ReplayBuffer, seed=0, **settings)
    values = model.learn(1200).q_net(torch.tensor([0, 1])).detach()
    np.testing.assert_allclose(values, [[2, 1], [1, 2]], atol=0.05)


def test_sac_trains_under_normalisation_and_reloads_its_buffer(tmp_path):
    envs = vec_env.VecNormalize(make_vec_env("Pendulum-v1", 2))
    model = sb3.SAC("MlpPolicy", envs, replay_buffer_class=ReplayBuffer, buffer_size=999, batch_size=8, seed=0)
    model.learn(120).save_replay_buffer(tmp_path / "replay")
    raw = model.replay_buffer.sample(9)
    model.load_replay_buffer(tmp_path / "replay")
    normalized = model.replay_buffer.sample(9, envs)
    np.testing.assert_allclose(normalized.observations, envs.normalize_obs(raw.observations.numpy()))
    np.testing.assert_allclose(normalized.rewards, envs.normalize_reward(raw.rewards.numpy()))
    assert model.learn(10, reset_num_timesteps=False).replay_buffer.size() == 65


@pytest.mark.parametrize("algorithm", ["DDPG", "TD3"])
def test_deterministic_actors_train_on_worker_processes(algorithm):
    envs = make_vec_env("Pendulum-v1", 2, engine="gymnasium", workers=1)
    settings = {"replay_buffer_class": ReplayBuffer, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    model = getattr(sb3, algorithm)("MlpPolicy", envs, learning_starts=390, seed=0, **settings).learn(410)
    envs.close()
    assert [episode["l"] for episode in model.ep_info_buffer] == [200, 200]
    assert not model.replay_buffer.sample(2000).dones.any()


def test_the_docs_page_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert run_page("stable-baselines3.md").count(".learn(") == 3

"""What reaches the replay buffer, and when updates happen."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.graphs import seam
from tests.algorithms.off_policy import NO_UPDATES, nets, stored
from tests.toy_envs import Counter, Faulty, Sampler, aim


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_stores_the_same_transitions(mode):
    agent = fastrl.DQN(
        SyncVectorEnv([Counter], autoreset_mode=mode), train_every=4, gamma=0.5, n_step=1, **NO_UPDATES
    ).learn(4)
    rows = stored(agent)
    assert np.hstack([rows["obs"], rows["next_obs"]]).tolist() == [[0, 1], [1, 2], [0, 1], [1, 2]]
    assert rows["discount"].tolist() == [0.5, 0, 0.5, 0]
    assert agent.steps == 4


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0), ("both", 0)])
def test_n_step_returns_stop_at_an_ending_and_bootstrap_only_after_truncation(ending, discount):
    agent = fastrl.DQN(lambda: Counter(ending=ending), num_envs=2, n_step=3, gamma=0.5, train_every=8, **NO_UPDATES)
    rows = stored(agent.learn(8))
    first = rows["obs"][:, 0] == 0
    assert first.sum() == 4
    assert {*zip(rows["reward"][first], rows["discount"][first], rows["next_obs"][first, 0], strict=True)} == {
        (1.5, discount, 2)
    }


@pytest.mark.parametrize(("ending", "values"), [("truncated", [2, 2]), ("terminated", [1.5, 1])])
def test_values_see_through_a_time_limit(ending, values):
    # Under the time limit every observation is the same, so the last one has a value to bootstrap from.
    def make():
        env = Counter(ending=ending)
        return gymnasium.wrappers.TransformObservation(
            env, lambda x: x ** (ending == "terminated"), env.observation_space
        )

    agent = fastrl.DQN(make, gamma=0.5, n_step=1, learning_starts=64, target_update_every=64, epsilon=1).learn(2000)
    assert_allclose(agent.q_values([[ending == "truncated"], [1]]).T, [values] * 2, atol=0.05)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_target_moves_once_for_each_threshold_crossed(num_envs):
    agent = fastrl.DQN(
        "CartPole-v1",
        preset=False,
        hidden=(8,),
        num_envs=num_envs,
        train_every=10,
        gradient_steps=1,
        target_update_every=501,
        learning_starts=0,
        buffer_size=100,
    )
    targets = {nets(agent)["q_target"].tobytes()}
    agent.learn(5100, callback=lambda agent, _: targets.add(nets(agent)["q_target"].tobytes()))
    assert (agent.steps, agent.updates) == (5100, 510)
    assert len(targets) - 1 == agent.history[-1]["target_updates"] == 10


def test_more_environments_than_train_every_keep_the_ratio_and_compile_once(monkeypatch):
    agent = fastrl.DQN("CartPole-v1", preset=False, num_envs=7, train_every=3, gradient_steps=2, learning_starts=30)
    agent.learn(50)
    monkeypatch.setattr(seam.Signature, "trace_step", None)  # Any new trace of a graph would fail.
    fastrl.DQN("CartPole-v1", **{**vars(agent.settings), "seed": 1}).learn(50)
    agent.learn(154)
    assert (agent.steps, agent.updates) == (210, 2 * len(range(30, 211, 3)))


@pytest.mark.parametrize("algorithm", ["DQN", "DDPG"])
def test_collection_does_not_depend_on_the_threads(algorithm):
    env = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    options = {"num_envs": 8, "train_every": 4000, "param_noise": True, **NO_UPDATES}
    runs = []
    for threads in (1, 2):
        agent = getattr(fastrl, algorithm)(env, threads=threads, **options)
        agent.replay.warm_up.pretrained = True  # Acts by its network from the first step.
        runs.append(stored(agent.learn(4000)))
    for name, column in runs[0].items():
        assert_array_equal(column, runs[1][name])


def test_prioritised_replay_draws_the_surprising_transition_more_often():
    class Lottery(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 100.0 * (self.steps_taken == 5), *rest

    agent = fastrl.DQN(Lottery, prioritized_replay=True, n_step=1, learning_starts=0, buffer_size=256).learn(256)
    drawn = agent.replay.buffer.sample(4000, beta=1.0)
    jackpot = drawn["reward"] == 100
    assert jackpot.mean() > 8 / 256
    assert drawn["weights"][jackpot].max() < drawn["weights"][~jackpot].min()


@pytest.mark.parametrize(
    ("observations", "dtype"),
    [
        (spaces.Box(0, 255, (2, 3), np.uint8), np.uint8),
        (spaces.Dict(a=spaces.Discrete(2, start=4), b=spaces.Box(-1, 1, (4,), np.float64)), np.float32),
    ],
)
def test_any_observations_train_with_float64_actions_of_any_shape(observations, dtype):
    actions = spaces.Box(np.float64([[0, -2], [5, 1]]), np.float64([[1, 6], [5, 1 + 1e-8]]), dtype=np.float64)
    agent = fastrl.DDPG(
        lambda: Sampler(observations, actions), learning_starts=64, action_noise_std=2, preset="plain"
    ).learn(128)
    assert agent.updates == 128
    assert stored(agent)["obs"].dtype == dtype
    assert actions.contains(agent.policy.act(observations.sample()))


@pytest.mark.parametrize(
    ("algorithm", "space", "message"),
    [
        ("DQN", spaces.Box(-1, 1), "DQN needs Discrete actions.*DDPG, TD3, SAC, PPO or ES"),
        ("DDPG", spaces.Discrete(2), "DDPG needs Box actions.*DQN, PPO or ES"),
        ("TD3", spaces.MultiBinary(2), "TD3 needs Box actions.*use DQN, PPO or ES"),
        ("SAC", spaces.Box(0, np.inf), "finite bounds"),
    ],
)
def test_the_wrong_action_space_names_the_algorithms_that_fit(algorithm, space, message):
    with pytest.raises(ValueError, match=message):
        getattr(fastrl, algorithm)(lambda: Sampler(spaces.Box(0, 1), space))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffer_size": 10**13}, "buffer_size.*memory"),
        ({"param_noise_layers": ["l2"]}, "param_noise_layers 'l2'"),
        ({"tau": 0}, "tau must be above 0"),
        ({"ou_theta": 500}, "ou_theta"),
        ({"action_noise": "gausian"}, "did you mean 'gaussian'"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fastrl.DDPG(aim(), **options)


def test_a_critic_rate_of_zero_is_refused_before_training():
    agent = fastrl.DDPG(aim(), value_learning_rate="linear:1e-3,0", total_steps=128)
    with pytest.raises(ValueError, match=r"value_learning_rate.*total_steps"):
        agent.learn(256)
    assert agent.steps == 0


def test_a_nan_reward_stops_training_before_it_is_stored():
    agent = fastrl.DQN(lambda: Faulty("reward", after=70), **NO_UPDATES)
    with pytest.raises(fastrl.NonFiniteError, match=r"env 0.*reward"):
        agent.learn(200)
    assert len(stored(agent)["reward"]) == agent.steps == 64


def test_a_diverging_update_is_discarded():
    agent = fastrl.DDPG(aim(), learning_rate=1e30, learning_starts=0)
    before = agent.policy.weights
    with pytest.raises(fastrl.NonFiniteError, match="learning_rate"):
        agent.learn(64)
    assert_array_equal(agent.policy.weights, before)

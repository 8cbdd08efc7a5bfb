"""Faults that raise no error and only make a run learn less, in the cases that no component's own tests reach."""

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl import arrays
from tests.algorithms.off_policy import NO_UPDATES, set_outputs, stored
from tests.toy_envs import Counter, Sampler
from tests.training.support import assert_same_run, iterate, small_es, small_ppo


def tiny_ppo(env, **settings):
    """One minibatch an iteration, which is quick without XLA."""
    return small_ppo(env, **{"rollout_steps": 6, "epochs": 1} | settings)


class Overflowing(Counter):
    """Gives an infinite observation or reward from its step number `after` on."""

    def __init__(self, field, after):
        super().__init__()
        self.field, self.after = field, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        field = self.field if self.steps_taken >= self.after else None
        return observation + (np.inf if field == "observation" else 0), -np.inf if field == "reward" else reward, *rest


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_the_action_after_an_ending_is_ignored(engine):
    def play(third_action):
        envs = fastrl.make_vec("CartPole-v1", 1, env_kwargs={"max_episode_steps": 2}, engine=engine)
        envs.reset(seed=0)
        return [envs.step(np.array([action]))[:4] for action in (0, 0, third_action, 0)]

    np.testing.assert_equal(play(0), play(1))


def test_an_all_false_reset_mask_is_refused_for_python_environments():
    envs = fastrl.make_vec(lambda: Counter(5), 2, autoreset_mode="disabled")
    envs.reset(seed=0)
    envs.step(np.zeros(2, int))
    with pytest.raises((ValueError, AssertionError), match="reset_mask"):  # Gymnasium asserts this.
        envs.reset(options={"reset_mask": np.zeros(2, bool)})
    assert envs.step(np.zeros(2, int))[0].tolist() == [[2], [2]]


def test_dqn_plays_an_offset_action_and_learns_from_its_column():
    def make():
        return Sampler(spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=-1))  # It pays the action that it gets.

    agent = fastrl.DQN(make, epsilon=0, n_step=1, train_every=4, **NO_UPDATES)
    set_outputs(agent, "q", [5, 0, 0])
    assert agent.act([0.5]) == -1
    rows = stored(agent.learn(60))
    assert set(rows["action"].ravel()) == {0, 1, 2}
    np.testing.assert_array_equal(rows["reward"], rows["action"].ravel() - 1)


@pytest.mark.parametrize("algorithm", ["DDPG", "TD3"])
def test_a_tanh_actor_refuses_infinite_bounds(algorithm):
    actions = spaces.Box(np.float32([0, -np.inf]), np.float32([1, 1]))
    with pytest.raises(ValueError, match="finite bounds"):
        getattr(fastrl, algorithm)(lambda: Sampler(spaces.Box(0, 1), actions))


def test_bins_of_a_tiny_range_stay_apart():
    space, expected = spaces.Box(0, 1e-8, (1,), np.float64), np.linspace(0, 1e-8, 4)[:, None]
    np.testing.assert_allclose(arrays.ActionBins("uniform:4", space.low, space.high)(np.eye(4)), expected, rtol=1e-12)
    odds = np.array([0.1, 0.2, 0.3, 0.4])
    policy = fastrl.Policy(spaces.Box(0, 1, (1,)), space, hidden=(), action_head="uniform:4")
    policy = policy.with_weights([0, 0, 0, 0, *np.log(odds)])
    np.testing.assert_allclose(policy.query(np.zeros((4, 1)), "prob", action=expected)["prob"], odds, rtol=1e-5)


@pytest.mark.usefixtures("eager")
def test_ppo_trains_on_float64_spaces():
    observations, actions = spaces.Box(-1, 1, (2,), np.float64), spaces.Box(0.1, 0.7, (2,), np.float64)
    agent = tiny_ppo(lambda: Sampler(observations, actions))  # It insists on actions within their space.
    before = agent.policy.weights
    policy, rng = iterate(agent, 1).policy, np.random.default_rng(0)
    assert 0 < np.abs(policy.weights - before).max() < 0.01
    drawn = policy.act(rng.uniform(-1, 1, (50, 2)), rng=rng)
    assert (drawn.dtype, drawn.min(), drawn.max()) == (np.float64, 0.1, 0.7)


@pytest.mark.usefixtures("eager")
def test_65_samples_in_minibatches_of_64_leave_finite_weights():
    agent = tiny_ppo("CartPole-v1", num_envs=1, rollout_steps=65, batch_size=64)
    before = agent.policy.weights
    assert (iterate(agent, 1).steps, agent.updates) == (65, 2)
    assert 0 < np.abs(agent.policy.weights - before).max() < 0.01


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_time_limit_clears_an_agents_running_return(mode):
    envs = SyncVectorEnv([lambda: Counter(ending="truncated")] * 2, autoreset_mode=mode)
    agent = iterate(tiny_ppo(envs, gamma=0.5), 1)
    seen = arrays.RunningStats()
    seen.load_state_dict(agent.state_dict()["parts"]["reward_scaler"]["stats"])
    assert (seen.count, seen.mean, seen.var) == pytest.approx((agent.steps, 1.25, np.var([1, 1.5, 1, 1.5])))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_an_infinity_is_named_before_any_statistic_changes(field):
    envs = iter([Counter(), Overflowing(field, after=9)])
    agent = iterate(tiny_ppo(lambda: next(envs)), 1)

    def statistics():
        return agent.policy.observation_mean, agent.policy.observation_std, agent.state_dict()["parts"]["reward_scaler"]

    before = statistics()
    with pytest.raises(fastrl.NonFiniteError, match=f"env 1 returned a NaN or infinite {field}"):
        iterate(agent, 1)
    np.testing.assert_equal(statistics(), before)


@pytest.mark.usefixtures("eager")
def test_evaluation_reports_unscaled_returns_and_freezes_the_statistics():
    plain = iterate(tiny_ppo(Counter), 2)
    watched = iterate(tiny_ppo(Counter, eval_every=1, eval_episodes=2), 2, eval_env=Counter(9, reward=100.0))
    assert [row["eval_return"] for row in watched.history] == [900, 900]
    np.testing.assert_equal(watched.state_dict()["parts"], plain.state_dict()["parts"])
    np.testing.assert_array_equal(watched.policy.observation_mean, plain.policy.observation_mean)
    np.testing.assert_array_equal(watched.policy.weights, plain.policy.weights)


@pytest.mark.parametrize("fault", ["link", "more data than the file holds"])
def test_replay_files_get_the_checks_of_checkpoints(fault, tmp_path):
    path, buffer = tmp_path / "replay.h5", fastrl.ReplayBuffer(4, {"x": ((), "float32")})
    buffer.add(x=[1, 2, 3])
    buffer.save(path)
    with h5py.File(path, "r+") as file:
        if fault == "link":
            file["extra"] = h5py.ExternalLink("other.h5", "x")
        else:
            file.create_dataset("extra", (10**7, 10**7), "f4")
    with pytest.raises(fastrl.FileFormatError, match=fault):
        fastrl.ReplayBuffer.load(path)


def test_numpys_global_seed_and_a_spaces_sampler_decide_nothing():
    def runs(unrelated_seed):
        np.random.seed(unrelated_seed)  # noqa: NPY002
        env = Counter()
        env.action_space.seed(unrelated_seed)
        return iterate(small_es(), 2), stored(fastrl.DQN(env, **NO_UPDATES).learn(64))["action"]

    before = np.random.get_state()  # noqa: NPY002
    try:
        (es, warm_up), (other_es, other_warm_up) = runs(1), runs(2)
    finally:
        np.random.set_state(before)  # noqa: NPY002
    assert_same_run(es, other_es)
    np.testing.assert_array_equal(warm_up, other_warm_up)
    assert set(warm_up.ravel()) == {0, 1}

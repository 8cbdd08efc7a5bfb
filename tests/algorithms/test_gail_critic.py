"""What the critic and the recognition model are shown, and what they pay."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.networks.pairs import PairNetwork
from fastrl.rewards import Context, RewardSource
from fastrl.rewards.fitting import Fitted
from fastrl.rewards.pairs import Pairs
from fastrl.training.demonstrations import ExpertCycle, fitted
from tests.algorithms.imitation import episodes, small
from tests.training.support import iterate

LINE = spaces.Box(-np.inf, np.inf, (1,))


def constant_critic(score, **settings):
    with warnings.catch_warnings(action="ignore"):
        critic = small(**settings).reward_sources["critic"]
    state = critic.state_dict()
    state["network"]["weights"][:] = 0
    state["network"]["weights"][-1] = score
    critic.load_state_dict(state)
    return critic


def totals(critic):
    return np.add.reduceat(critic.score(episodes([5, 50])), [0, 5])


@pytest.fixture
def shown(monkeypatch):
    """The policy's and the expert's rows at each training, which is left out."""
    calls = []

    def fit(fitted, runner, loss, table, *_):
        calls.append((table.observations[table.valid], table.columns["expert"][table.valid]))

    monkeypatch.setattr(Fitted, "fit", fit)
    return calls


def test_an_undecided_critic_pays_for_length_only_in_its_positive_form():
    assert isinstance(constant_critic(0), RewardSource)
    assert totals(constant_critic(0)).tolist() == [0, 0]
    positive = totals(constant_critic(0, critic_reward="positive", absorbing_states=False))
    assert positive == pytest.approx(np.log(2) * np.array([5, 50]))


@pytest.mark.parametrize("settings", [{"critic_reward": "positive"}, {"critic": "wasserstein"}])
def test_absorbing_states_take_away_the_bias_of_any_constant_reward(settings):
    rewards = constant_critic(-3, gamma=0.9, **settings).score(episodes([5, 50]))
    short, long = (part @ 0.9 ** np.arange(len(part)) for part in np.split(rewards, [5]))
    assert short == pytest.approx(long)
    assert short == pytest.approx(10 * rewards[0])


@pytest.mark.parametrize(("expert_length", "last_reward"), [(100, 0), (2, 9 * 5)])
def test_terminating_pays_only_while_the_expert_does_it_more_often(monkeypatch, expert_length, last_reward):
    demos = fastrl.Demonstrations(np.ones((200, 4)), np.ones(200), lengths=[expert_length] * (200 // expert_length))
    critic = small(demonstrations=demos, gamma=0.9).reward_sources["critic"]
    monkeypatch.setattr(PairNetwork, "predict", lambda _, __, inputs, ___: inputs[:, 0])  # 5 if absorbing, else 0
    assert critic.score(episodes([10])) == pytest.approx([0] * 9 + [last_reward])


def test_the_positive_form_warns_once_where_lengths_vary():
    biased = {"critic_reward": "positive", "absorbing_states": False}
    with pytest.warns(UserWarning, match="pays for staying alive"):
        small(**biased)
    level = fastrl.Demonstrations(np.zeros((500, 4)), np.zeros(500))
    with warnings.catch_warnings(action="error"):
        small(env="Pendulum-v1", **biased)
        agent = small(demonstrations=level, **biased)
    with pytest.warns(UserWarning, match="pays for staying alive") as caught:
        iterate(agent, 2)
    assert len(caught) == 1


@pytest.mark.parametrize(("score", "positive"), [(100, 100), (-100, 0)])
def test_extreme_logits_give_finite_rewards(score, positive):
    steps = episodes([2])
    assert constant_critic(score).score(steps)[0] == score
    assert constant_critic(score, critic_reward="positive").score(steps)[0] == pytest.approx(positive)
    clipped = constant_critic(score, critic_clip_low=-1, critic_clip_high=1, gamma=0.5).score(steps)
    assert clipped.tolist() == [np.sign(score), 2 * np.sign(score)]


def test_scoring_leaves_dropout_off_and_changes_nothing():
    critic, steps = small(critic_dropout=0.5).reward_sources["critic"], episodes([9], np.eye(9, 4))
    before = critic.state_dict()
    np.testing.assert_array_equal(critic.score(steps), small().reward_sources["critic"].score(steps))
    np.testing.assert_equal(critic.state_dict(), before)


def test_each_pass_has_every_expert_row_once_in_a_new_order():
    cycle = ExpertCycle(10, 0)
    passes = np.concatenate([cycle.take(0, 4), cycle.take(4, 23), cycle.take(27, 3)]).reshape(3, 10)
    assert (np.sort(passes) == np.arange(10)).all()
    assert len({tuple(order) for order in passes}) == 3
    np.testing.assert_array_equal(ExpertCycle(10, 0).take(12, 5), passes[1, 2:7])


@pytest.mark.parametrize(("size", "ages"), [(0, {3}), (40, {2, 3})])
def test_replay_shows_the_latest_iterations_beside_as_many_expert_rows(shown, size, ages):
    options = {"critic_buffer_size": size, "critic_epochs": 3, "absorbing_states": False}
    critic = small(**options, normalize_critic_observations=False).reward_sources["critic"]
    for age in (1, 2, 3):
        critic.train(episodes([20], np.full((20, 4), age)))
    policy, expert = shown[-1]
    assert set(policy[:, 1]) == ages
    assert policy.shape == expert.shape == (60, 1 + 4 + 2)


def test_terminations_add_absorbing_rows_that_stay_out_of_the_statistics(shown):
    demos = fastrl.Demonstrations(np.ones((8, 4)), np.ones(8), lengths=[1] * 8)
    critic = small(demonstrations=demos, critic_epochs=4).reward_sources["critic"]
    critic.train(episodes([1] * 15, np.ones((15, 4))))
    for rows in shown[0]:
        assert 20 < (absorbing := rows[:, 0] > 0).sum() < 40
        assert not rows[absorbing, 1:].any()
        assert not rows[~absorbing, :5].any()  # A column without any spread gives 0.


def pairs_for(action_space, normalization="range"):
    return Pairs(Context(observation_space=LINE, action_space=action_space, observation_size=1), True, normalization)


@pytest.mark.parametrize(
    ("space", "normalization", "actions", "expected"),
    [
        (spaces.Discrete(3, start=-1), "standardized", [-1, 1], [[1, 0, 0], [0, 0, 1]]),
        (spaces.MultiDiscrete([2, 2]), "range", [[0, 1], [1, 1]], [[1, 0, 0, 1], [0, 1, 0, 1]]),
        (spaces.MultiBinary(2), "standardized", [[0, 1], [1, 1]], [[0, 1], [1, 1]]),
        (spaces.Box(np.float32([0, 3]), np.float32([8, 3])), "range", [[2, 3], [9, 3]], [[-0.5, 0], [1, 0]]),
        (spaces.Box(0, 8, (1,)), "standardized", [[2], [4]], [[-1], [1]]),
        (spaces.Box(0, 8, (1,)), "none", [[2], [4]], [[2], [4]]),
        (LINE, "range", [[2], [4]], [[-1], [1]]),
    ],
)
def test_observations_and_actions_are_normalised_apart(space, normalization, actions, expected):
    pairs = pairs_for(space, normalization)
    rows = pairs.rows(np.array([[100.0], [300.0]]), np.array(actions))
    pairs.stats.update(rows)
    np.testing.assert_allclose(pairs.scaled(rows), np.column_stack([[-1, 1], expected]), atol=1e-6)


def test_the_recognition_reward_is_q_itself():
    model = small("InfoGAIL", codes=4).reward_sources["recognition"]
    state = model.state_dict()
    state["network"]["weights"][-4:] = np.log([0.1, 0.2, 0.3, 0.4])
    model.load_state_dict(state)
    assert model.score(episodes([2], latents=np.eye(4)[[3, 1]])) == pytest.approx([0.4, 0.2], abs=0.01)
    gaussian = small("InfoGAIL", codes=1, code_distribution="gaussian").reward_sources["recognition"]
    assert gaussian.score(episodes([2], latents=np.array([[0.0], [1.0]]))) == pytest.approx([0.399, 0.242], abs=0.01)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.zeros((2, 3)), [0, 1], r"their observations have the shape \(3,\) each, but its space is Box"),
        ({"a": np.zeros((2, 4))}, [0, 1], "their observations have several parts"),
        (np.full((2, 4), 1e300), [0, 1], "their observations are too large for float32"),
        (np.zeros((2, 4)), [0, 2], r"actions hold 2, which is not in Discrete\(2\)"),
        (np.zeros((2, 4)), [0, 0.5], "actions hold 0.5"),
        (np.zeros((2, 4)), np.ones((2, 2)), "their actions are 2 numbers each but not one-hot"),
        (np.zeros((2, 4)), np.ones((2, 3)), r"their actions have the shape \(3,\) each"),
    ],
)
def test_demonstrations_that_do_not_fit_are_named(observations, actions, message):
    with pytest.raises(ValueError, match=f"the demonstrations do not fit the environment: {message}"):
        small(demonstrations=fastrl.Demonstrations(observations, actions))


def test_other_projects_shapes_fit():
    three, box = spaces.Discrete(3, start=1), spaces.Box(-1, 1, (1,))
    for given in ([1, 3], [[1], [3]], [[1, 0, 0], [0, 0, 1]]):
        expert = fitted(fastrl.Demonstrations(given, given), three, three, None)
        assert (expert.observations.tolist(), expert.actions.tolist()) == ([[1, 0, 0], [0, 0, 1]], [[1], [3]])
    assert fitted(fastrl.Demonstrations([0, 0], [0.5, 7]), box, box, None).actions.tolist() == [[0.5], [1]]


def test_which_episodes_terminated_comes_from_flags_or_else_from_the_time_limit():
    def ends(env, **options):
        demos = fastrl.Demonstrations(np.zeros((13, 4)), np.zeros(13), lengths=[2, 5, 5, 1], **options)
        critic = small(env=env, demonstrations=demos).reward_sources["critic"]
        return np.flatnonzero(critic._expert.terminated).tolist()

    assert ends("CartPole-v1") == [1, 6, 11]
    assert ends(lambda: gymnasium.make("CartPole-v1", max_episode_steps=5)) == [1]
    assert ends("CartPole-v1", extras={"terminated": np.arange(13) == 12}) == [12]

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.toy_envs import Counter

COUNT, TWO = Counter().observation_space, spaces.Discrete(2)


def randomised(observation_space, action_space, **options):
    policy, rng = fastrl.Policy(observation_space, action_space, **options), np.random.default_rng(0)
    policy = policy.with_weights(rng.normal(size=len(policy.weights)))
    size = len(policy.observation_mean)
    return policy.with_observation_stats(rng.normal(size=size), rng.uniform(0.3, 2, size), clip=2)


def echo(interval):
    """The top chooses 1 from the count 2 on, and the action is the code."""
    top = fastrl.Policy(COUNT, TWO, hidden=()).with_weights([0, 1, 0, -1.5])
    lowest = fastrl.Policy(spaces.Tuple([COUNT, TWO]), TWO, hidden=()).with_weights([0, 0, 50, 0, 0, 50, 0, 0])
    return fastrl.CodedPolicy([lowest, top], [interval])


@pytest.mark.parametrize(
    ("space", "codes"), [(spaces.Discrete(3), [2, 0]), (spaces.Box(-9, 9, (2,)), [[3, -1], [0, 1]])]
)
def test_a_code_can_be_passed_or_built_in(space, codes):
    lowest = randomised(spaces.Tuple([COUNT, space]), spaces.Box(-99, 99, (2,)), hidden=(5,))
    policy = fastrl.CodedPolicy([lowest, randomised(COUNT, space, initial_log_std=0.0)], [None])
    observations = np.float32([[0.5], [1]])
    actions = policy.act(observations, code=codes)
    np.testing.assert_array_equal(actions, lowest.act((observations, np.array(codes))))
    for row, code in enumerate(codes):
        np.testing.assert_allclose(policy.with_code(code).act(observations[row]), actions[row], rtol=1e-4)
        np.testing.assert_array_equal(policy.act(observations, code=code)[row], actions[row])


@pytest.mark.parametrize(("interval", "expected"), [(1, "0011111"), (3, "0001111"), (None, "0000000")])
def test_the_levels_choose_on_schedule_wherever_the_policy_plays(tmp_path, interval, expected):
    echo(interval).save(tmp_path / "policy.h5")
    policy, expected = pickle.loads(pickle.dumps(fastrl.load_policy(tmp_path / "policy.h5"))), list(map(int, expected))
    state, actions = None, []
    for count in [*range(7), *range(7)]:
        action, state = policy.step([count], state, episode_start=count == 0)
        actions.append(action)
    assert actions == 2 * expected
    assert fastrl.rollout(policy, Counter(7)).actions.tolist() == expected
    assert fastrl.record_demonstrations(policy, lambda: Counter(7), episodes=20).actions.tolist() == 20 * expected


def test_sampled_evaluation_does_not_depend_on_how_many_play_together():
    lowest = randomised(spaces.Tuple([spaces.Box(-9, 9, (4,)), TWO]), TWO, hidden=(3,))
    policy = fastrl.CodedPolicy([lowest, fastrl.Policy(lowest.observation_space[0], TWO, hidden=(200,))], [2])
    first, second = (
        fastrl.evaluate(policy, "CartPole-v1", episodes=9, deterministic=False, num_envs=n) for n in (2, 9)
    )
    assert first.returns.tolist() == second.returns.tolist()
    assert first.std > 0


def test_bad_input_is_named():
    policy = echo(2)
    lowest, top = policy.levels
    for call, message in [
        (lambda: policy.act([0]), "needs a code from Discrete"),
        (lambda: policy.query([0], "action"), "with_code"),
        (lambda: policy.with_code(2), r"code must be in Discrete\(2\); got 2"),
        (lambda: policy.with_code(np.nan), "code must be in"),
        (lambda: policy.act([[0], [1]], code=[0, 1, 0]), r"one for each of \(2,\) observations"),
        (lambda: policy.step([0], np.zeros(5)), "state has shape"),
        (lambda: fastrl.CodedPolicy([lowest], []), "number of levels must be at least 2"),
        (lambda: fastrl.CodedPolicy([top, top], [1]), "must see an observation and a code"),
        (lambda: fastrl.CodedPolicy([lowest, policy], [1]), "without codes"),
        (lambda: fastrl.CodedPolicy([lowest, top], [0]), "each interval must be at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert policy.step([0], [5, -1e9])[0] in (0, 1)  # A code from nowhere selects no column.

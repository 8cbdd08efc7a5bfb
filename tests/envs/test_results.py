"""Whatever an environment returns is read, refused or warned of."""

import decimal
import fractions
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import DictInfoToList

import fastrl
from fastrl._base import checks
from fastrl._base.values import as_array, number, truth
from fastrl.envs.source import EnvSource
from tests.toy_envs import Counter

POLICY = fastrl.Policy(Counter().observation_space, Counter().action_space)
FORMS = {
    "object": lambda make: make(),
    "wrapped": lambda make: TimeLimit(make(), 9),
    "vector": lambda make: SyncVectorEnv([make] * 2),
}


class Says(Counter):
    """Its second step returns `changes` in place of the usual values."""

    def __init__(self, **changes):
        super().__init__(length=3)
        self.changes = changes

    def step(self, action):
        names = ("observation", "reward", "terminated", "truncated", "info")
        usual = dict(zip(names, super().step(action), strict=True))
        return tuple((usual | self.changes if self.count[0] == 2 else usual).values())


class Tensor:
    """Like one with a gradient, which NumPy may not read."""

    def __init__(self, values):
        self.values = values
        self.shape = np.shape(values)

    def __array__(self, *_, **__):
        raise RuntimeError("detach it first")

    def tolist(self):
        return self.values

    def __repr__(self):
        return f"Tensor({self.values})"


def played(env, **options):
    result = fastrl.evaluate(POLICY, env, episodes=1, **options)
    return result.returns[0], result.lengths[0]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    "reward",
    [decimal.Decimal("2.5"), fractions.Fraction(5, 2), Tensor(2.5), [Tensor([2.5])], np.array([2.5], object)],
    ids=repr,
)
def test_a_reward_of_any_library(form, reward):
    assert played(form(lambda: Says(reward=reward))) == (4.5, 3)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("flag", "length"),
    [([False], 3), (None, 3), (Tensor([0.0]), 3), (decimal.Decimal(0), 3), (1, 2), (np.array([[True]]), 2)],
)
def test_a_flag_of_any_library(form, flag, length):
    assert played(form(lambda: Says(terminated=flag)))[1] == length


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize("flag", ["False", b"0", np.nan, [False, False], {"__all__": False}, Counter().close])
def test_what_is_true_only_by_accident_is_refused(form, name, flag):
    with pytest.raises(ValueError, match=f"{name} must be True or False"):
        played(form(lambda: Says(**{name: flag})))


@pytest.mark.parametrize("reward", ["1.0", None, 1j, np.timedelta64(1, "ns"), [1, 2], np.array(["1"], object)])
def test_what_is_no_number_is_refused(reward):
    with pytest.raises(ValueError, match="reward must be one number"):
        played(Says(reward=reward))


def test_an_observation_of_any_library():
    for observation in ([decimal.Decimal(7)], Tensor([7.0])):
        shown = fastrl.record_demonstrations(POLICY, Says(observation=observation), episodes=1).observations
        assert shown.ravel().tolist() == [0, 1, 7]


def test_rollout_and_make_vec_read_alike():
    episode = fastrl.rollout(POLICY, Says(reward=fractions.Fraction(1, 2), terminated=[False]))
    assert episode.rewards.tolist() == [1, 0.5, 1]
    envs = fastrl.make_vec(lambda: Says(terminated="False"))
    envs.reset()
    envs.step([0])
    with pytest.raises(ValueError, match="terminated must be"):
        envs.step([0])


def test_tensors_of_torch():
    torch = pytest.importorskip("torch")
    learned = torch.tensor([1.5], requires_grad=True)
    assert number("reward", learned * 2) == 3
    assert as_array(torch.ones(2, dtype=torch.bfloat16)).tolist() == [1, 1]
    assert truth("terminated", learned > 2) is False
    assert fastrl.arrays.softmax(learned).tolist() == [1]


def test_arguments_of_any_library():
    assert checks.real("gamma", decimal.Decimal("0.5")) == checks.real("gamma", Tensor(0.5)) == 0.5
    assert checks.integer("episodes", np.array(3)) == 3
    assert checks.boolean("deterministic", np.array(False)) is False
    with pytest.raises(TypeError, match="must be an integer"):
        checks.integer("episodes", np.array(2.5))


def test_the_columns_of_a_vector_are_read_alike():
    class Changed(VectorWrapper):
        def step(self, actions):
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            return observations, Tensor(rewards.tolist()), self.convert(terminated), truncated, infos

    envs = Changed(SyncVectorEnv([Counter] * 2))
    envs.convert = lambda flags: [True if flag else None for flag in flags]
    assert played(envs) == (2, 2)
    envs.convert = lambda flags: flags.astype(str)
    with pytest.raises(ValueError, match="terminated must be True or False"):
        played(envs)


class OldReset(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0]


class OldStep(Counter):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class Unseeded(Counter):
    def reset(self):
        return super().reset()[0]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("make", "method"), [(OldReset, "reset"), (Unseeded, "reset"), (OldStep, "step")])
def test_the_old_gym_interface_is_named(form, make, method):
    with pytest.raises((TypeError, ValueError), match=f"environment's {method} must return .* old Gym interface"):
        played(form(make))


@pytest.mark.parametrize(
    ("space", "observation"),
    [(spaces.Box(0, 1, (2,)), np.zeros(2, "f")), (spaces.Tuple([spaces.Discrete(2)] * 2), (0, 1))],
)
def test_a_bare_observation_of_two_parts_is_not_taken_for_a_pair(space, observation):
    env = Counter()
    env.observation_space = space
    env.reset = lambda **_: observation
    with pytest.raises(ValueError, match="old Gym interface"):
        fastrl.evaluate(fastrl.Policy(space, env.action_space), env)


def test_an_unpacking_error_in_the_users_own_code_is_left_alone():
    class Clumsy(Counter):
        def step(self, action):
            _, _ = [action]

    with pytest.raises(ValueError, match=r"^not enough values to unpack"):
        played(TimeLimit(Clumsy(), 5))


def test_an_info_that_is_no_dict():
    assert played(Says(info=None)) == (3, 3)
    with pytest.warns(UserWarning, match="the info from step is not read: it is a list"):
        assert played(Says(info=[{"action_mask": [0, 1]}])) == (3, 3)


def logged(env):
    """What the first episode of each environment gave as "score"."""
    source = EnvSource(env)
    stepper = source.open(source.fixed_num_envs, ["score"])
    stepper.reset([0] * stepper.num_envs)
    stepper.step(np.zeros((stepper.num_envs, 1)))
    return stepper.step(np.zeros((stepper.num_envs, 1))).info.ravel()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda envs: envs, DictInfoToList], ids=["columns", "list"])
def test_a_vectors_logged_values(mode, wrap):
    infos = [{"score": 0}, {"score": 0.5}, {"score": None}, {}, {"score": Tensor(2.0)}]
    makers = [lambda info=info: Says(terminated=True, info=info) for info in infos]
    np.testing.assert_array_equal(logged(wrap(SyncVectorEnv(makers, autoreset_mode=mode))), [0, 0.5, np.nan, np.nan, 2])


def test_a_single_environments_logged_values():
    assert np.isnan(logged(Says(terminated=True, info={"score": None}))).all()
    assert logged(Says(terminated=True, info=types.MappingProxyType({"score": 3}))) == [3]
    with pytest.raises(ValueError, match=r"info\['score'\] must be one number"):
        logged(Says(terminated=True, info={"score": "high"}))


def limited(steps=1500):
    return TimeLimit(Counter(length=10**6), steps)


def limit_of(env, **options):
    source = EnvSource(env, **options)
    source.open(1).close()
    return source.time_limit


class Counting(Counter):
    max_episode_steps = np.int64(1500)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (limited, 1500),
        (lambda: limited, 1500),
        (lambda: gymnasium.Wrapper(limited()), 1500),
        (lambda: TimeLimit(gymnasium.make("CartPole-v1"), 1500), 500),
        (lambda: Counting, 1500),
        (lambda: SyncVectorEnv([limited, lambda: limited(7)]), 1500),
        (lambda: SyncVectorEnv([limited, Counter]), None),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=1500), 1500),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=1500), 1500),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=-1), None),
        (lambda: fastrl.make_vec("CartPole-v1", 2, env_kwargs={"max_episode_steps": 1500}), 1500),
        (lambda: "Counter-v0", None),
        (Counter, None),
    ],
)
def test_the_time_limit_however_it_was_given(make, limit):
    assert limit_of(make()) == limit


def test_a_time_limit_inside_an_entry_point(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Inner-v0", gymnasium.envs.registration.EnvSpec("Inner-v0", limited))
    assert limit_of("Inner-v0") == 1500


def test_a_time_limit_in_other_processes():
    assert limit_of(lambda: TimeLimit(Counter(), 1500), workers=1) == 1500
    envs = AsyncVectorEnv([lambda: TimeLimit(Counter(), 1500)], context="spawn")
    assert limit_of(envs) == 1500
    assert not envs.closed
    envs.close()

"""Masks from every source, for every action space, wherever a policy plays."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FlattenObservation, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList

import fastrl
from fastrl.envs.masks import MaskCodec
from fastrl.envs.source import EnvSource

SOURCES = ["info", "observation", "method"]
NESTED = spaces.MultiDiscrete([[2, 3], [4, 2]])
SPACES = [spaces.Discrete(4, start=-1), spaces.MultiDiscrete([2, 3]), NESTED, spaces.MultiBinary((2, 3))]
pytestmark = pytest.mark.filterwarnings("error:an action mask")


def only(space, action):
    """The mask, as the space's `sample` takes it, that allows nothing else."""
    if isinstance(space, spaces.MultiBinary):
        return action
    if isinstance(space, spaces.Discrete):
        return np.eye(space.n, dtype=np.int8)[action - space.start]
    return tuple(only(space[i], action[i]) for i in range(len(action)))


def space_of(mask):
    return spaces.Tuple(map(space_of, mask)) if isinstance(mask, tuple) else spaces.Box(0, 2, mask.shape, np.int8)


class Strict(gymnasium.Env):
    """Allows one action at a time, and raises at any other. Episodes last 1 to 4 steps."""

    def __init__(self, source, space=SPACES[0], ending="terminated"):
        self.source, self.ending = source, ending
        self.action_space = copy.deepcopy(space)
        parts = {"action_mask": space_of(only(space, space.sample()))} if source == "observation" else {}
        self.observation_space = spaces.Dict(left=spaces.Discrete(5), **parts)
        if source == "method":
            self.action_masks = self.mask

    def mask(self):
        assert self.left or self.ending == "truncated", "the game is over"
        return only(self.action_space, self.allowed)

    def show(self):
        self.allowed = self.action_space.sample()
        mask = {"action_mask": only(self.action_space, self.allowed)}
        return {
            "left": self.left,
            **(mask if self.source == "observation" else {}),
        }, mask if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(int(self.np_random.integers(2**31)))
        self.left = int(self.np_random.integers(1, 5))
        return self.show()

    def step(self, action):
        assert np.array_equal(action, self.allowed), "a forbidden action was played"
        self.left -= 1
        observation, info = self.show()
        ended = self.left == 0
        return observation, 1.0, ended and self.ending == "terminated", ended and self.ending == "truncated", info


def policy_for(env):
    return fastrl.Policy(env.observation_space, env.action_space, hidden=(4,))


def play(policy, env, **options):
    result = fastrl.evaluate(policy, env, episodes=7, deterministic=False, **options)
    assert result.returns.tolist() == result.lengths.tolist()
    assert len(fastrl.record_demonstrations(policy, env, episodes=7, **options).lengths) == 7


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_and_space(source, space):
    env = Strict(source, space)
    play(policy_for(env), lambda: TimeLimit(Strict(source, space), 9))
    play(policy_for(env), SyncVectorEnv([lambda: Strict(source, space)] * 3))
    assert fastrl.rollout(policy_for(env), env).terminated


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda envs: envs, DictInfoToList], ids=["columns", "list"])
@pytest.mark.parametrize("source", SOURCES)
def test_vectors_in_every_mode(source, wrap, mode):
    """Those that have finished their episode step on, and must keep to their masks too."""
    play(policy_for(Strict(source)), wrap(SyncVectorEnv([lambda: Strict(source)] * 3, autoreset_mode=mode)))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("source", SOURCES)
def test_the_mask_after_a_time_out_is_that_of_the_last_state(source, mode):
    env = Strict(source, ending="truncated")
    given = SyncVectorEnv([lambda: env], autoreset_mode=mode) if mode else env
    shown = []
    show = env.show
    env.show = lambda: (show(), shown.append((env.left, env.allowed)))[0]
    stepper = EnvSource(given).open(1)
    stepper.reset([0])
    while not (step := stepper.step(np.array([[env.allowed]], float))).truncated[0]:
        pass
    assert step.successor_masks[0].tolist() == only(env.action_space, dict(shown)[0]).tolist()


def test_masks_in_other_processes():
    policy = policy_for(Strict("method"))
    assert fastrl.evaluate(policy, lambda: Strict("method"), workers=1, episodes=7).mean > 1
    envs = AsyncVectorEnv([lambda: Strict("method")], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    play(policy, envs)
    envs.close()


def test_a_vectors_own_method():
    class Asking(VectorWrapper):
        def action_masks(self):
            return np.array([only(env.action_space, env.allowed) for env in self.unwrapped.envs])

    play(policy_for(Strict("none")), Asking(SyncVectorEnv([lambda: Strict("none")] * 3)))


@pytest.mark.parametrize(
    ("algorithm", "source", "space", "settings"),
    [
        ("ES", "method", SPACES[3], {"population": 4, "noise_table_size": 100_000}),
        ("PPO", "observation", SPACES[3], {"rollout_steps": 16, "num_envs": 2}),
        ("DQN", "method", SPACES[0], {"learning_starts": 16, "batch_size": 8}),
    ],
)
def test_training(algorithm, source, space, settings):
    agent = getattr(fastrl, algorithm)(lambda: Strict(source, space), hidden=(4,), **settings).learn(64)
    assert agent.history[-1]["episode_return"] > 1
    if algorithm == "PPO":  # The loss knows that there was no choice.
        assert agent.history[-1]["entropy"] == 0


def test_acting_follows_the_observations_mask():
    env = Strict("observation")
    policy = policy_for(env)
    batch = {"left": np.ones(4, int), "action_mask": np.eye(4, dtype=np.int8)}
    assert policy.act(batch).tolist() == [-1, 0, 1, 2]
    assert policy.act({"left": 1, "action_mask": np.array([1, 1, 0, 0])}, mask=[0, 1, 1, 1]) == 0


def first_mask(env):
    return EnvSource(env).open(1).reset([0])[1][0].tolist()


def test_all_sources_apply_at_once():
    env = Strict("none")
    env.reset = lambda **_: ({"left": 1, "action_mask": [1, 0, 1, 1]}, {"action_mask": [0, 1, 1, 1]})
    env.action_masks = lambda: [True, True, False, True]
    assert first_mask(env) == [0, 0, 0, 1]


def test_none_is_no_mask():
    env = Strict("none")
    env.reset = lambda **_: ({"left": 1}, {"action_mask": None})
    env.action_masks = lambda: None
    assert first_mask(env) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.MultiBinary(3), [0, 1, 2], [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), [True, False, True, True], [1, 0, 1, 1]),
        (spaces.MultiBinary(2), [[1, 0], [1, 1]], [1, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [1, 0, 1]], [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 1]]), [0, 1, 1, 1]),
        (NESTED, ([0, 1], [1, 0, 0], [0, 0, 1, 1], [1, 0]), [0, 1, 1, 0, 0, 0, 0, 1, 1, 1, 0]),
    ],
)
def test_the_forms_of_a_mask(space, mask, flags):
    assert MaskCodec(space).rows("mask", mask, ()).tolist() == [flags]


def test_parts_of_the_wrong_lengths_are_refused():
    with pytest.raises(ValueError, match=r"parts of the lengths \[2, 3\]"):
        MaskCodec(spaces.MultiDiscrete([2, 3])).rows("mask", ([1, 1, 0], [0, 1]), ())


@pytest.mark.parametrize(
    ("space", "mask", "reason"),
    [
        (spaces.Box(-1, 1, (2,)), [1, 0], "needs a Discrete"),
        (spaces.Discrete(3), [1, 0], r"has shape \(2,\)"),
        (spaces.Discrete(2), [0, -np.inf], "only 0 and 1"),
        (spaces.Discrete(2), [0, 0], "forbids every action"),
        (spaces.MultiBinary(2), [True, False], "2 for either"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_warned_of(space, mask, reason):
    env = Strict("none")
    env.action_space = space
    env.reset = lambda **_: ({"left": 1}, {})
    env.action_masks = lambda: mask
    with pytest.warns(UserWarning, match=f"an action mask is not used.*action_masks.*{reason}"):
        assert all(first_mask(env))


def test_a_flattened_mask_is_warned_of_also_from_a_worker():
    source = EnvSource(lambda: FlattenObservation(Strict("observation")), workers=1)
    stepper = source.open(1)
    with pytest.warns(UserWarning, match="a wrapper hides"):
        stepper.reset([0])
    stepper.close()

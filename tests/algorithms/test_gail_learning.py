"""Short runs. bench/imitation.py has longer ones over several seeds."""

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl
from fastrl.policies.policy import actor_of
from tests.algorithms.imitation import small

TIMES = np.tile(np.arange(8), 20)
RATES = {"learning_rate": 0.01, "critic_learning_rate": 0.01}
QUICK = {**RATES, "recognition_learning_rate": 0.01, "gamma": 0.5, "entropy_coef": 0.1}


class Clock(gymnasium.Env):
    """Shows whether half of its eight steps are over, in the shapes of CartPole, whose compiled updates it shares."""

    observation_space, action_space = spaces.Box(-9, 9, (4,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(4, self.time >= 4, np.float32), 0.0, False, self.time == 8, {}


def clock_expert(actions):
    return fastrl.Demonstrations(np.repeat(TIMES[:, None] >= 4, 4, axis=1), actions, lengths=[8] * 20)


def played(policy):
    return fastrl.record_demonstrations(policy, Clock, episodes=1).actions.tolist()


def test_gail_copies_an_expert_that_fails_on_purpose():
    """It pushes the cart away from under the pole, which falls after 9 steps. Random play lasts 22."""
    untrained = small().policy
    expert = fastrl.Policy(untrained.observation_space, untrained.action_space, hidden=())
    demos = fastrl.record_demonstrations(expert.with_weights([0, 0, 0, 0, 0, -1, 0, 0, 0, 0]), "CartPole-v1")
    agent = small(demonstrations=demos, **RATES).learn(6000)
    assert fastrl.evaluate(agent.policy, "CartPole-v1", deterministic=False).mean < 12


def test_infogail_finds_two_modes_and_the_code_selects_between_them():
    modes = np.arange(len(TIMES)) // 8 % 2
    demos = clock_expert(np.where(TIMES < 4, 1, modes))
    agent = small("InfoGAIL", Clock, demonstrations=demos, **QUICK | {"learning_rate": 0.003}).learn(15_000)
    first, second = (played(agent.policy.with_code(code)) for code in (0, 1))
    assert sorted([first, second]) == [[1, 1, 1, 1, 0, 0, 0, 0], [1] * 8]
    guesses = agent.recognize(demos.observations, demos.actions).argmax(axis=1)
    np.testing.assert_array_equal(guesses[TIMES >= 4], (modes == second[-1])[TIMES >= 4])


def test_a_higher_level_learns_to_switch_a_frozen_one():
    lowest, top = small("HGAIL").policy.levels
    weights = lowest.weights * 0
    parts = actor_of(lowest).spec.named(weights)
    parts["l0/w"][4:, :2], parts["out/w"][:2] = np.eye(2), 20 * np.eye(2)  # Its action is its code.
    frozen = {"initial_policy": fastrl.CodedPolicy([lowest.with_weights(weights), top], [2]), "level_ends": (0, 999)}
    agent = small("HGAIL", Clock, demonstrations=clock_expert(TIMES < 4), code_interval=2, **frozen, **QUICK)
    assert played(agent.learn(8000).policy) == [1, 1, 1, 1, 0, 0, 0, 0]
    np.testing.assert_array_equal(agent.policy.weights, weights)

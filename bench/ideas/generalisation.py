"""PPO's two options for generalisation, scored where it has not trained.

Relearning needs its distillation, but it does no better than plain PPO on the held-out levels. The paper's gains come
from runs some hundred times longer, with convolutional networks.

The adversary's task has a small but exact difference between two sensors, which drift destroys. On a task with many
weak sensors instead, adversarial observations gave no gain.
"""

import functools
from functools import partial

import numpy as np
from gymnasium import spaces

from bench.ideas.idea import Idea, final_return, task

PPO = {"hidden": (32, 32), "epochs": 4, "batch_size": 256, "learning_rate": 1e-3, "rollout_steps": 128}
TRAINING_LEVELS = 30
SCENERY = 12
_rng = np.random.default_rng(0)
# A level is a start, a goal, and scenery that has nothing to do with either.
LEVELS = np.column_stack([_rng.uniform(-1, 1, (1000, 4)), _rng.normal(size=(1000, SCENERY))])


def _level_reset(state, obs, rng):
    level = LEVELS[rng.integers(int(state[2]), int(state[3]))]
    for i in range(len(obs)):
        obs[i] = level[i]


def _level_step(state, action, obs, rng):
    axis = int(action[0]) // 2
    obs[axis] += 0.2 * (2 * (action[0] % 2) - 1)
    arrived = max(abs(obs[0] - obs[2]), abs(obs[1] - obs[3])) < 0.25
    return 1.0 * arrived, arrived


@functools.cache
def levels(first, stop):
    """Walk to the level's goal, which pays 1."""
    return task(_level_reset, _level_step, [0, 0, first, stop], 4 + SCENERY, spaces.Discrete(4), 25)


def held_out(seed, **settings):
    training = partial(levels, 0, TRAINING_LEVELS)
    test = partial(levels, TRAINING_LEVELS, len(LEVELS))
    return final_return("PPO", training, seed, test, total_steps=300_000, gamma=0.95, **PPO, **settings)


def _sensors_reset(state, obs, rng):
    state[0] = 2 * rng.integers(0, 2) - 1
    common = rng.normal(0.0, 1.0)
    obs[0] = state[0] + rng.normal(0.0, 0.8)
    obs[1] = common + 0.15 * state[0]
    obs[2] = common - 0.15 * state[0]
    for i in range(len(obs)):
        obs[i] += state[1] * rng.normal(0.0, 1.0)


def _sensors_step(state, action, obs, rng):
    return 1.0 * (2 * action[0] - 1 == state[0]), True


@functools.cache
def sensors(drift):
    """Tell a sign from a noisy sensor, or from a small but exact difference of two others.

    Each sensor has an offset whose deviation is `drift`.
    """
    return task(_sensors_reset, _sensors_step, [0, drift], 3, spaces.Discrete(2), 1)


def shifted(seed, **settings):
    return final_return("PPO", partial(sensors, 0), seed, partial(sensors, 0.4), total_steps=40_000, **PPO, **settings)


_HELD_OUT = "Levels: success on held-out ones"
_relearned = partial(held_out, relearn_phases=2)
IDEAS = {
    "relearning-distillation": Idea(
        _relearned, partial(_relearned, relearn_distillation_coef=0.0), "`relearn_distillation_coef=0`", _HELD_OUT
    ),
    "relearning-phases": Idea(_relearned, held_out, "Plain PPO", _HELD_OUT),
    "adversarial-observations": Idea(
        partial(
            shifted, adversarial_iterations=5, adversarial_step_size=0.1, adversarial_penalty=2.0, adversarial_share=1.0
        ),
        shifted,
        "Plain PPO",
        "Sensors: success once they drift",
    ),
}

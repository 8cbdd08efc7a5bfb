"""Compiled tasks that need memory or sight. bench/abilities.py trains on them too."""

import dataclasses

import numpy as np
from gymnasium import spaces

import fastrl

DELAY, SIDE = 5, 10


def _recall_reset(state, obs, rng):
    obs[0] = state[0] = 2 * rng.integers(0, 2) - 1


def _recall_step(state, action, obs, rng):
    state[1] += 1
    obs[0], obs[1] = 0, state[1] == DELAY
    answer = action[0] if state[2] else 2 * action[0] - 1
    return (answer * state[0] if state[1] > DELAY else 0.0), state[1] > DELAY


def recall(continuous=False):
    """Shows -1 or 1 once, and five steps later pays that times the action. Without memory, 0 on average."""
    return fastrl.CompiledEnv(
        _recall_reset,
        _recall_step,
        initial_state=[0, 0, continuous],
        observation_space=spaces.Box(-1, 1, (2,)),
        action_space=spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2),
        max_episode_steps=DELAY + 1,
    )


def _late_reset(state, obs, rng):
    state[0] = 2 * rng.integers(0, 2) - 1


def _late_step(state, action, obs, rng):
    state[1] += 1
    obs[0] = state[0] * (state[1] == state[2])
    obs[1] = state[1] == state[3]
    return (action[0] * state[0] if state[1] > state[3] else 0.0), state[1] > state[3]


def late_cue(cue=5, question=6):
    """As the continuous `recall`, with the cue and the question at those steps."""
    return dataclasses.replace(
        recall(continuous=True),
        reset=_late_reset,
        step=_late_step,
        initial_state=[0, 0, cue, question],
        max_episode_steps=question + 1,
    )


def _draw(state, obs):
    for i in range(len(obs)):
        obs[i] = 0
    obs[(SIDE - 1) * SIDE + int(state[2] + 0.5)] = 128
    obs[int(state[1]) * SIDE + int(state[0])] = 255


def _catch_reset(state, obs, rng):
    state[0], state[2] = rng.integers(0, SIDE), rng.integers(0, SIDE)
    _draw(state, obs)


def _catch_step(state, action, obs, rng):
    state[1] += 1
    state[2] = min(max(state[2] + action[0], 0), SIDE - 1)
    _draw(state, obs)
    landed = state[1] == SIDE - 1
    return (1.0 if landed and abs(state[2] - state[0]) <= 1 else 0.0), landed


def catch(continuous=False):
    """A ball falls through a 10x10 image, and pays 1 if the paddle ends within a pixel of it. Blind, 0.3 at best."""
    return fastrl.CompiledEnv(
        _catch_reset,
        _catch_step,
        initial_state=[0, 0, 0],
        observation_space=spaces.Box(0, 255, (SIDE, SIDE), np.uint8),
        action_space=spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1),
        max_episode_steps=SIDE,
    )


def catch_demonstrations(episodes):
    """Of a player who moves the paddle straight under the ball."""
    envs = fastrl.make_vec(catch(), episodes)
    images, _ = envs.reset(seed=0)
    seen = []
    moves = []
    for _ in range(SIDE - 1):
        seen.append(images)
        moves.append(np.sign((images == 255).any(axis=1).argmax(axis=1) - images[:, -1].argmax(axis=1)))
        images, *_ = envs.step(moves[-1])
    observations = np.stack(seen, axis=1).reshape(-1, SIDE, SIDE)
    terminated = np.tile(np.arange(SIDE - 1) == SIDE - 2, episodes)
    return fastrl.Demonstrations(observations, np.stack(moves, axis=1).ravel(), extras={"terminated": terminated})


def _spot_step(state, action, obs, rng):
    return 1 - abs(action[0] - (2 * state[0] / (SIDE - 1) - 1)), True


def spot():
    """The first image of `catch`. It pays 1 less the action's distance from the ball. Blind, 0.44 at best."""
    return dataclasses.replace(catch(continuous=True), step=_spot_step)

"""One task with named parts, masks and logged values, written once for Gymnasium and once as a compiled environment.

Nothing in it is random, so the two agree to the bit. A forbidden move raises an error.
"""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl

SIDE = 3
LIMIT = 6
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
PARTS = {
    "board": spaces.Box(0, 1, (SIDE, SIDE)),
    "last": spaces.Discrete(5, start=-1),
    "place": spaces.Dict({"cell": spaces.MultiDiscrete([SIDE, SIDE]), "offset": spaces.Box(-9, 9, (2,), np.float64)}),
}


def is_inside(row, column):
    return 0 <= row < SIDE and 0 <= column < SIDE


def show(state, obs, info):
    row = int(state[0])
    column = int(state[1])
    obs["board"][row, column] = 1
    obs["place"]["cell"] = (row, column)
    obs["place"]["offset"] = (SIDE - 1 - row, SIDE - 1.0 - column)
    for move in range(4):  # At the end nothing is allowed, as in many games.
        info["action_mask"][move] = is_inside(row + MOVES[move][0], column + MOVES[move][1]) and state[2] < LIMIT


def reset(state, obs, rng, info):
    info["arrival"] = math.nan
    show(state, obs, info)


def step(state, action, obs, rng, info):
    move = int(action[0])
    if not info["action_mask"][move]:
        raise ValueError("a forbidden move")
    state[0] += MOVES[move][0]
    state[1] += MOVES[move][1]
    state[2] += 1
    obs["last"] = move
    show(state, obs, info)
    info["downs"] += move == 1
    arrived = state[0] == state[1] == SIDE - 1
    if arrived:
        info["is_success"] = True
        info["arrival"] = state[2]
    return 1.0 if arrived else -0.125, arrived


def compiled_maze(parts=PARTS):
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, 0],
        observation_space=spaces.Dict(list(parts.items())),
        action_space=spaces.Discrete(4),
        max_episode_steps=LIMIT,
        info_keys=["downs", "is_success", "action_mask", "arrival"],
    )


class Maze(gymnasium.Env):
    observation_space = spaces.Dict(PARTS)
    action_space = spaces.Discrete(4)
    max_episode_steps = LIMIT

    def reset(self, *, seed=None, options=None):
        self.path = [np.zeros(2, int)]
        self.moves = [-1]
        return self._seen()

    def step(self, action):
        assert is_inside(*(self.path[-1] + MOVES[action]))
        self.path.append(self.path[-1] + MOVES[action])
        self.moves.append(action)
        observation, info = self._seen()
        return observation, 1.0 if info["is_success"] else -0.125, info["is_success"], len(self.path) > LIMIT, info

    def _seen(self):
        cell = self.path[-1]
        board = np.zeros((SIDE, SIDE), np.float32)
        board[tuple(np.transpose(self.path))] = 1
        mask = np.array([is_inside(*(cell + move)) and len(self.path) <= LIMIT for move in MOVES], np.int8)
        arrived = bool((cell == SIDE - 1).all())
        info = {"downs": self.moves.count(1), "is_success": arrived, "action_mask": mask}
        info |= {"arrival": len(self.path) - 1} if arrived else {}
        return {"board": board, "last": self.moves[-1], "place": {"cell": cell, "offset": SIDE - 1.0 - cell}}, info

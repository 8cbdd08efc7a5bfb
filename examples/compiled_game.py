"""Tic-tac-toe as a compiled game, so that self-play runs in the kernel. It trains in a few seconds."""

import numpy as np
from gymnasium import spaces

import fastrl

LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])
EMPTY = -1


def show(squares, player, obs):
    """The board from that player's side: a plane of its own marks, and one of the other's."""
    for square in range(9):
        obs["observation"][square // 3, square % 3, 0] = squares[square] == player
        obs["observation"][square // 3, square % 3, 1] = squares[square] == 1 - player
        obs["action_mask"][square] = squares[square] == EMPTY


def reset(state, obs, rng, info):  # The state holds the player whose mark is on each square.
    show(state, 0, obs)


def step(state, action, obs, rng, info):
    mover = info["player"]
    state[int(action[0])] = mover
    info["player"] = 1 - mover  # A game in which a player moves again would leave this as it is.
    show(state, 1 - mover, obs)
    for line in range(len(LINES)):
        if state[LINES[line, 0]] == state[LINES[line, 1]] == state[LINES[line, 2]] == mover:
            return 1.0, True  # The mover's reward. The other player gets its opposite.
    return 0.0, state.min() > EMPTY


# It has the spaces of PettingZoo's classic/tictactoe-v3, so a policy of either plays the other.
TIC_TAC_TOE = fastrl.CompiledGame(
    reset,
    step,
    initial_state=[EMPTY] * 9,
    observation_space=spaces.Dict(
        {"observation": spaces.Box(0, 1, (3, 3, 2), np.int8), "action_mask": spaces.Box(0, 1, (9,), np.int8)}
    ),
    action_space=spaces.Discrete(9),
    max_episode_steps=9,
)

# With an id, saved files can name the game: fastrl train selfplay compiled_game:TicTacToe-v0
fastrl.register("TicTacToe-v0", TIC_TAC_TOE)

if __name__ == "__main__":
    agent = fastrl.SelfPlay("TicTacToe-v0").learn(490_000, progress=True)
    for opponent, result in agent.evaluate_opponents(episodes=1000).items():
        print(f"against {opponent}: {result.summary}, {result.rating:+.0f} Elo")

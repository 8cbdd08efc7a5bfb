"""Play tic-tac-toe in the terminal, against a policy that has learned it by self-play.

python examples/play_tic_tac_toe.py           # trains one first, which takes a minute or two
python examples/play_tic_tac_toe.py runs/ttt  # after: fastrl train selfplay classic/tictactoe-v3 --out runs/ttt
"""

import itertools
import sys

import numpy as np
import pettingzoo

import fastrl

GAME = "classic/tictactoe-v3"
MARKS = {"player_1": "X", "player_2": "O"}


def draw(squares):
    print("\n" + "\n---+---+---\n".join(" " + " | ".join(squares[row : row + 3]) for row in (0, 3, 6)) + "\n")


def ask(mask):
    free = [str(square + 1) for square in np.flatnonzero(mask)]
    while (answer := input(f"Your move ({', '.join(free)}, or q to quit): ").strip().lower()) not in free:
        if answer == "q":
            raise EOFError
        print("That is not a free square.")
    return int(answer) - 1


def play(team, env, person):
    """One game, in which the person is that player. Returns the person's reward."""
    squares = list("123456789")
    state = None  # What a recurrent policy remembers.
    env.reset()
    for player in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        if player == person:
            draw(squares)
            result = reward
        if terminated or truncated:
            env.step(None)
            continue
        if player == person:
            action = ask(observation["action_mask"])
        else:
            action, state = team.policy_for(player).step(observation, state, mask=observation["action_mask"])
            print(f"The policy takes {action + 1}.")
        squares[action] = MARKS[player]
        env.step(action)
    return result


def main(path=None):
    team = fastrl.load_policy(path) if path else fastrl.SelfPlay(GAME).learn(490_000, progress=True).policy
    env = pettingzoo.make("aec", GAME)
    try:
        for person in itertools.cycle(env.possible_agents):
            print(f"\nYou are {MARKS[person]}, and X begins.")
            print({1: "You win!", 0: "A draw.", -1: "You lose."}[play(team, env, person)])
    except (EOFError, KeyboardInterrupt):
        print("\nGoodbye.")


if __name__ == "__main__":
    main(*sys.argv[1:2])

"""Trains SelfPlay on tic-tac-toe with its defaults, and counts the games that it loses to random play from each seat.

    python bench/self_play.py                # trains on examples/compiled_game.py
    python bench/self_play.py --pettingzoo   # trains on PettingZoo's game

The deterministic policy is always scored in PettingZoo's game. The exit status is 1 unless four of the five seeds lose
under 2% from both seats.

Both games play the same moves from the same seed, but training on PettingZoo's takes about 20 times as long.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path

import fastrl

GAME = "classic/tictactoe-v3"
STEPS = 499_712  # The whole iterations within 500,000.
GAMES_PER_SEAT = 1000
MOST_LOST = 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pettingzoo", action="store_true", help="train on PettingZoo's game too")
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    example = Path(__file__).parents[1] / "examples" / "compiled_game.py"
    game = GAME if options.pettingzoo else runpy.run_path(str(example))["TIC_TAC_TOE"]

    print("| Seed | Steps | Moving first | Moving second | CPU seconds |\n|--:|--:|---|---|--:|")
    reached = 0
    for seed in range(options.first_seed, options.first_seed + 5):
        started = time.process_time()
        agent = fastrl.SelfPlay(game, seed=seed, threads=1).learn(options.steps)
        seconds = time.process_time() - started
        seats = fastrl.evaluate(agent.policy, GAME, opponent="random", episodes=2 * GAMES_PER_SEAT, seed=seed).by_seat
        reached += all(result.loss_rate < MOST_LOST for result in seats.values())
        records = " | ".join(result.summary for result in seats.values())
        print(f"| {seed} | {agent.steps:,} | {records} | {seconds:.0f} |", flush=True)
    sys.exit(0 if reached >= 4 else 1)


if __name__ == "__main__":
    main()

"""From all that happens to an agent to its transitions, each from one of its moves to its next turn or its end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor


class Moves(NamedTuple):
    """The fields of a Batch that are known once a move is `made`. Elsewhere only the rewards are read."""

    made: np.ndarray
    rewards: np.ndarray  # what the agent got at that step, whoever moved
    observations: np.ndarray
    masks: np.ndarray
    samples: np.ndarray
    log_probs: np.ndarray
    episode_steps: np.ndarray
    memories: np.ndarray
    next_memories: np.ndarray

    @classmethod
    def blank(cls, shape: tuple[int, ...], actor: Actor, inputs: int, dtype: DTypeLike, mask_size: int) -> "Moves":
        memory = (*shape, actor.spec.memory_size)
        return cls(
            made=np.zeros(shape, bool),
            rewards=np.zeros(shape),
            observations=np.zeros((*shape, inputs), dtype),
            masks=np.zeros((*shape, mask_size), bool),
            samples=np.zeros((*shape, actor.action_size), np.float32),
            log_probs=np.zeros(shape, np.float32),
            episode_steps=np.zeros(shape, np.int64),
            memories=np.zeros(memory, np.float32),
            next_memories=np.zeros(memory, np.float32),
        )


class Timeline(NamedTuple):
    """One agent in consecutive steps of several games. Every array starts with the axes (T, N)."""

    moves: Moves
    acts_next: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    seen: np.ndarray  # where it has a successor
    successors: np.ndarray

    @classmethod
    def around(cls, moves: Moves) -> "Timeline":
        """The rest is blank."""
        acts_next, terminated, truncated, seen = (np.zeros_like(moves.made) for _ in range(4))
        return cls(moves, acts_next, terminated, truncated, seen, np.zeros_like(moves.observations))


def transitions(timeline: Timeline, waiting: Moves, rows: int) -> tuple[Batch, Moves]:
    """A column of that many `rows` for each game, with the padding last, and the moves that still wait.

    A move waits for the agent's next turn or its end, and gathers all its rewards until then. Those that were
    `waiting` before the timeline have a row for each game. An agent that is truncated without seeing anything
    has its own last observation for a successor.
    """
    moves = Moves(*(np.concatenate([first[None], rest]) for first, rest in zip(waiting, timeline.moves, strict=True)))
    length, width = moves.made.shape
    times = np.arange(length)[:, None]
    games = np.arange(width)
    closes = np.pad(timeline.acts_next | timeline.terminated | timeline.truncated, ((1, 0), (0, 0)))
    next_close = np.minimum.accumulate(np.where(closes, times, length)[::-1])[::-1]
    last_move = np.maximum.accumulate(np.where(moves.made, times, 0))
    is_owed = moves.made[last_move, games] & (next_close[last_move, games] >= times)
    sums = np.bincount((last_move * width + games)[is_owed], moves.rewards[is_owed], length * width)
    moves = moves._replace(rewards=sums.astype(np.float64).reshape(length, width))

    is_closed = moves.made & (next_close < length)
    opened = np.nonzero(is_closed)
    closed = next_close[opened] - 1, opened[1]
    places = is_closed.cumsum(axis=0)[opened] - 1, opened[1]

    def laid_out(values: np.ndarray) -> np.ndarray:
        grid = np.zeros((rows, width, *values.shape[1:]), values.dtype)
        grid[places] = values
        return grid

    columns = {name: laid_out(array[opened]) for name, array in moves._asdict().items()}
    successors = np.where(timeline.seen[closed][:, None], timeline.successors[closed], moves.observations[opened])
    batch = Batch(
        valid=columns.pop("made"),
        next_observations=laid_out(successors),
        terminated=laid_out(timeline.terminated[closed]),
        truncated=laid_out(timeline.truncated[closed]),
        episode_returns=np.zeros((rows, width)),  # Returns are counted by the game.
        next_masks=np.zeros((rows, width, 0), bool),
        **columns,
    )
    latest = last_move[-1], games
    still_waiting = Moves(*(array[latest] for array in moves))._replace(made=(moves.made & ~is_closed)[latest])
    for array in still_waiting:
        array[~still_waiting.made] = 0
    return batch, still_waiting

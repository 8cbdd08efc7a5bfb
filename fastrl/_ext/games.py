"""Self-play on a compiled game: the fused rollout, with a network, a memory and a random stream for each player."""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.env_calls import (
    BAD_OUTPUT,
    RUNNING,
    TERMINATED,
    Episodes,
    Slot,
    Task,
    copy_logged,
    load_slot,
    reset_slot,
    step_slot,
    store_slot,
)
from fastrl._ext.heads import Head, draw, recall, retain, to_action
from fastrl._ext.intrinsics import claim_next
from fastrl._ext.jit import inlined, kernel
from fastrl._ext.network import Network
from fastrl._ext.rollout import Batch, Workspace, fail, record_result, record_start
from fastrl._ext.streams import unit

# The fault of a game that names no player to move.
BAD_PLAYER = BAD_OUTPUT + 1


class Versions(NamedTuple):
    """Networks of one shape, by (version, player). Version 0 is the present one, and the others are past ones."""

    packed: np.ndarray
    shifts: np.ndarray
    scales: np.ndarray


class Seats(NamedTuple):
    """What each player has in each running game, by (game, player)."""

    lineups: np.ndarray  # its version
    streams: np.ndarray
    moves: np.ndarray
    returns: np.ndarray
    memories: np.ndarray
    lineup_streams: np.ndarray  # by game


class Turns(NamedTuple):
    """What a Batch of moves lacks. Its rewards are the mover's, and its returns the first player's."""

    players: np.ndarray
    next_players: np.ndarray  # as the game gave them, also at its end
    lineups: np.ndarray
    lengths: np.ndarray  # of the game so far
    logged: np.ndarray


@inlined
def draw_lineup(stream: np.ndarray, versions: int, past_share: float, lineup: np.ndarray) -> None:
    """The present version has every seat or, in that share of the games, one of them among past versions."""
    meets_past = unit(stream) < past_share and versions > 1
    for seat in range(len(lineup)):
        lineup[seat] = 1 + int(unit(stream) * (versions - 1)) if meets_past else 0
    lineup[int(unit(stream) * len(lineup))] = 0


@kernel
def draw_lineups(games: np.ndarray, streams: np.ndarray, versions: int, past_share: float, lineups: np.ndarray) -> None:
    for game in games:
        draw_lineup(streams[game:], versions, past_share, lineups[game])


@inlined
def _vacate(seats: Seats, game: int) -> None:
    for player in range(2):
        seats.moves[game, player] = 0
        seats.returns[game, player] = 0.0
        for i in range(seats.memories.shape[2]):
            seats.memories[game, player, i] = 0.0


@kernel
def play_turns(
    task: Task,
    player_column: int,
    network: Network,
    head: Head,
    versions: Versions,
    past_share: float,
    episodes: Episodes,
    seats: Seats,
    batch: Batch,
    turns: Turns,
    counter: np.ndarray,
    slot: Slot,
    workspace: Workspace,
) -> tuple[int, int]:
    """The next moves of every game. Returns the (status, game) of any fault."""
    work = workspace.work
    while True:
        game = claim_next(counter)
        if game >= len(episodes.steps):
            return RUNNING, 0
        load_slot(episodes, game, slot)
        length = episodes.steps[game]
        for t in range(len(batch.rewards)):
            if slot.state[player_column] != 0 and slot.state[player_column] != 1:
                return fail(counter, BAD_PLAYER, game)
            player = int(slot.state[player_column])
            version = seats.lineups[game, player]
            shift = versions.shifts[version, player]
            own = Network(network.layers, shift, versions.scales[version, player], network.clip, network.extras)
            packed = versions.packed[version, player]
            recall(seats.memories[game, player], work)
            record_start(batch, t, game, slot, work)
            workspace.stream[0] = seats.streams[game, player]
            sample = workspace.sample
            log_prob = draw(own, head, packed, slot.observation, slot.allowed, True, workspace.stream, work, sample)
            if math.isnan(log_prob):
                return fail(counter, BAD_OUTPUT, game)
            seats.streams[game, player] = workspace.stream[0]
            retain(work, seats.memories[game, player])
            to_action(head, sample, slot.action)
            length += 1
            truncated = length >= task.max_episode_steps
            status, reward = step_slot(task, slot, truncated)
            terminated = status == TERMINATED
            seats.returns[game, player] += reward
            seats.returns[game, 1 - player] -= reward
            numbers = (log_prob, reward, terminated, truncated, seats.moves[game, player], seats.returns[game, 0])
            record_result(batch, t, game, slot, work, sample, numbers)
            seats.moves[game, player] += 1
            turns.players[t, game] = player
            turns.next_players[t, game] = slot.state[player_column]
            turns.lengths[t, game] = length
            for seat in range(2):
                turns.lineups[t, game, seat] = seats.lineups[game, seat]
            if status <= TERMINATED and (terminated or truncated):
                copy_logged(task, slot, turns.logged[t, game])
                status = reset_slot(task, slot)
                length = 0
                _vacate(seats, game)
                draw_lineup(seats.lineup_streams[game:], len(versions.packed), past_share, seats.lineups[game])
            if status > TERMINATED:
                return fail(counter, status, game)
        store_slot(slot, episodes, game)
        episodes.steps[game] = length

"""Runs a compiled game inside the fused kernel, on threads."""

from collections.abc import Sequence

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._base.threads import run_on_threads, worthwhile_threads
from fastrl._ext.games import BAD_PLAYER, Seats, Turns, Versions, play_turns
from fastrl._ext.rollout import Batch
from fastrl.envs.games.compiled_stepper import CompiledGames, wrong_player
from fastrl.envs.games.source import GameSource
from fastrl.envs.games.steppers import GameStepper
from fastrl.rollouts.games.engine import Cast, Finished, GameEngine, Running
from fastrl.rollouts.games.transitions import Moves, Timeline
from fastrl.rollouts.records import new_batch


def _versions_of(cast: Cast) -> Versions:
    packed = aligned_zeros((len(cast), 2, cast[0][0].packed.shape[1]), np.float32)
    packed[:] = [[actor.packed[0] for actor in actors] for actors in cast]
    shifts = np.array([[actor.scaling.shift for actor in actors] for actors in cast])
    scales = np.array([[actor.scaling.scale for actor in actors] for actors in cast])
    return Versions(packed, shifts, scales)


def _timeline_of(player: int, batch: Batch, turns: Turns, mask_size: int) -> Timeline:
    is_mover = turns.players == player
    moves = Moves(
        made=is_mover & (turns.lineups[:, :, player] == 0),
        rewards=np.where(is_mover, batch.rewards, -batch.rewards),
        masks=batch.masks if batch.masks.size else np.ones((*is_mover.shape, mask_size), bool),
        **{name: getattr(batch, name) for name in Moves._fields if name not in ("made", "rewards", "masks")},
    )
    seen = turns.next_players == player
    acts_next = seen & ~(batch.terminated | batch.truncated)
    return Timeline(moves, acts_next, batch.terminated, batch.truncated, seen, batch.next_observations)


class CompiledGameEngine(GameEngine):
    """Its results and its state are those of its parent, to which it leaves images that Python must prepare."""

    def __init__(self, source: GameSource, num_envs: int, seed: int, info_keys: Sequence[str], threads: int) -> None:
        super().__init__(source, num_envs, seed, info_keys)
        self._threads = threads

    def _play(
        self, stepper: GameStepper, running: Running, cast: Cast, steps: int, past_share: float
    ) -> tuple[list[Timeline], Finished]:
        assert isinstance(stepper, CompiledGames)
        actor = cast[0][0]
        if actor.needs_python:
            return super()._play(stepper, running, cast, steps, past_share)
        runtime = stepper.copies.runtime
        shape = steps, self._num_envs
        batch = new_batch(actor, *shape, np.float32, runtime.layout.mask_size)
        turns = Turns(
            players=np.empty(shape, np.int64),
            next_players=np.empty(shape),
            lineups=np.empty((*shape, 2), np.int64),
            lengths=np.empty(shape, np.int64),
            logged=np.empty((*shape, len(runtime.layout.logged))),
        )
        moves = np.stack([seat.moves for seat in running.seats], axis=1)
        memories = np.stack([seat.memories for seat in running.seats], axis=1)
        seats = Seats(running.lineups, running.streams, moves, running.returns, memories, running.lineup_streams)
        self._run_kernel(stepper, cast, past_share, seats, batch, turns)
        stepper.sight()  # It refuses a wrong player after the last move, which no file must hold.
        for player, seat in enumerate(running.seats):
            seat.moves[:] = moves[:, player]
            seat.memories[:] = memories[:, player]
        running.lengths[:] = stepper.copies.episodes.steps
        running.took_part[:] = (moves > 0) | (running.returns != 0)

        times, games = ended = np.nonzero(batch.terminated | batch.truncated)
        finished = Finished(
            steps=times * self._num_envs + games + 1,
            envs=games,
            lengths=turns.lengths[ended],
            returns=batch.episode_returns[ended][:, None] * [1, -1],
            lineups=turns.lineups[ended],
            info=runtime.info(turns.logged[ended], self._info_keys),
        )
        mask_size = running.waiting[0].masks.shape[1]
        return [_timeline_of(player, batch, turns, mask_size) for player in range(2)], finished

    def _run_kernel(
        self, stepper: CompiledGames, cast: Cast, past_share: float, seats: Seats, batch: Batch, turns: Turns
    ) -> None:
        actor = cast[0][0]
        runtime = stepper.copies.runtime
        cost = batch.valid.size * (actor.spec.multiplications + runtime.step_cost)
        slots = [runtime.new_slot() for _ in range(worthwhile_threads(self._threads, self._num_envs, cost))]
        players = stepper.player_column, actor.network, actor.head, _versions_of(cast), past_share
        common = runtime.task, *players, stepper.copies.episodes, seats, batch, turns, aligned_zeros((1,), np.int64)
        results = run_on_threads(lambda thread: play_turns(*common, slots[thread], actor.new_workspace()), len(slots))
        for (status, game), slot in sorted(zip(results, slots, strict=True), key=lambda pair: pair[0][1]):
            if status == BAD_PLAYER:
                raise wrong_player(slot.state[stepper.player_column])
            runtime.raise_fault(status, f"env {game}", slot)


def open_game_engine(
    source: GameSource, num_envs: int, seed: int, threads: int, info_keys: Sequence[str]
) -> GameEngine:
    if source.compiled:
        return CompiledGameEngine(source, num_envs, seed, info_keys, threads)
    return GameEngine(source, num_envs, seed, info_keys)

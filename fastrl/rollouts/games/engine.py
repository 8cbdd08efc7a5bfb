"""Runs games from Python, with the compiled forward pass."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks, seeds
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.games import draw_lineups
from fastrl._ext.rollout import Batch
from fastrl.envs.games.agents import Sight, Turn, concerning
from fastrl.envs.games.compiled_stepper import CompiledGames
from fastrl.envs.games.source import GameSource
from fastrl.envs.games.steppers import GameStepper
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ObservationCodec, ordered_like
from fastrl.policies.actor import Actor
from fastrl.rollouts.games.seats import Seat
from fastrl.rollouts.games.transitions import Moves, Timeline, transitions
from fastrl.rollouts.states import NAME, checked_starts
from fastrl.rollouts.stepped_engine import reset_seeds

# An actor for each agent: first the present ones, and then any past versions of them, which are not trained.
Cast = Sequence[Sequence[Actor]]
_SEAT_STATE = ("moves", "memories", "stacks")


class Finished(NamedTuple):
    """Games in the order of their endings."""

    steps: np.ndarray  # that had been taken by then, counted from the start of their batch
    envs: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray  # by (game, agent); NaN for an agent that took no part
    lineups: np.ndarray  # likewise, the version that played
    info: np.ndarray


class Running:
    """The games under way, but for what their environments hold. Arrays go by (game, agent)."""

    def __init__(self, seats: list[Seat], waiting: list[Moves], count: int) -> None:
        shape = count, len(seats)
        self.seats = seats
        self.waiting = waiting
        self.streams = np.zeros(shape, np.uint64)
        self.lineups = np.zeros(shape, np.int64)
        self.lineup_streams = np.zeros(count, np.uint64)
        self.returns = np.zeros(shape)
        self.took_part = np.zeros(shape, bool)
        self.lengths = np.zeros(count, np.int64)

    def arrays(self) -> Tree:
        """Its own, not copies."""
        tree: Tree = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        for agent, (seat, waiting) in enumerate(zip(self.seats, self.waiting, strict=True)):
            tree[f"seat{agent}"] = {name: getattr(seat, name) for name in _SEAT_STATE}
            tree[f"waiting{agent}"] = waiting._asdict()
        return tree


def _fill(arrays: Tree, stored: Tree) -> None:
    for name, array in arrays.items():
        if isinstance(array, dict):
            _fill(array, stored[name])
        else:
            array[...] = stored[name]


class GameEngine:
    """Call `seat` once, before anything is played or loaded."""

    def __init__(self, source: GameSource, num_envs: int, seed: int, info_keys: Sequence[str]) -> None:
        self._source = source
        self._num_envs = num_envs
        self._seed = seed
        self._info_keys = info_keys
        self._starts = 0
        self._running: Running | None = None
        self._stepper: GameStepper | None = source.open_games(num_envs, info_keys)
        self.roster = self._stepper.roster
        # What a centralised critic sees, which then follows the inputs in every row of a batch.
        self.view_space: Space | None = None
        self._state_space: Space | None = None

    @functools.cached_property
    def observation_spaces(self) -> list[Space]:
        """The parts that policies see."""
        observed: list[Space] = []
        for agent, space in zip(self.roster.agents, self.roster.observation_spaces, strict=True):
            with concerning(agent):
                own = self._source.observed(space)
                ObservationCodec(own)  # It refuses what no network can read.
            observed.append(ordered_like(own, observed[0]) if observed else own)
        return observed

    @property
    def spaces(self) -> tuple[Space, Space]:
        """The first agent's."""
        return self.observation_spaces[0], self.roster.action_spaces[0]

    def centralize(self, use_state: bool) -> None:
        """The view is `state()`, or else all observations and a flag for each that is there."""
        assert self._stepper
        self.view_space = self._state_space = self._stepper.state_space() if use_state else None
        if self.view_space is None:
            sizes = [ObservationCodec(space).size for space in self.observation_spaces]
            flags = len(sizes) if len(sizes) > 1 else 0
            self.view_space = spaces.Box(-np.inf, np.inf, (sum(sizes) + flags,))

    def seat(self, actors: Sequence[Actor]) -> None:
        """For actors of those shapes, one for each agent."""
        assert self._stepper
        self._shapes = actors
        self.view_size = 0 if self.view_space is None else ObservationCodec(self.view_space).size
        self._stepper.observe(self.observation_spaces, self._state_space)

    def _view(self, sight: Sight) -> np.ndarray:
        if self.view_space is None or self._state_space is not None:
            return sight.states
        flags = [sight.seen] if len(sight.observations) > 1 else []
        return np.concatenate([*sight.observations, *flags], axis=1, dtype=np.float32)

    def _blank_moves(self, *shape: int) -> list[Moves]:
        widths = [actor.spec.inputs + self.view_size for actor in self._shapes]
        remedy = " (IPPO, or use_state=False, may need less)" if self.view_size else ""
        what = f"a batch of {math.prod(shape):,} steps of {len(widths)} agents{remedy}"
        checks.fits_in_memory(what, 32 * math.prod(shape) * (sum(widths) + 16 * len(widths)))
        is_flat = self.view_size or isinstance(self._stepper, CompiledGames)
        dtypes = [np.float32 if is_flat else ObservationCodec(space).dtype for space in self.observation_spaces]
        mask_sizes = [MaskCodec(space).size for space in self.roster.action_spaces]
        return [Moves.blank(shape, *own) for own in zip(self._shapes, widths, dtypes, mask_sizes, strict=True)]

    def _blank_running(self) -> Running:
        count = self._num_envs
        return Running([Seat(actor, count) for actor in self._shapes], self._blank_moves(count), count)

    @contextlib.contextmanager
    def _open(self) -> Iterator[GameStepper]:
        if self._stepper is None:
            self._stepper = self._source.open_games(self._num_envs, self._info_keys)
            self._stepper.observe(self.observation_spaces, self._state_space)
        try:
            yield self._stepper
        except BaseException:
            self.abandon()  # The games are in an unknown state, and any workers are gone.
            if self._source.workers:
                self.close()
            raise

    def abandon(self) -> None:
        """The next batch begins new games."""
        self._running = None

    def _begin(self, stepper: GameStepper, versions: int, past_share: float) -> Running:
        running = self._blank_running()
        envs, actions, lineups = (
            seeds.generator(self._seed, use, self._starts) for use in ("envs", "actions", "seats")
        )
        self._starts += 1
        running.streams[:] = seeds.streams(actions, *running.streams.shape)
        running.lineup_streams[:] = seeds.streams(lineups, self._num_envs)
        if self.roster.turn_based:
            draw_lineups(np.arange(self._num_envs), running.lineup_streams, versions, past_share, running.lineups)
        self._sight = stepper.reset(reset_seeds(seeds.streams(envs, self._num_envs)))
        return running

    def collect(self, cast: Cast, steps: int, past_share: float = 0.0) -> tuple[list[Batch], Finished]:
        """The next `steps` of every game: a batch for each agent, of the present version's moves.

        In the `past_share` of turn-based games, that version has one seat and past ones have the others.
        """
        with self._open() as stepper:
            self._running = running = self._running or self._begin(stepper, len(cast), past_share)
            if running.lineups.max() >= len(cast):
                raise ValueError(f"the stored games have a past opponent that is not among the {len(cast) - 1} kept")
            timelines, finished = self._play(stepper, running, cast, steps, past_share)
        rows = steps + self.roster.turn_based  # There a move may have waited since the last batch.
        results = [transitions(*own, rows) for own in zip(timelines, running.waiting, strict=True)]
        running.waiting = [waiting for _, waiting in results]
        return [batch for batch, _ in results], finished

    def _play(
        self, stepper: GameStepper, running: Running, cast: Cast, steps: int, past_share: float
    ) -> tuple[list[Timeline], Finished]:
        timelines = [Timeline.around(moves) for moves in self._blank_moves(steps, self._num_envs)]
        endings = []
        for t in range(steps):
            view = self._view(self._sight)
            actions = [self._move(running, cast, agent, view, own.moves, t) for agent, own in enumerate(timelines)]
            turn = stepper.step(actions)
            view = self._view(turn.after)
            for agent, timeline in enumerate(timelines):
                _record_result(running.seats[agent], agent, turn, view, timeline, t)
            running.took_part |= self._sight.acting | turn.involved
            running.returns += turn.rewards
            running.lengths += 1
            games = np.flatnonzero(turn.over)
            returns = np.where(running.took_part[games], running.returns[games], np.nan)
            counted = t * self._num_envs + games + 1
            endings.append((counted, games, running.lengths[games], returns, running.lineups[games], turn.info[games]))
            for array in (running.took_part, running.returns, running.lengths):
                array[games] = 0
            if self.roster.turn_based:
                draw_lineups(games, running.lineup_streams, len(cast), past_share, running.lineups)
            self._sight = turn.next
        return timelines, Finished(*map(np.concatenate, zip(*endings, strict=True)))

    def _move(self, running: Running, cast: Cast, agent: int, view: np.ndarray, moves: Moves, t: int) -> np.ndarray:
        """The agent's actions, wherever it acts."""
        sight = self._sight
        seat = running.seats[agent]
        actions = np.zeros((self._num_envs, cast[0][agent].action_size))
        versions = np.where(sight.acting[:, agent], running.lineups[:, agent], -1)
        moves.episode_steps[t] = seat.moves
        moves.memories[t] = seat.memories
        for version in set(versions.tolist()) - {-1}:
            games = np.flatnonzero(versions == version)
            inputs = seat.inputs(games, sight.observations[agent])
            acts = seat.act(cast[version][agent], games, inputs, sight.masks[agent], running.streams[:, agent])
            actions[games] = acts.actions
            if version == 0:
                moves.observations[t, games] = _followed_by(inputs, view[games])
                moves.samples[t, games] = acts.samples
                moves.log_probs[t, games] = acts.log_probs
        moves.made[t] = versions == 0
        moves.masks[t] = sight.masks[agent]
        moves.next_memories[t] = seat.memories
        return actions

    def state_dict(self) -> Tree:
        state: Tree = {"started": self._starts > 0, "starts": self._starts}
        if self._running and isinstance(self._stepper, CompiledGames):
            state |= {"stepper": self._stepper.copies.state_dict(), "running": copy.deepcopy(self._running.arrays())}
        return state

    def load_state_dict(self, state: Tree) -> bool:
        """Returns whether the running games go on where they were. On an error nothing changes."""
        starts = checked_starts(state)
        running = None
        if "running" in state and isinstance(stepper := self._stepper, CompiledGames):
            running = self._blank_running()
            _fill(running.arrays(), checked_like(running.arrays(), state["running"], "the running games"))
            players = stepper.copies.checked(state["stepper"])["states"][:, stepper.player_column]
            if running.lineups.min() < 0 or not np.isin(players, (0, 1)).all():
                raise ValueError(f"{NAME} names a player or a past opponent that cannot be")
            stepper.copies.load_state_dict(state["stepper"])
            self._sight = stepper.sight()
        self._starts = starts
        self._running = running
        return running is not None or not state["started"]

    def close(self) -> None:
        if (stepper := self._stepper) and not isinstance(stepper, CompiledGames):  # Those hold only their state.
            self._stepper = None
            self.abandon()
            stepper.close()


def _followed_by(inputs: np.ndarray, view: np.ndarray) -> np.ndarray:
    return np.concatenate([inputs, view], axis=1) if view.shape[1] else inputs


def _record_result(seat: Seat, agent: int, turn: Turn, view: np.ndarray, timeline: Timeline, t: int) -> None:
    after = turn.after
    timeline.moves.rewards[t] = turn.rewards[:, agent]
    timeline.acts_next[t] = after.acting[:, agent]
    timeline.terminated[t] = turn.terminated[:, agent]
    timeline.truncated[t] = turn.truncated[:, agent]
    timeline.seen[t] = after.seen[:, agent]
    if len(games := np.flatnonzero(after.seen[:, agent])):
        timeline.successors[t, games] = _followed_by(seat.inputs(games, after.observations[agent]), view[games])
    seat.vacate(timeline.terminated[t] | timeline.truncated[t])

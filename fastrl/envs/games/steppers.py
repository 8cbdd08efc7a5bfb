"""Steps PettingZoo environments, here or in workers, and gives one result in flat arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import numpy as np
from gymnasium import Space

from fastrl._base.errors import NonFiniteError
from fastrl.envs import results
from fastrl.envs.games.agents import Roster, Sight, Turn, common_roster, concerning, joined_rows
from fastrl.envs.games.interfaces import Report, game_of
from fastrl.envs.masks import IN_OBSERVATION, MASK_KEY, MaskCodec, mask_in
from fastrl.envs.spaces import ActionCodec, Info, ObservationCodec
from fastrl.envs.workers import Workers, shares


class GameStepper(Protocol):
    roster: Roster

    def state_space(self) -> Space | None:
        """That of `state()`, if the games have one. New games must begin afterwards."""

    def observe(self, spaces: Sequence[Space], state_space: Space | None) -> None:
        """Before any game: flatten those parts of each agent's observations, in that order, and any states."""

    def reset(self, seeds: Sequence[int]) -> Sight:
        """Begins new games in the first len(seeds) environments."""

    def step(self, actions: Sequence[np.ndarray], active: np.ndarray | None = None) -> Turn:
        """Steps all and restarts those that end; or, to play single games, steps only the `active` ones.

        Each agent has a row of `actions` for each game, which is read where it acts.
        """

    def close(self) -> None: ...


class _AgentCodecs:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observations = ObservationCodec(observation_space)
        self.actions = ActionCodec(action_space)
        self.masks = MaskCodec(action_space)

    def write(self, report: Report, zeroed_row: np.ndarray, mask: np.ndarray) -> None:
        if report.observation is None:
            raise ValueError("it is to act, but has no observation")
        self.observations.write(report.observation, zeroed_row)
        if not report.acts:  # Nothing is chosen after an ending, so there a mask may forbid everything.
            return
        for name, holder in ((f"info[{MASK_KEY!r}]", report.info), (IN_OBSERVATION, report.observation)):
            if (given := mask_in(holder)) is not None:
                mask &= self.masks.rows(name, given, ())
                self.masks.require_a_choice(name, mask)


def _copied(sight: Sight) -> Sight:
    return cast(Sight, joined_rows([sight]))


def _pooled_info(infos: Sequence[Info], keys: Sequence[str]) -> list[float]:
    """The mean over the agents that give a key. A game is a success if each of those says so."""
    pooled = []
    for key, values in zip(keys, zip(*(results.logged(info, keys) for info in infos), strict=True), strict=False):
        given = [value for value in values if not math.isnan(value)] or [math.nan]
        pooled.append(min(map(abs, given)) if key == results.SUCCESS_KEY else sum(given) / len(given))
    return pooled


class ListGames:
    """Separate environment objects, closed at the end if `owned`."""

    def __init__(self, envs: Sequence[object], info_keys: Sequence[str], owned: bool) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise ValueError("env is a factory that returns the same object each time; it must make a new one")
        self._games = [game_of(env) for env in envs]
        self.roster = common_roster([game.roster for game in self._games])
        self._info_keys = info_keys
        self._owned = owned
        self._acting: list[list[int]] = [[] for _ in envs]
        self._last_infos: list[dict[int, Info]] = [{} for _ in envs]

    @classmethod
    def made(cls, make: Callable[[], object], count: int, info_keys: Sequence[str]) -> "ListGames":
        return cls([make() for _ in range(count)], info_keys, owned=True)

    def state_space(self) -> Space | None:
        return self._games[0].state_space()

    def observe(self, spaces: Sequence[Space], state_space: Space | None) -> None:
        self._codecs = []
        for agent, *both in zip(self.roster.agents, spaces, self.roster.action_spaces, strict=True):
            with concerning(agent):
                self._codecs.append(_AgentCodecs(*both))
        self._states = None if state_space is None else ObservationCodec(state_space)

    def close(self) -> None:
        for game in self._games if self._owned else ():
            game.env.close()

    def _blank_sight(self) -> Sight:
        count = len(self._games)
        flags = (count, len(self._codecs))
        return Sight(
            [np.zeros((count, each.observations.size), each.observations.dtype) for each in self._codecs],
            [np.ones((count, each.masks.size), bool) for each in self._codecs],
            np.zeros(flags, bool),
            np.zeros(flags, bool),
            np.zeros((count, self._states.size if self._states else 0), np.float32),
        )

    def _write(self, row: int, reports: list[Report], sight: Sight) -> None:
        """Into a blank row."""
        self._acting[row] = [report.agent for report in reports if report.acts]
        for report in reports:
            agent = report.agent
            needs_successor = report.truncated and not report.terminated and report.observation is not None
            if not (report.acts or needs_successor):
                continue
            try:
                self._codecs[agent].write(report, sight.observations[agent][row, None], sight.masks[agent][row, None])
            except (TypeError, ValueError):
                with concerning(self.roster.agents[agent]):
                    raise
            sight.seen[row, agent] = True
            sight.acting[row, agent] = report.acts
        if self._states and sight.seen[row].any():
            state = self._games[row].env.state()
            try:
                sight.states[row] = self._states.encode(state)[0]
            except (TypeError, ValueError) as error:
                raise ValueError(f"state() does not fit its space; use_state=False does without it: {error}") from None

    def _restart(self, row: int, seed: int | None, sight: Sight) -> None:
        for rows in (*sight.observations, sight.seen, sight.acting, sight.states):
            rows[row] = 0
        self._last_infos[row] = {}
        self._write(row, self._games[row].reset(seed), sight)
        if not self._acting[row]:
            raise ValueError("the environment has no agent to act after its reset")

    def _require_finite(self, field: str, by_agent: Sequence[np.ndarray]) -> None:
        for agent, rows in zip(self.roster.agents, by_agent, strict=True):
            if not np.isfinite(rows).all():
                row = np.isfinite(rows).reshape(len(rows), -1).all(axis=1).argmin()
                raise NonFiniteError(f"env {row} returned a NaN or infinite {field} for {agent!r:.80}: {rows[row]}")

    def _checked(self, sight: Sight) -> Sight:
        self._require_finite("observation", sight.observations)
        if not np.isfinite(sight.states).all():
            raise NonFiniteError("the environment's state() is NaN or infinite")
        return sight

    def reset(self, seeds: Sequence[int]) -> Sight:
        sight = self._blank_sight()
        for row, seed in enumerate(seeds):
            self._restart(row, seed, sight)
        return self._checked(sight)

    def step(self, actions: Sequence[np.ndarray], active: np.ndarray | None = None) -> Turn:
        count = len(self._games)
        after = self._blank_sight()
        rewards = np.zeros(after.seen.shape)
        terminated = np.zeros_like(after.seen)
        truncated = np.zeros_like(after.seen)
        over = np.zeros(count, bool)
        info = np.full((count, len(self._info_keys)), np.nan)
        for row in range(count) if active is None else np.flatnonzero(active).tolist():
            chosen = {agent: self._codecs[agent].actions.decode(actions[agent][row], ()) for agent in self._acting[row]}
            reports = self._games[row].step(chosen)
            self._write(row, reports, after)
            for report in reports:
                rewards[row, report.agent] += report.reward
                if report.terminated or report.truncated:
                    terminated[row, report.agent] = report.terminated
                    truncated[row, report.agent] = report.truncated
                    self._last_infos[row][report.agent] = report.info
            if not self._acting[row]:
                over[row] = True
                info[row] = _pooled_info([{}, *self._last_infos[row].values()], self._info_keys)
        self._require_finite("reward", list(rewards.T))
        following = self._checked(after)
        if active is None and over.any():
            following = _copied(after)
            for row in np.flatnonzero(over).tolist():
                self._restart(row, None, following)
            self._checked(following)
        return Turn(rewards, terminated, truncated, after, over, info, following)


class WorkerGames:
    """ListGames in each worker process."""

    def __init__(self, make: Callable[[], object], num_envs: int, info_keys: Sequence[str], workers: int) -> None:
        self._shares = dict(enumerate(shares(num_envs, workers)))
        counts = [share.stop - share.start for share in self._shares.values()]
        self._workers = Workers([functools.partial(ListGames.made, make, count, info_keys) for count in counts])
        self.roster = common_roster(self._workers.call("roster", dict.fromkeys(self._shares, ())))

    def state_space(self) -> Space | None:
        return self._workers.call("state_space", {0: ()})[0]

    def observe(self, spaces: Sequence[Space], state_space: Space | None) -> None:
        self._workers.call("observe", dict.fromkeys(self._shares, (spaces, state_space)))

    def close(self) -> None:
        self._workers.close()

    def reset(self, seeds: Sequence[int]) -> Sight:
        requests = {worker: (seeds[share],) for worker, share in self._shares.items()}
        return cast(Sight, joined_rows(self._workers.call("reset", requests)))

    def step(self, actions: Sequence[np.ndarray], active: np.ndarray | None = None) -> Turn:
        requests = {
            worker: ([rows[share] for rows in actions], None if active is None else active[share])
            for worker, share in self._shares.items()
        }
        return cast(Turn, joined_rows(self._workers.call("step", requests)))

"""A compiled game one move at a time, for when Python must run between moves."""

from collections.abc import Sequence

import numpy as np
from gymnasium import Space

from fastrl.envs.compiled_game import PLAYER_KEY, CompiledGame
from fastrl.envs.compiled_stepper import CompiledStepper
from fastrl.envs.games.agents import Roster, Sight, Turn
from fastrl.envs.spaces import columns_like

PLAYERS = ("player_0", "player_1")


def wrong_player(value: float) -> ValueError:
    return ValueError(f"info[{PLAYER_KEY!r}] must be 0 or 1, the player who moves next; got {value:g}")


class CompiledGames:
    """A GameStepper. The `copies` hold all its state."""

    def __init__(self, game: CompiledGame, num_envs: int, info_keys: Sequence[str]) -> None:
        self.roster = Roster(PLAYERS, (game.observation_space,) * 2, (game.action_space,) * 2, True)
        self.copies = CompiledStepper(game, num_envs, (*info_keys, PLAYER_KEY))
        layout = self.copies.runtime.layout
        self.player_column = layout.logged_columns.start + layout.logged.index(PLAYER_KEY)

    def state_space(self) -> None:
        return None

    def observe(self, spaces: Sequence[Space], state_space: Space | None) -> None:
        self._columns = [columns_like(self.copies.observation_space, space) for space in spaces]

    def close(self) -> None:
        """There is nothing to release."""

    def _sight_of(self, rows: np.ndarray, masks: np.ndarray, players: np.ndarray, goes_on: np.ndarray) -> Sight:
        seen = players[:, None] == np.arange(2)
        if (is_wrong := goes_on & ~seen.any(axis=1)).any():
            raise wrong_player(players[is_wrong][0])
        observations = [rows[:, columns] * seen[:, player, None] for player, columns in enumerate(self._columns)]
        return Sight(observations, [masks, masks], seen, seen & goes_on[:, None], rows[:, :0])

    def sight(self) -> Sight:
        """What the players to move see now."""
        episodes = self.copies.episodes
        players = episodes.states[:, self.player_column]
        return self._sight_of(episodes.observations, self.copies.allowed(), players, np.ones(len(players), bool))

    def reset(self, seeds: Sequence[int]) -> Sight:
        self.copies.reset(seeds)
        return self.sight()

    def step(self, actions: Sequence[np.ndarray], active: np.ndarray | None = None) -> Turn:
        is_second = self.copies.episodes.states[:, self.player_column, None] == 1
        step = self.copies.step(np.where(is_second, actions[1], actions[0]), active)
        over = step.terminated | step.truncated
        after = self._sight_of(step.successors, step.successor_masks, step.info[:, -1], step.valid & ~over)
        rewards = step.rewards[:, None] * np.where(is_second, [-1, 1], [1, -1])
        ends = (flags[:, None].repeat(2, axis=1) for flags in (step.terminated, step.truncated))
        return Turn(rewards, next(ends), next(ends), after, over, step.info[:, :-1], self.sight())

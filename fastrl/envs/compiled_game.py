"""A game of two players that runs inside the rollout kernel."""

import dataclasses

from fastrl.envs.compiled import CompiledEnv

PLAYER_KEY = "player"


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledGame(CompiledEnv):
    """A CompiledEnv in which "player_0" and "player_1" take turns, for `SelfPlay`. What one wins, the other loses.

    Both functions take `info`. They set `info["player"]`, which is 0 before a reset, to the player who moves next, and
    fill `obs` and any mask with what that player sees. `step` returns the reward of the player who has just moved.
    `max_episode_steps` counts the moves of both.

    At that limit, the player who is not to move bootstraps from the observation of its own last move. To call it a draw
    instead, end the game in `step`. `fastrl.register` gives a game an id, and `gymnasium.make` steps it one move at a
    time.
    """

    def __post_init__(self) -> None:
        if self.compute_reward or self.compute_terminated:
            raise ValueError("a game takes no compute_reward or compute_terminated, since SelfPlay has no hindsight")
        keys = [self.info_keys] if isinstance(self.info_keys, str) else self.info_keys
        if isinstance(keys, list | tuple):
            object.__setattr__(self, "info_keys", (*keys, PLAYER_KEY))
        super().__post_init__()

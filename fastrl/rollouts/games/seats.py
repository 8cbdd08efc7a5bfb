"""An agent's place in several games at once."""

import numpy as np

from fastrl.policies.actor import Actor, Acts


class Seat:
    """What a policy like `actor` carries from one of the agent's moves to the next, with a row for each game."""

    def __init__(self, actor: Actor, count: int) -> None:
        self._frames = actor.frames
        self._workspace = actor.new_workspace()
        self.moves = np.zeros(count, np.int64)
        self.memories = np.zeros((count, actor.spec.memory_size), np.float32)
        is_stacked = actor.frames is not None and actor.frames.count > 1
        self.stacks = np.zeros((count, actor.spec.inputs * is_stacked), np.float32)

    def inputs(self, games: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """What the network would read in those `games`, given the observations of all."""
        rows = observations[games]
        if self._frames is None:
            return rows
        inputs = self._frames.first(rows)
        if self.stacks.size and (later := self.moves[games] > 0).any():
            inputs[later] = self._frames.following(self.stacks[games[later]].astype(inputs.dtype), rows[later])
        return inputs

    def act(
        self, actor: Actor, games: np.ndarray, inputs: np.ndarray, masks: np.ndarray, streams: np.ndarray | None
    ) -> Acts:
        """Moves in those `games`. The masks and any streams are of all games."""
        memories = self.memories[games]
        draws = None if streams is None else streams[games]
        acts = actor.act(inputs, masks[games], draws, self._workspace._replace(memories=memories))
        if streams is not None:
            streams[games] = draws
        self.memories[games] = memories
        self.moves[games] += 1
        if self.stacks.size:
            self.stacks[games] = inputs
        return acts

    def vacate(self, flagged: np.ndarray) -> None:
        for array in (self.moves, self.memories, self.stacks):
            array[flagged] = 0

"""Several policies, each of which plays its episodes to the end in environments of its own."""

from collections.abc import Sequence

import numpy as np

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.states import NAME, checked_tree


class PolicyEngines:
    def __init__(self, engines: list[Engine]) -> None:
        self.each = engines
        self.spaces = engines[0].spaces

    def collect(self, actors: Sequence[Actor], steps: int) -> list[tuple[Batch, np.ndarray]]:
        return [engine.collect(actor, steps) for engine, actor in zip(self.each, actors, strict=True)]

    def state_dict(self) -> Tree:
        return {str(index): engine.state_dict() for index, engine in enumerate(self.each)}

    def load_state_dict(self, state: Tree) -> bool:
        """Returns whether the running episodes go on where they were. On an error no engine's state changes."""
        names = [str(index) for index in range(len(self.each))]
        if checked_tree(NAME, state).keys() != set(names):
            raise ValueError(f"{NAME} must hold {names}, got {list(state)}")
        for name, engine in zip(names, self.each, strict=True):
            engine.check_state(state[name])
        went_on = [engine.load_state_dict(state[name]) for name, engine in zip(names, self.each, strict=True)]
        return all(went_on)

    def close(self) -> None:
        for engine in self.each:
            engine.close()

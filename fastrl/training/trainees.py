"""The policies that a learner can train. The Run itself is the usual one."""

import dataclasses
from typing import Protocol

import numpy as np

from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl.policies.actor import Actor
from fastrl.training.run import Run


class Trainee(Protocol):
    weights: np.ndarray  # what a learner moves
    updates: int

    @property
    def actor(self) -> Actor: ...

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator: ...


class SidePolicy:
    """Further weights for the run's policy, which share its scaling of observations."""

    def __init__(self, run: Run, weights: np.ndarray, seed: int) -> None:
        self._run = run
        self._seed = seed
        self.weights = weights
        self.updates = 0

    @property
    def actor(self) -> Actor:
        return dataclasses.replace(self._run.actor, weights=frozen(self.weights, np.float32))

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        return seeds.generator(self._seed, purpose, index)

    def state_dict(self) -> Tree:
        return {"weights": self.weights, "updates": self.updates}

    def load_state_dict(self, state: Tree) -> None:
        self.weights = state["weights"]
        self.updates = state["updates"]

"""A ReLU network on an observation and an action, each of which may first pass through layers of its own."""

import dataclasses
import functools
import itertools

import numpy as np

from fastrl.networks.encoder import Encoder
from fastrl.networks.spec import InputScaling, NetworkSpec


@dataclasses.dataclass(frozen=True)
class PairNetwork:
    """The flat vector holds the observation's branch, the action's, and then the joint layers."""

    inputs: tuple[int, int]
    branch_hidden: tuple[tuple[int, ...], tuple[int, ...]]
    hidden: tuple[int, ...]
    encoder: Encoder | None = None  # of the pixels with which the observation starts

    @functools.cached_property
    def branches(self) -> list[NetworkSpec | None]:
        """Their outputs still need the activation."""
        return [
            NetworkSpec(size, hidden[:-1], hidden[-1], "relu", encoder=encoder) if hidden else None
            for size, hidden, encoder in zip(self.inputs, self.branch_hidden, (self.encoder, None), strict=True)
        ]

    @functools.cached_property
    def joint(self) -> NetworkSpec:
        widths = (branch.outputs if branch else size for size, branch in zip(self.inputs, self.branches, strict=True))
        return NetworkSpec(sum(widths), self.hidden, 1, "relu", encoder=None if self.branches[0] else self.encoder)

    @property
    def sizes(self) -> list[int]:
        return [spec.size if spec else 0 for spec in (*self.branches, self.joint)]

    def initial_weights(self, rng: np.random.Generator, output_gain: float) -> np.ndarray:
        branches = [branch.initial_weights(rng, 1.0) for branch in self.branches if branch]
        return np.concatenate([*branches, self.joint.initial_weights(rng, output_gain)])

    def predict(self, flat: np.ndarray, rows: np.ndarray, threads: int) -> np.ndarray:
        def run(spec: NetworkSpec, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
            inputs = np.array(inputs, np.float32, order="C")
            return spec.predict(weights, InputScaling.identity(spec.inputs), inputs, threads)

        *own, joint = np.split(flat, list(itertools.accumulate(self.sizes))[:-1])
        halves = zip(self.branches, own, np.split(rows, self.inputs[:1], axis=1), strict=True)
        features = [np.maximum(run(branch, weights, x), 0) if branch else x for branch, weights, x in halves]
        return run(self.joint, joint, np.concatenate(features, axis=1))[:, 0]

"""A policy in the form that the kernels run. Its arguments have been checked."""

import dataclasses
import functools

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._base.errors import NonFiniteError
from fastrl._ext import heads
from fastrl._ext.heads import Head
from fastrl._ext.network import Network
from fastrl._ext.rollout import Desk
from fastrl.policies.network import InputScaling, NetworkSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Actor:
    spec: NetworkSpec
    head: Head
    weights: np.ndarray
    scaling: InputScaling

    @property
    def action_size(self) -> int:
        return len(self.head.edges) - 1

    @functools.cached_property
    def network(self) -> Network:
        return self.spec.for_kernel(self.scaling)

    @functools.cached_property
    def packed(self) -> np.ndarray:
        packed = self.spec.new_packed(1)
        self.spec.pack(self.weights, packed[0])
        return packed

    def new_desk(self) -> Desk:
        return Desk(
            self.spec.new_work(),
            self.spec.new_packed(1)[0],
            aligned_zeros((self.action_size,), np.float32),
            aligned_zeros((1,), np.uint64),
            aligned_zeros((3, self.spec.inputs), np.float64),
        )

    def act(
        self, rows: np.ndarray, streams: np.ndarray | None, work: np.ndarray, packed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(samples, actions, log-probabilities); drawn from `streams` if given, else the likeliest."""
        shape = (len(rows), self.action_size)
        results = np.empty(shape, np.float32), np.empty(shape), np.empty(len(rows), np.float32)
        weights = self.packed if packed is None else packed
        draws = np.zeros(len(rows), np.uint64) if streams is None else streams
        if not heads.act_rows(self.network, self.head, weights, rows, streams is not None, draws, work, *results):
            raise NonFiniteError("the policy's output is NaN or infinite: its weights or inputs are too large")
        return results

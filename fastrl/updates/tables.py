"""How a batch reaches an update: as one table of fixed shape, read in pieces that skip its padding."""

import dataclasses
import functools
import math
import types
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.runner import Runner, State
from fastrl.graphs.seam import Outputs, PerStep, Step
from fastrl.networks.encoder import Encoder
from fastrl.networks.forward import scale_inputs
from fastrl.networks.spec import InputScaling, NetworkSpec

# A whole-batch mean works through pieces of this size, which stay in the cache.
PIECE_ROWS = 512
EPISODE_PIECE_ROWS = 128


class Minibatch(types.SimpleNamespace):
    """A piece of a table inside a step. Each of the table's columns is an attribute, with a row for each step.

    Sequences are interleaved, time first, and `starts` is (time, sequences).
    """

    observations: Tensor
    scaling: InputScaling
    inputs: Tensor  # the scaled observations
    shares: Tensor  # each row's weight in a mean, which is 0 in padding
    number: Tensor  # the piece's place in its scan, counted from 1
    masks: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        return tf.reduce_sum(values * self.shares)

    def replace(self, **columns: Tensor) -> "Minibatch":
        return Minibatch(**vars(self) | columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """Which of a table's rows each step of a scan reads. The pieces after the first `count` are all -1."""

    order: np.ndarray  # (pieces, rows); padding repeats a real row, so it cannot overflow where the real ones do not
    shares: np.ndarray  # (pieces, rows)
    count: int
    # Of the shares, if the step is to divide them itself. XLA's sums depend on that, and with them exact resumes.
    divisor: int | None = None

    @classmethod
    def of(cls, indices: np.ndarray, divisor: np.ndarray | float) -> "Pieces":
        """From (pieces, rows) indices with -1 for padding. Each real row has the share 1 / divisor."""
        used = indices >= 0
        if used.all():
            return cls(indices, np.full(indices.shape, 1 / np.asarray(divisor, np.float32)), len(indices))
        shares = used * (1 / np.asarray(divisor, np.float32))
        return cls(np.where(used, indices, indices[:, :1]), shares, int(np.count_nonzero(used[:, 0])))

    def part(self, first: int, count: int, height: int) -> "Pieces":
        """That many pieces from the `first` on, padded to `height`, so that all parts share a compiled step."""
        order = np.full((height, self.order.shape[1]), -1, self.order.dtype)
        order[:count] = self.order[first : first + count]
        shares = np.zeros(order.shape, self.shares.dtype)
        shares[:count] = self.shares[first : first + count]
        return Pieces(order, shares, count, self.divisor)


def deal(sequences: np.ndarray, width: int, height: int) -> np.ndarray:
    """(n, length) sequences as `height` pieces of `width` interleaved ones, padded with -1.

    They are dealt evenly, so 65 in pieces of 64 give 33 and 32 rather than 64 and 1.
    """
    count = math.ceil(len(sequences) / width)
    length = sequences.shape[1]
    dealt = np.full((count * width, length), -1, np.int32)
    dealt[: len(sequences)] = sequences
    pieces = np.full((height, length, width), -1, np.int32)
    pieces[:count] = dealt.reshape(width, count, length).transpose(1, 2, 0)
    return pieces.reshape(height, -1)


def has_convolutions(step: object) -> bool:
    """Whether a network among its fields, or among theirs, has any."""
    if isinstance(step, NetworkSpec):
        return step.convolutional
    if isinstance(step, Encoder):
        return bool(step.convolutions)
    if not dataclasses.is_dataclass(step):
        return False
    return any(map(has_convolutions, vars(step).values()))


class _Rows(NamedTuple):
    observations: Tensor
    columns: Tensor  # side by side, since one gather is faster than many
    shares: Tensor
    number: Tensor


@dataclasses.dataclass(frozen=True)
class _OnMinibatch:
    step: Step
    column_shapes: tuple[tuple[str, tuple[int, ...]], ...]
    sequence_length: int

    def __call__(
        self, state: object, rows: _Rows, scalars: tuple[InputScaling, Tensor | None, object]
    ) -> tuple[object, dict[str, Tensor]]:
        scaling, divisor, own_scalars = scalars
        columns = {}
        start = 0
        for name, shape in self.column_shapes:
            columns[name] = rows.columns[:, start : start + shape[0]] if shape else rows.columns[:, start]
            start += math.prod(shape)
        if "starts" in columns:
            columns["starts"] = tf.reshape(columns["starts"], [self.sequence_length, -1])
        inputs = scale_inputs(rows.observations, scaling)
        shares = rows.shares if divisor is None else tf.cast(rows.shares > 0, tf.float32) / divisor
        columns |= {"observations": rows.observations, "inputs": inputs, "shares": shares, "number": rows.number}
        return self.step(state, Minibatch(scaling=scaling, **columns), own_scalars)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Steps to learn from. Every array starts with the axes (T, N), and what is not `valid` is never read.

    With a `sequence_length`, each environment's steps are read in order, in sequences of that length.
    """

    observations: np.ndarray
    scaling: InputScaling
    valid: np.ndarray
    columns: Mapping[str, np.ndarray]
    sequence_length: int | None = None

    def with_columns(self, **columns: np.ndarray) -> "Table":
        return dataclasses.replace(self, columns={**self.columns, **columns})

    def only(self, flagged: np.ndarray) -> "Table":
        return dataclasses.replace(self, valid=self.valid & flagged)

    @property
    def _length(self) -> int:
        return min(self.sequence_length or 1, self.valid.size)

    @functools.cached_property
    def _sequences(self) -> np.ndarray:
        """The indices of the valid rows, a sequence in each row."""
        if self.sequence_length is None:
            return np.flatnonzero(self.valid)[:, None]
        envs, times = np.nonzero(self.valid.T)
        indices = np.pad(times * self.valid.shape[1] + envs, (0, -len(times) % self._length), constant_values=-1)
        return indices.reshape(-1, self._length)

    @functools.cached_property
    def _side_by_side(self) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            columns = [column.reshape(self.valid.size, -1) for column in self.columns.values()]
            return np.concatenate(columns, axis=1, dtype=np.float32)

    def _shape(self, rows: int) -> tuple[int, int]:
        """The sequences in a piece of at most that many rows, and the pieces in a table without padding."""
        most = math.ceil(self.valid.size / self._length)
        width = min(max(rows // self._length, 1), most)
        return width, math.ceil(most / width)

    @functools.cached_property
    def whole(self) -> Pieces:
        """Each valid row once. The shares add up to 1 over all pieces, so their means add up to the table's."""
        pieces = Pieces.of(deal(self._sequences, *self._shape(PIECE_ROWS)), 1)
        return dataclasses.replace(pieces, divisor=int(np.count_nonzero(self.valid)))

    def shuffled(self, rng: np.random.Generator, batch_size: int, epochs: int) -> Pieces:
        """The minibatches of several epochs. The shares add up to 1 in each."""
        sequences = self._sequences.astype(np.int32)
        width, height = self._shape(batch_size)
        count = math.ceil(len(sequences) / width)
        indices = np.full((epochs * height, self._length * width), -1, np.int32)
        for epoch in range(epochs):
            shuffled = sequences.take(rng.permutation(len(sequences)), axis=0)
            indices[epoch * count : (epoch + 1) * count] = deal(shuffled, width, count)
        return Pieces.of(indices, np.maximum(np.count_nonzero(indices >= 0, axis=1, keepdims=True), 1))

    def episode(self, column: int) -> Pieces:
        """The steps of one column, each with the share 1."""
        horizon, episodes = self.valid.shape
        width = min(horizon, EPISODE_PIECE_ROWS)
        indices = np.where(self.valid[:, column], np.arange(horizon, dtype=np.int32) * episodes + column, -1)
        return Pieces.of(np.pad(indices, (0, -horizon % width), constant_values=-1).reshape(-1, width), 1)

    def scan(self, runner: Runner, step: Step, state: State, pieces: Pieces, scalars: object) -> tuple[State, Outputs]:
        """`step(state, minibatch, scalars)` for each of the pieces, as `Runner.scan`."""
        shapes = tuple((name, column.shape[2:]) for name, column in self.columns.items())
        numbers = np.arange(1, len(pieces.order) + 1, dtype=np.float32)
        observations = self.observations.reshape(self.valid.size, -1)
        rows = _Rows(observations, self._side_by_side, PerStep(pieces.shares), PerStep(numbers))
        on_minibatch = _OnMinibatch(step, shapes, self._length)
        xla = not has_convolutions(step)
        return runner.scan(on_minibatch, state, rows, pieces.order, (self.scaling, pieces.divisor, scalars), xla=xla)


def total(outputs: np.ndarray) -> np.ndarray:
    """The sum over a scan's steps, one after another in float32."""
    return outputs.cumsum(axis=0)[-1]

"""How a batch reaches a compiled update: as one table of fixed shape, read in pieces that skip its padding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastrl.graphs.networks import Tensor, scale_inputs
from fastrl.graphs.runtime import compiled, tf
from fastrl.networks.spec import InputScaling

# A piece of the table by column, with "inputs" (scaled observations) and "weights" (0 in padding).
# Each is (rows, ...). Sequences are interleaved, time first, and "starts" is (time, sequences).
Rows = dict[str, Tensor]
# Numbers that may change between calls without a new compilation.
Knobs = Mapping[str, Any]
# A whole-batch mean works through pieces of this size, which stay in the cache.
PIECE_ROWS = 512
EPISODE_PIECE_ROWS = 128
# Below this many rows times weights, handing a piece's operations to another thread costs more than it saves.
SERIAL_WORK = 5_000_000


class Objective(Protocol):
    """Something to minimise. It is hashable, and holds all that shapes the graph."""

    @property
    def figures(self) -> tuple[str, ...]: ...

    @property
    def convolutional(self) -> bool: ...

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        """The loss and its `figures`, as sums weighted by rows["weights"]."""


class Layout(NamedTuple):
    columns: tuple[tuple[str, tuple[int, ...]], ...]
    knobs: tuple[str, ...]


def deal(units: np.ndarray, width: int, height: int) -> np.ndarray:
    """(n, length) sequences as (height, length, width) pieces, padded with -1.

    They are dealt evenly, so 65 in pieces of 64 give 33 and 32 rather than 64 and 1.
    """
    count, length = math.ceil(len(units) / width), units.shape[1]
    dealt = np.full((count * width, length), -1, np.int32)
    dealt[: len(units)] = units
    order = np.full((height, length, width), -1, np.int32)
    order[:count] = dealt.reshape(width, count, length).transpose(1, 2, 0)
    return order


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

    @functools.cached_property
    def _units(self) -> np.ndarray:
        """The indices of the valid rows, a sequence in each row."""
        if self.sequence_length is None:
            return np.flatnonzero(self.valid)[:, None]
        envs, times = np.nonzero(self.valid.T)
        indices = np.pad(times * self.valid.shape[1] + envs, (0, -len(times) % self._length), constant_values=-1)
        return indices.reshape(-1, self._length)

    @property
    def _length(self) -> int:
        return min(self.sequence_length or 1, self.valid.size)

    @functools.cached_property
    def _values(self) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [column.reshape(self.valid.size, -1) for column in self.columns.values()]
            return np.concatenate(parts, axis=1, dtype=np.float32)

    def _shape(self, rows: int) -> tuple[int, int]:
        """The sequences in a piece of at most that many rows, and the pieces in a table without padding."""
        most = math.ceil(self.valid.size / self._length)
        width = min(max(rows // self._length, 1), most)
        return width, math.ceil(most / width)

    def in_order(self) -> np.ndarray:
        """Pieces that hold each valid row once."""
        return deal(self._units, *self._shape(PIECE_ROWS))

    def by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        """Pieces that each hold steps of one whole episode, and the number of them up to each episode's end."""
        horizon, episodes = self.valid.shape
        width = min(horizon, EPISODE_PIECE_ROWS)
        indices = np.where(self.valid, np.arange(self.valid.size, dtype=np.int32).reshape(self.valid.shape), -1).T
        pieces = np.pad(indices, [(0, 0), (0, -horizon % width)], constant_values=-1).reshape(-1, 1, width)
        used = pieces[:, 0, 0] >= 0
        return pieces[np.argsort(~used, kind="stable")], used.reshape(episodes, -1).sum(axis=1).cumsum(dtype=np.int32)

    def shuffled(self, rng: np.random.Generator, batch_size: int, epochs: int) -> np.ndarray:
        """The minibatches of several epochs. Those that are all padding come last."""
        units, (width, height) = self._units, self._shape(batch_size)
        count = math.ceil(len(units) / width)
        order = np.full((epochs * height, self._length, width), -1, np.int32)
        for epoch in range(epochs):
            order[epoch * count : (epoch + 1) * count] = deal(units[rng.permutation(len(units))], width, count)
        return order

    def run(
        self, program: Callable[..., Any], objective: Any, order: np.ndarray, knobs: Knobs, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        """`program(objective, pieces, *tensors)` in one call, compiled once for each objective and shape."""
        layout = Layout(tuple((name, column.shape[2:]) for name, column in self.columns.items()), tuple(knobs))
        shift, scale, clip = self.scaling
        with np.errstate(over="ignore"):
            numbers = np.concatenate([[*knobs.values(), clip], shift, scale], dtype=np.float32)
        observations = self.observations.reshape(self.valid.size, -1)
        weights = max((array.shape[-1] for array in arrays if array.ndim), default=0)
        run = compiled_program(program, objective, layout, serial=math.prod(order.shape[1:]) * weights < SERIAL_WORK)
        return [result.copy() for result in run(observations, self._values, order, numbers, *arrays)]


class Pieces:
    """A Table inside the graph."""

    def __init__(self, layout: Layout, observations: Tensor, values: Tensor, order: Tensor, numbers: Tensor):
        self._layout, self._observations, self._values = layout, observations, values
        inputs = observations.shape[1]
        knobs, clip, shift, scale = tf.split(numbers, [len(layout.knobs), 1, inputs, inputs])
        self.knobs: Knobs = dict(zip(layout.knobs, tf.unstack(knobs), strict=True))
        self._scaling = shift, scale, clip[0]
        self.height, *self._shape = order.shape
        order = tf.reshape(order, [order.shape[0], -1])
        self._used = tf.cast(order >= 0, tf.float32)
        self._shares = self._used / tf.maximum(tf.reduce_sum(self._used, axis=1, keepdims=True), 1.0)
        # Padding repeats a real row, so that it cannot overflow where the real ones do not.
        self._indices = tf.where(order >= 0, order, order[:, :1])
        self.count = tf.reduce_sum(tf.cast(order[:, 0] >= 0, tf.int32))

    def minibatch(self, piece: Tensor) -> Rows:
        """A piece whose weights add up to 1."""
        return self.rows(self._indices[piece], self._shares[piece])

    def steps(self, piece: Tensor) -> Rows:
        """A piece whose real rows each have the weight 1."""
        return self.rows(self._indices[piece], self._used[piece])

    def rows(self, indices: Tensor, weights: Tensor) -> Rows:
        rows = {"inputs": scale_inputs(tf.gather(self._observations, indices), *self._scaling), "weights": weights}
        values, at = tf.gather(self._values, indices), 0
        for name, shape in self._layout.columns:
            rows[name] = values[:, at : at + shape[0]] if shape else values[:, at]
            at += math.prod(shape)
        if "starts" in rows:
            rows["starts"] = tf.reshape(rows["starts"], self._shape)
        return rows

    def total(self, function: Callable[[Rows], list[Tensor]], sizes: list[int], maxima: int = 0) -> list[Tensor]:
        """Adds up vectors of the given sizes over the pieces, whose weights add up to 1 over all of them.

        The last `maxima` of the vectors are not negative, and get their largest values instead.
        """
        rows, sums = tf.reduce_sum(self._used), len(sizes) - maxima

        def add(piece: Tensor, totals: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            part = function(self.rows(self._indices[piece], self._used[piece] / rows))
            pairs = enumerate(zip(totals, part, strict=True))
            return piece + 1, [old + new if i < sums else tf.maximum(old, new) for i, (old, new) in pairs]

        start = tf.constant(0), [tf.zeros([size]) for size in sizes]
        return tf.while_loop(lambda piece, _: piece < self.count, add, start)[1]


@functools.lru_cache(maxsize=64)
def compiled_program(
    program: Callable[..., Any], objective: Any, layout: Layout, serial: bool
) -> Callable[..., list[np.ndarray]]:
    def function(observations: Tensor, values: Tensor, order: Tensor, numbers: Tensor, *tensors: Tensor) -> Any:
        return program(objective, Pieces(layout, observations, values, order, numbers), *tensors)

    return compiled(function, xla=not objective.convolutional, serial=serial)


def mean(values: Tensor, rows: Rows) -> Tensor:
    return tf.reduce_sum(values * rows["weights"])

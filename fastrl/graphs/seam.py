"""What a runner is asked to do: repeat a step over minibatches.

A step is a frozen dataclass whose fields are all that shapes its graph. It is called on tensors as
`step(state, batch, scalars)`, and returns the next state and a dict of named float32 outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrl.graphs import trees
from fastrl.graphs.library import Tensor

Step = Callable[..., tuple[Any, dict[str, Tensor]]]
Outputs = dict[str, np.ndarray]
DATA_TYPES = (np.dtype(np.float32), np.dtype(np.uint8), np.dtype(bool))


@dataclasses.dataclass(frozen=True, eq=False)
class PerStep:
    """Marks an array of the data that has an entry for each step, whatever the order says."""

    array: np.ndarray


class Slot(NamedTuple):
    """The type of one array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    per_step: bool = False


class Signature(NamedTuple):
    """All that a scan's graph depends on, and no values. It is hashable."""

    step: Step
    structure: trees.Branch  # of (state, data, scalars)
    state: tuple[Slot, ...]
    data: tuple[Slot, ...]
    scalars: tuple[Slot, ...]
    order_shape: tuple[int, ...]  # (steps,) or (steps, rows)

    @property
    def state_structure(self) -> trees.Structure:
        return self.structure.children[0]

    def batch_shape(self, slot: Slot) -> tuple[int, ...]:
        """What one step sees of an array of the data."""
        return slot.shape[1:] if slot.per_step else self.order_shape[1:] + slot.shape[1:]

    def trace_step(
        self, state: Sequence[Tensor], batch: Sequence[Tensor], scalars: Sequence[Tensor]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """One step on the leaves of its arguments. Returns the next state's leaves, and the outputs."""
        arguments = trees.unflatten(self.structure, iter([*state, *batch, *scalars]))
        next_state, outputs = self.step(*arguments)
        return trees.leaves_of(next_state), outputs


class Arguments(NamedTuple):
    """The values of a scan: C-contiguous arrays that fit its Signature. Nothing may write to them."""

    state: list[np.ndarray]
    data: list[np.ndarray]
    scalars: list[np.ndarray]
    order: np.ndarray  # int32; step i sees array[order[i]] of the data, or array[i] where that is per step
    count: int  # type: ignore[assignment]  # the steps to play, at least 1; the order's further rows are padding


# A compiled scan. It returns new arrays for the last state's leaves, and each output with a row for each step played.
Program = Callable[[Arguments], tuple[list[np.ndarray], Outputs]]


def _float32(tree: object) -> tuple[trees.Structure, list[np.ndarray]]:
    leaves: list[np.ndarray | float] = []
    structure = trees.flatten(tree, leaves)
    return structure, [np.asarray(leaf, np.float32, "C") for leaf in leaves]


def _data_array(leaf: np.ndarray | PerStep) -> np.ndarray:
    array = leaf.array if isinstance(leaf, PerStep) else leaf
    return np.asarray(array, array.dtype if array.dtype in DATA_TYPES else np.float32, "C")


@np.errstate(over="ignore")  # A limit beyond float32 is no limit.
def prepare(step: Step, state: object, data: object, order: np.ndarray, scalars: object) -> tuple[Signature, Arguments]:
    """Rows of `order` that start with -1 are padding, and come last."""
    state_structure, state_arrays = _float32(state)
    scalar_structure, scalar_arrays = _float32(scalars)
    data_leaves: list[np.ndarray | PerStep] = []
    data_structure = trees.flatten(data, data_leaves)
    data_arrays = [_data_array(leaf) for leaf in data_leaves]
    signature = Signature(
        step,
        trees.Branch(tuple, (), (state_structure, data_structure, scalar_structure)),
        tuple([Slot(array.dtype, array.shape) for array in state_arrays]),
        tuple(
            Slot(array.dtype, array.shape, isinstance(leaf, PerStep))
            for array, leaf in zip(data_arrays, data_leaves, strict=True)
        ),
        tuple([Slot(array.dtype, array.shape) for array in scalar_arrays]),
        order.shape,
    )
    count = int(np.count_nonzero(order.reshape(len(order), -1)[:, 0] >= 0))
    return signature, Arguments(state_arrays, data_arrays, scalar_arrays, np.asarray(order, np.int32, "C"), count)

"""The description that both writers read: float32 operations on the arrays of one observation.

An operation fills a new array. Slices, reshapes, transposes and broadcasts are no operations: they only change which
places of such an array a `Tensor` names. Truth is 1, and falsehood 0.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Shape = tuple[int, ...]
Margins = tuple[tuple[int, int], tuple[int, int]]
_SERIALS = itertools.count()
# The second operand with which a function leaves the first as it is.
_NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An array in C order, and how it is made."""

    shape: Shape
    operands: tuple["Tensor", ...]
    serial: int = dataclasses.field(default_factory=_SERIALS.__next__, init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> "Tensor":
        return Tensor(self, np.arange(self.size).reshape(self.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Input(Node):
    default: float | None = None  # stands in where a caller leaves it out


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Node):
    values: np.ndarray
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Node):
    """Element by element, of operands that have its shape."""

    function: str


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction(Node):
    """Along the last axis: "sum", "max", or "argmax", in which the first of equals wins."""

    function: str


class Product(Node):
    """Of a vector or a matrix with a matrix. A vector's matrix is a constant."""


class Join(Node):
    """The elements of the operands, end to end."""


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Node):
    """Of an image (height, width, channels) with constant filters (size, size, channels, filters)."""

    stride: int
    margins: Margins


@dataclasses.dataclass(frozen=True, eq=False)
class Resize(Node):
    """Averages (planes, height, width) over areas. It works in float64, so that bytes are rounded as fastrl's are."""

    overlaps: tuple[np.ndarray, np.ndarray]  # (new, old) for the rows and for the columns; each row adds up to `old`
    byte_gain: float | None  # if given, the averages are multiplied by it and rounded to bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Some elements of a node's array. It is indexed, and does arithmetic, as a NumPy array does."""

    node: Node
    places: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.places.shape

    @property
    def size(self) -> int:
        return self.places.size

    @property
    def values(self) -> np.ndarray | None:
        """Those of a constant."""
        return np.asarray(self.node.values.ravel()[self.places]) if isinstance(self.node, Constant) else None

    def __getitem__(self, index: Any) -> "Tensor":
        return Tensor(self.node, np.asarray(self.places[index]))

    def reshape(self, *shape: int) -> "Tensor":
        return Tensor(self.node, self.places.reshape(shape))

    def transpose(self, *axes: int) -> "Tensor":
        return Tensor(self.node, self.places.transpose(axes))

    def broadcast(self, shape: Shape) -> "Tensor":
        return Tensor(self.node, np.broadcast_to(self.places, shape))

    def split(self, count: int) -> list["Tensor"]:
        return [Tensor(self.node, places) for places in np.split(self.places, count)]

    def __add__(self, other: "Operand") -> "Tensor":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return apply("divide", self, other)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return Product((*self.shape[:-1], other.shape[1]), (self, other)).whole()


Operand = Tensor | np.ndarray | float


def without_repeats(array: np.ndarray) -> np.ndarray:
    """The least that broadcasts to the array."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array


def constant(values: ArrayLike, name: str = "") -> Tensor:
    with np.errstate(over="ignore"):  # A bound beyond float32 is no bound.
        array = np.array(values, np.float32)
    return Constant(array.shape, (), array, name).whole()


def _tensor(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else constant(operand)


def apply(function: str, *operands: Operand) -> Tensor:
    tensors = [_tensor(operand) for operand in operands]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    tensors = [tensor.broadcast(shape) for tensor in tensors]
    if function in _NEUTRAL and np.all(tensors[1].values == _NEUTRAL[function]):
        return tensors[0]
    return Map(shape, tuple(tensors), function).whole()


def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
    return apply("where", condition, chosen, other)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)


def reduce(function: str, x: Tensor) -> Tensor:
    """The last axis stays, with the length 1."""
    return Reduction((*x.shape[:-1], 1), (x,), function).whole()


def any_of(*flags: Tensor) -> Tensor:
    """One flag for all the elements."""
    each = [reduce("max", flat(tensor)) if tensor.size > 1 else flat(tensor) for tensor in flags]
    return functools.reduce(functools.partial(apply, "maximum"), each)


def evenly_spaced(first: int, strides: Iterable[int], shape: Sequence[int]) -> np.ndarray:
    places = np.full(shape, first)
    for index, stride in zip(np.ix_(*map(np.arange, shape)), strides, strict=True):
        places += index * stride
    return places


def is_run(places: np.ndarray) -> bool:
    """Whether each follows the one before."""
    return bool((np.diff(places.ravel()) == 1).all())


def join(parts: Iterable[Tensor]) -> Tensor:
    """A vector of the elements of all the parts."""
    filled = tuple(part for part in parts if part.size)
    if len(filled) == 1 and (is_run(filled[0].places) or isinstance(filled[0].node, Constant)):
        return filled[0].reshape(-1)
    return Join((sum(part.size for part in filled),), filled).whole()


def flat(x: Tensor) -> Tensor:
    return join([x])


def nodes_behind(results: Iterable[Tensor]) -> list[Node]:
    """All that the results need, in an order in which they can be made."""
    found: set[Node] = set()
    waiting = [result.node for result in results]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [operand.node for operand in node.operands]
    return sorted(found, key=lambda node: node.serial)


class Port(NamedTuple):
    """A part of an observation or of an action."""

    name: str  # The user's own text, as is the description.
    description: str
    tensor: Tensor
    is_integer: bool = False


@dataclasses.dataclass(frozen=True)
class Model:
    """One step of a policy. Where it has `failed`, the actions are NaN and the next state is the state."""

    observations: Sequence[Port]
    actions: Sequence[Port]
    action_has_parts: bool
    failed: Tensor
    mask: Tensor | None
    state: Tensor | None
    next_state: Tensor | None

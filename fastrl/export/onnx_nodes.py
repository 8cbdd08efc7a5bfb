"""A graph's operations as ONNX's. Each value there has a further first axis, for the rows of a batch."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl.export.graph import (
    Constant,
    Convolution,
    Join,
    Map,
    Node,
    Product,
    Reduction,
    Resize,
    Shape,
    Tensor,
    is_run,
    without_repeats,
)

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    **{
        name: name.capitalize()
        for name in ("relu", "elu", "tanh", "sigmoid", "abs", "floor", "round", "sqrt", "exp", "log", "pow")
    },
    **{name: name.capitalize() for name in ("sin", "cos", "erf")},
}


def _atan2(nodes: "Nodes", y: str, x: str) -> str:
    zero = nodes.floats(0)
    slope = nodes.add("Where", nodes.add("Equal", y, zero), zero, nodes.add("Div", y, x))
    half_turn = nodes.add("Where", nodes.add("Less", y, zero), nodes.floats(-math.pi), nodes.floats(math.pi))
    # The reciprocal tells -0 from 0.
    is_left = nodes.add("Less", nodes.add("Reciprocal", x), zero)
    return nodes.add("Add", nodes.add("Atan", slope), nodes.add("Where", is_left, half_turn, zero))


# The functions that ONNX has no one operator for.
_FORMULAS: dict[str, Callable[..., str]] = {
    "less": lambda nodes, x, y: nodes.cast(nodes.add("Less", x, y)),
    "less_equal": lambda nodes, x, y: nodes.cast(nodes.add("LessOrEqual", x, y)),
    "equal": lambda nodes, x, y: nodes.cast(nodes.add("Equal", x, y)),
    "not_equal": lambda nodes, x, y: nodes.cast(nodes.add("Not", nodes.add("Equal", x, y))),
    "not_finite": lambda nodes, x: nodes.cast(nodes.add("Or", nodes.add("IsNaN", x), nodes.add("IsInf", x))),
    "where": lambda nodes, condition, x, y: nodes.add("Where", nodes.cast(condition, np.bool_), x, y),
    "expm1": lambda nodes, x: nodes.add("Sub", nodes.add("Exp", x), nodes.floats(1)),
    "log1p": lambda nodes, x: nodes.add("Log", nodes.add("Add", x, nodes.floats(1))),
    "erfc": lambda nodes, x: nodes.add("Sub", nodes.floats(1), nodes.add("Erf", x)),
    "atan2": _atan2,
}
FUNCTIONS = _OPERATORS.keys() | _FORMULAS.keys()


class Value(NamedTuple):
    name: str
    shape: Shape  # after the first axis
    is_batched: bool  # or else that axis has the length 1, for all rows


class Nodes:
    """Collects ONNX's nodes and initialisers. `new_name` makes a name like the given one that is not taken."""

    def __init__(self, onnx: ModuleType, new_name: Callable[[str], str]) -> None:
        self._onnx = onnx
        self._new_name = new_name
        self._values: dict[Node, Value] = {}
        self._known: dict[object, str] = {}
        self._first_input = ""
        self.protos: list[Any] = []
        self.arrays: dict[str, np.ndarray] = {}

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """The name of the result. What has been computed once is not computed again."""
        key = operator, inputs, repr(attributes)
        if key not in self._known:
            output = self._known[key] = self._new_name(f"{operator}_{len(self.protos)}")
            self.protos.append(self._onnx.helper.make_node(operator, inputs, [output], **attributes))
        return self._known[key]

    def _array(self, array: np.ndarray, name: str = "") -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = self._new_name(name or f"constant_{len(self.arrays)}")
            self.arrays[self._known[key]] = array
        return self._known[key]

    def floats(self, values: ArrayLike, name: str = "") -> str:
        return self._array(np.asarray(values, np.float32), name)

    def integers(self, values: ArrayLike) -> str:
        return self._array(np.asarray(values, np.int64))

    def cast(self, x: str, dtype: type = np.float32) -> str:
        return self.add("Cast", x, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def take_input(self, node: Node, name: str, is_optional: bool = False) -> None:
        """An optional one may have one row for all."""
        self._first_input = self._first_input or name
        value = Value(name, node.shape, not is_optional)
        self._values[node] = self._for_each_row(value)

    def make(self, node: Node) -> None:
        """After its operands."""
        if not node.operands:
            return
        match node:
            case Map():
                name = self._map(node)
            case Reduction():
                name = self._reduction(node)
            case Product():
                name = self._product(node)
            case Convolution():
                name = self._convolution(node)
            case Resize():
                name = self._resize(node)
            case Join():
                parts = [self.rows_of(part.reshape(-1)) for part in node.operands]
                name = self.add("Concat", *parts, axis=1) if parts[1:] else parts[0]
        is_batched = isinstance(node, Join) or any(map(self._is_batched, node.operands))
        self._values[node] = Value(name, node.shape, is_batched)

    def rows_of(self, x: Tensor) -> str:
        """In its whole shape, with a row for each observation."""
        return self._for_each_row(self._whole(x)).name

    def _is_batched(self, x: Tensor) -> bool:
        return x.node in self._values and self._values[x.node].is_batched

    def _for_each_row(self, x: Value) -> Value:
        if x.is_batched:
            return x
        rows = self.add("Shape", self._first_input, end=1)
        shape = self.add("Concat", rows, self.integers(x.shape), axis=0) if x.shape else rows
        return Value(self.add("Expand", x.name, shape), x.shape, True)

    def _reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        return x._replace(name=self.add("Reshape", x.name, self.integers([0, *shape])), shape=tuple(shape))

    def _least(self, x: Tensor) -> Value:
        """With the length 1 on the axes along which it repeats itself."""
        if isinstance(x.node, Constant):
            values = without_repeats(np.asarray(x.values))
            return Value(self.floats(values[None], x.node.name), values.shape, False)
        places = without_repeats(x.places)
        source = self._values[x.node]
        low = int(places.min())
        span = int(places.max()) + 1 - low
        if span < x.node.size:
            ends = (self.integers([number]) for number in (low, low + span, 1))
            name = self.add("Slice", self._reshaped(source, [x.node.size]).name, *ends)
            source = source._replace(name=name, shape=(span,))
        if is_run(places):
            return self._reshaped(source, places.shape)
        # From the axis with the longest stride to that with the shortest.
        order = np.argsort([-np.diff(places, axis=axis).max(initial=0) for axis in range(places.ndim)], kind="stable")
        if is_run(laid_out := places.transpose(order)):
            axes = [0, *(1 + np.argsort(order)).tolist()]
            name = self.add("Transpose", self._reshaped(source, laid_out.shape).name, perm=axes)
        else:
            indices = self._array((places - low).astype(np.int32))
            name = self.add("Gather", self._reshaped(source, [span]).name, indices, axis=1)
        return source._replace(name=name, shape=places.shape)

    def _expanded(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        return x._replace(name=self.add("Expand", x.name, self.integers([1, *shape])), shape=shape)

    def _whole(self, x: Tensor) -> Value:
        return self._expanded(self._least(x), x.shape)

    def _map(self, node: Map) -> str:
        operands = [self._least(operand) for operand in node.operands]
        names = [operand.name for operand in operands]
        function = node.function
        name = self.add(_OPERATORS[function], *names) if function in _OPERATORS else _FORMULAS[function](self, *names)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self._expanded(Value(name, shape, False), node.shape).name

    def _reduction(self, node: Reduction) -> str:
        x = self._whole(node.operands[0]).name
        axis = len(node.shape)
        if node.function == "argmax":
            return self.cast(self.add("ArgMax", x, axis=axis))
        if node.function == "sum":
            return self.add("ReduceSum", x, self.integers([axis]))
        return self.add("ReduceMax", x, axes=[axis])

    def _product(self, node: Product) -> str:
        left, right = node.operands
        is_constant = isinstance(right.node, Constant)
        matrix = self._constant(right) if is_constant else self._whole(right).name
        return self.add("MatMul", self._whole(left).name, matrix)

    def _constant(self, x: Tensor) -> str:
        """Without an axis for the rows."""
        assert isinstance(x.node, Constant)
        return self.floats(np.asarray(x.values), x.node.name)

    def _convolution(self, node: Convolution) -> str:
        image, filters = node.operands
        (top, bottom), (left, right) = node.margins
        inputs = self._whole(image.transpose(2, 0, 1)).name, self._constant(filters.transpose(3, 2, 0, 1))
        attributes = {
            "kernel_shape": filters.shape[:2],
            "strides": [node.stride] * 2,
            "pads": [top, left, bottom, right],
        }
        return self.add("Transpose", self.add("Conv", *inputs, **attributes), perm=[0, 2, 3, 1])

    def _resize(self, node: Resize) -> str:
        (planes,) = node.operands
        of_rows, of_columns = node.overlaps
        x = self.add("MatMul", self._array(of_rows), self.cast(self._whole(planes).name, np.float64))
        x = self.add("MatMul", x, self._array(of_columns.T))
        x = self.add("Div", x, self._array(np.array(math.prod(planes.shape[1:]), np.float64)))
        if node.byte_gain is not None:
            x = self.add("Mul", x, self._array(np.array(node.byte_gain, np.float64)))
            x = self.add("Round", self.add("Min", x, self._array(np.array(255.0))))
        return self.cast(x)

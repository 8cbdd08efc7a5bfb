"""The rules for TensorFlow's element-wise operations."""

import functools
import math
from collections.abc import Callable

from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel.codes import Code, Function
from fastrl.graphs.player.lowering.builder import Builder, Value
from fastrl.graphs.player.lowering.nodes import Node, Rule
from fastrl.graphs.player.lowering.views import View

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = -1.7580993408473768


class Formula:
    """A value with Python's operators. `==` is not among them."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self._builder = builder
        self.view = builder.view(value)

    def _view_of(self, term: "Term") -> View:
        return term.view if isinstance(term, Formula) else self._builder.view(term)

    def apply(self, code: Code, *others: "Term") -> "Formula":
        return Formula(self._builder, self._builder.apply(code, self.view, *map(self._view_of, others)))

    def call(self, function: Function, other: "Term" = 0.0) -> "Formula":
        return Formula(self._builder, self._builder.call(function, self.view, self._view_of(other)))

    def choose(self, chosen: "Term", other: "Term") -> "Formula":
        return Formula(self._builder, self._builder.select(self.view, self._view_of(chosen), self._view_of(other)))

    def __add__(self, other: "Term") -> "Formula":
        return self.apply(Code.ADD, other)

    def __sub__(self, other: "Term") -> "Formula":
        return self.apply(Code.SUBTRACT, other)

    def __mul__(self, other: "Term") -> "Formula":
        return self.apply(Code.MULTIPLY, other)

    def __truediv__(self, other: "Term") -> "Formula":
        return self.apply(Code.DIVIDE, other)

    def __rtruediv__(self, other: float) -> "Formula":
        return self.apply(Code.DIVIDE_INTO, other)

    def __neg__(self) -> "Formula":
        return self * -1.0

    def __abs__(self) -> "Formula":
        return self.apply(Code.ABS)

    def __lt__(self, other: "Term") -> "Formula":
        return self.apply(Code.LESS, other)

    def __gt__(self, other: "Term") -> "Formula":
        return self.apply(Code.GREATER, other)


Term = Formula | float


def _power(x: Formula, y: Formula) -> Formula:
    if y.view.shape == () and y.view.number in (1, 2, 3):
        return functools.reduce(Formula.__mul__, [x] * int(y.view.number))
    return x.call(Function.POW, y)


def _ceil(x: Formula) -> Formula:
    return -(-x).apply(Code.FLOOR)


def _round(x: Formula) -> Formula:
    """Adding 2 ** 23 leaves no bits for a fraction, and rounds halves to even."""
    shift = (x < 0).choose(-(2.0**23), 2.0**23)
    return (abs(x) < 2**23).choose(x + shift - shift, x)


def _is_nan(x: Formula) -> Formula:
    return x.apply(Code.NOT_EQUAL, x)


_CODES = {
    "Add": Code.ADD,
    "AddV2": Code.ADD,
    "Sub": Code.SUBTRACT,
    "Mul": Code.MULTIPLY,
    "RealDiv": Code.DIVIDE,
    "Maximum": Code.MAXIMUM,
    "Minimum": Code.MINIMUM,
    "Less": Code.LESS,
    "LessEqual": Code.LESS_EQUAL,
    "Greater": Code.GREATER,
    "GreaterEqual": Code.GREATER_EQUAL,
    "Equal": Code.EQUAL,
    "NotEqual": Code.NOT_EQUAL,
    "LogicalAnd": Code.MULTIPLY,
    "LogicalOr": Code.MERGE,
    "Abs": Code.ABS,
    "Floor": Code.FLOOR,
    "Sqrt": Code.SQRT,
    "Exp": Code.EXP,
    "Expm1": Code.EXPM1,
    "Log": Code.LOG,
    "Log1p": Code.LOG1P,
    "Tanh": Code.TANH,
    "Sigmoid": Code.SIGMOID,
    "Relu": Code.RELU,
    "Elu": Code.ELU,
    "ReluGrad": Code.GATE,
}

# In a gradient, y is the result of the function, and dy the gradient of that.
_FORMULAS: dict[str, Callable[..., Formula]] = {
    "Neg": lambda x: -x,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "Reciprocal": lambda x: 1.0 / x,
    "Rsqrt": lambda x: 1.0 / x.apply(Code.SQRT),
    "Pow": _power,
    "Sign": lambda x: _is_nan(x).choose(x, (x > 0) - (x < 0)),
    "Ceil": _ceil,
    "Round": _round,
    "Rint": _round,
    "Sin": lambda x: x.call(Function.SIN),
    "Cos": lambda x: x.call(Function.COS),
    "Erf": lambda x: x.call(Function.ERF),
    "Erfc": lambda x: x.call(Function.ERFC),
    "Atan": lambda x: x.call(Function.ATAN2, 1.0),
    "Atan2": lambda y, x: y.call(Function.ATAN2, x),
    "Atanh": lambda x: (x.apply(Code.LOG1P) - (-x).apply(Code.LOG1P)) * 0.5,
    "IsNan": _is_nan,
    "IsInf": lambda x: abs(x).apply(Code.EQUAL, math.inf),
    "IsFinite": lambda x: abs(x) < math.inf,
    "LogicalNot": lambda x: x.apply(Code.EQUAL, 0.0),
    "SelectV2": lambda condition, x, y: condition.choose(x, y),
    "DivNoNan": lambda x, y: y.choose(x / y, 0.0),
    "MulNoNan": lambda x, y: y.choose(x * y, 0.0),
    "Xlogy": lambda x, y: x.choose(x * y.apply(Code.LOG), 0.0),
    "Xdivy": lambda x, y: x.choose(x / y, 0.0),
    "Relu6": lambda x: x.apply(Code.RELU).apply(Code.MINIMUM, 6.0),
    "Selu": lambda x: (x < 0).choose(x.apply(Code.EXPM1) * -_SELU_FLOOR, x * _SELU_SCALE),
    "Softplus": lambda x: (-abs(x)).apply(Code.EXP).apply(Code.LOG1P) + x.apply(Code.RELU),
    "Softsign": lambda x: x / (abs(x) + 1.0),
    "TanhGrad": lambda y, dy: dy.apply(Code.TANH_SLOPE, y),
    "SigmoidGrad": lambda y, dy: dy.apply(Code.SIGMOID_SLOPE, y),
    "SqrtGrad": lambda y, dy: dy * 0.5 / y,
    "RsqrtGrad": lambda y, dy: dy * -0.5 * y * (y * y),
    "ReciprocalGrad": lambda y, dy: -(dy * y * y),
    "Relu6Grad": lambda dy, x: dy * ((x > 0) * (x < 6)),
    "EluGrad": lambda dy, y: (y < 0).choose((y + 1.0) * dy, dy),
    "SeluGrad": lambda dy, y: (y < 0).choose(y - _SELU_FLOOR, _SELU_SCALE) * dy,
    "SoftplusGrad": lambda dy, x: dy * x.apply(Code.SIGMOID),
    "SoftsignGrad": lambda dy, x: dy / ((abs(x) + 1.0) * (abs(x) + 1.0)),
}


def _formulas(builder: Builder, node: Node) -> list[Formula]:
    return [Formula(builder, value) for value in node.inputs]


def _code_rule(builder: Builder, node: Node) -> View:
    return builder.apply(_CODES[node.kind], *node.inputs)


def _formula_rule(builder: Builder, node: Node) -> View:
    return _FORMULAS[node.kind](*_formulas(builder, node)).view


def _bias_add(builder: Builder, node: Node) -> View:
    if node.attribute("data_format") == b"NCHW":
        raise NotLowered(node.kind, "with channels first")
    return builder.apply(Code.ADD, *node.inputs)


def _leaky_relu(builder: Builder, node: Node) -> View:
    """Also its gradient, whose inputs are dy and x."""
    formulas = _formulas(builder, node)
    leak = node.attribute("alpha")
    is_positive = formulas[-1] > 0
    slope = is_positive.apply(Code.MAXIMUM, leak) if 0 <= leak <= 1 else is_positive.choose(1.0, leak)
    return (formulas[0] * slope).view


def _select(builder: Builder, node: Node) -> View:
    """The older operation, whose condition may be a vector that chooses whole rows."""
    condition, chosen, other = map(builder.view, node.inputs)
    rank = len(condition.shape)
    return builder.select(condition.picked([*range(rank), *[None] * (len(chosen.shape) - rank)]), chosen, other)


def _cast(builder: Builder, node: Node) -> View:
    (x,) = _formulas(builder, node)
    source = node.attribute("SrcT")
    target = node.attribute("DstT")
    if target.is_bool:
        return x.apply(Code.NOT_EQUAL, 0.0).view
    if target.is_integer and target.size < 4:
        raise NotLowered(node.kind, f"to {target.name}")
    if target.is_integer and source.is_floating:
        return (x < 0).choose(_ceil(x), x.apply(Code.FLOOR)).view
    return x.view


RULES: dict[str, Rule] = {
    **dict.fromkeys(_CODES, _code_rule),
    **dict.fromkeys(_FORMULAS, _formula_rule),
    "BiasAdd": _bias_add,
    "LeakyRelu": _leaky_relu,
    "LeakyReluGrad": _leaky_relu,
    "Select": _select,
    "Cast": _cast,
}

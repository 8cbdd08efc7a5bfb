"""The rules for TensorFlow's operations that combine many elements: reductions and matrix products."""

import functools
import math

import numpy as np

from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering.builder import Builder
from fastrl.graphs.player.lowering.nodes import Array, Node, Rule
from fastrl.graphs.player.lowering.views import View

_SHALLOW = 16


def _sum(builder: Builder, x: View, axes: list[int]) -> View:
    return builder.reduce(Code.SUM_INTO, x, axes)


def _mean(builder: Builder, x: View, axes: list[int]) -> View:
    return builder.apply(Code.DIVIDE, _sum(builder, x, axes), math.prod(x.shape[axis] for axis in axes))


def _max(builder: Builder, x: View, axes: list[int]) -> View:
    return builder.reduce(Code.MAX_INTO, x, axes)


def _min(builder: Builder, x: View, axes: list[int]) -> View:
    return builder.apply(Code.MULTIPLY, _max(builder, builder.apply(Code.MULTIPLY, x, -1.0), axes), -1.0)


def _all(builder: Builder, x: View, axes: list[int]) -> View:
    return builder.apply(Code.EQUAL, _max(builder, builder.apply(Code.EQUAL, x, 0.0), axes), 0.0)


_REDUCERS = {"Sum": _sum, "Mean": _mean, "Max": _max, "Min": _min, "Any": _max, "All": _all}


def _without(view: View, axes: list[int]) -> View:
    return view.picked([axis for axis in range(len(view.shape)) if axis not in axes])


def _reduction(builder: Builder, node: Node) -> View:
    if node.kind == "Mean" and not node.attribute("T").is_floating:
        raise NotLowered(node.kind, "of integers")
    x = builder.view(node.inputs[0])
    axes = [int(axis) % len(x.shape) for axis in np.ravel(node.known(1))]
    reduced = _REDUCERS[node.kind](builder, x, axes)
    return reduced if node.attribute("keep_dims") else _without(reduced, axes)


def _bias_add_gradient(builder: Builder, node: Node) -> View:
    if node.attribute("data_format") == b"NCHW":
        raise NotLowered(node.kind, "with channels first")
    x = builder.view(node.inputs[0])
    axes = list(range(len(x.shape) - 1))
    return _without(_sum(builder, x, axes), axes)


def _arg_max(builder: Builder, node: Node) -> View:
    """Also ArgMin. The first of equals wins, and NaN never does."""
    x = builder.apply(Code.MULTIPLY, node.inputs[0], 1.0 if node.kind == "ArgMax" else -1.0)
    x = builder.select(builder.apply(Code.EQUAL, x, x), x, -math.inf)
    axis = node.known(1) % len(x.shape)
    is_best = builder.apply(Code.EQUAL, x, _max(builder, x, [axis]))
    length = x.shape[axis]
    countdown = np.arange(length, 0, -1).reshape(-1, *[1] * (len(x.shape) - 1 - axis))
    earliest = _max(builder, builder.apply(Code.MULTIPLY, is_best, countdown), [axis])
    return _without(builder.apply(Code.SUBTRACT_FROM, earliest, length), [axis])


def _softmax_parts(builder: Builder, logits: Array) -> tuple[View, View, View]:
    """The logits less their maximum, the exponentials of that, and the sum of those."""
    x = builder.view(logits)
    last = [len(x.shape) - 1]
    shifted = builder.apply(Code.SUBTRACT, x, _max(builder, x, last))
    odds = builder.apply(Code.EXP, shifted)
    return shifted, odds, _sum(builder, odds, last)


def _softmax(builder: Builder, node: Node) -> View:
    _, odds, total = _softmax_parts(builder, node.inputs[0])
    return builder.apply(Code.DIVIDE, odds, total)


def _log_softmax(builder: Builder, node: Node) -> View:
    shifted, _, total = _softmax_parts(builder, node.inputs[0])
    return builder.apply(Code.SUBTRACT, shifted, builder.apply(Code.LOG, total))


def _cumulative_sum(builder: Builder, node: Node) -> View:
    x = builder.view(node.inputs[0])
    axis = node.known(1) % len(x.shape)
    direction = -1 if node.attribute("reverse") else 1
    totals = [builder.view(np.zeros(x.sliced(axis, 0, 1).shape))]
    for index in range(x.shape[axis])[::direction]:
        totals.append(builder.apply(Code.ADD, totals[-1], x.sliced(axis, index, 1)))
    totals = totals[:-1] if node.attribute("exclusive") else totals[1:]
    return builder.concatenate(totals[::direction], axis)


def _add_all(builder: Builder, node: Node) -> View:
    """Shallow products, as in the gradient of a recurrent cell's weights, are much faster as one deep product."""
    terms = []
    shallow = []
    for term in map(builder.view, node.inputs):
        if term in builder.factors and builder.factors[term][1].shape[0] <= _SHALLOW:
            shallow.append(builder.factors[term])
        else:
            terms.append(term)
    if shallow:
        left = builder.concatenate([left.picked([1, 0]) for left, _ in shallow], 0).picked([1, 0])
        terms.append(builder.product(left, builder.concatenate([right for _, right in shallow], 0), sums_rows=True))
    return functools.reduce(functools.partial(builder.apply, Code.ADD), terms)


def _matrix_product(builder: Builder, node: Node) -> View:
    """A batch of products is written out one by one."""
    flags = ("transpose_a", "transpose_b") if node.kind == "MatMul" else ("adj_x", "adj_y")
    factors = [builder.view(value) for value in node.inputs]
    batch = np.broadcast_shapes(*(factor.shape[:-2] for factor in factors))
    factors = [factor.broadcast(batch + factor.shape[-2:]) for factor in factors]
    products = []
    for position in np.ndindex(batch):
        matrices = []
        for factor, flag in zip(factors, flags, strict=True):
            for axis, index in enumerate(position):
                factor = factor.sliced(axis, index, 1)
            matrices.append(factor.picked([-1, -2] if node.attribute(flag) else [-2, -1]))
        products.append(builder.product(matrices[0], matrices[1], sums_rows=node.attribute(flags[0])))
    return builder.reshape(builder.concatenate(products, 0), batch + products[0].shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCERS, _reduction),
    "BiasAddGrad": _bias_add_gradient,
    "ArgMax": _arg_max,
    "ArgMin": _arg_max,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Cumsum": _cumulative_sum,
    "AddN": _add_all,
    "MatMul": _matrix_product,
    "BatchMatMulV2": _matrix_product,
}

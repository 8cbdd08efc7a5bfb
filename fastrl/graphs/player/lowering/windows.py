"""The rules for convolutions and pooling. Their gradients have none, so these serve for acting."""

import math

import numpy as np

from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering.builder import Builder, Value
from fastrl.graphs.player.lowering.nodes import Node, Rule
from fastrl.graphs.player.lowering.views import View

_IMAGE_AXES = (1, 2)


def _windows(builder: Builder, node: Node, images: Value, size: tuple[int, ...], filling: float) -> View:
    """From (images, height, width, channels), a view of (images, rows, columns, size[0], size[1], channels)."""
    steps = node.attribute("strides")
    is_dilated = "dilations" in node.definition.attr and set(node.attribute("dilations")) != {1}
    is_plain = node.attribute("data_format") == b"NHWC" and steps[0] == steps[3] == 1
    if is_dilated or not is_plain or node.attribute("padding") not in (b"VALID", b"SAME"):
        raise NotLowered(node.kind, "with dilations, channels first or explicit padding")
    x = builder.view(images)
    for axis, length in zip(_IMAGE_AXES, size, strict=True):
        reach = (math.ceil(x.shape[axis] / steps[axis]) - 1) * steps[axis] + length
        margin = max(reach - x.shape[axis], 0) if node.attribute("padding") == b"SAME" else 0
        widths = margin // 2, margin - margin // 2
        before, after = (builder.view(filling).broadcast(x.sliced(axis, 0, width).shape) for width in widths)
        x = builder.concatenate([before, x, after], axis)
    windows = x.picked([0, 1, 2, 1, 2, 3])
    for axis, length in zip(_IMAGE_AXES, size, strict=True):
        count = (x.shape[axis] - length) // steps[axis] + 1
        windows = windows.sliced(axis, 0, count, steps[axis]).sliced(axis + 2, 0, length)
    return windows


def _convolution(builder: Builder, node: Node) -> View:
    filters = builder.view(node.inputs[1])
    if filters.shape[2] != node.inputs[0].shape[3]:
        raise NotLowered(node.kind, "with groups of channels")
    windows = _windows(builder, node, node.inputs[0], filters.shape[:2], 0.0)
    patches = builder.reshape(windows, (math.prod(windows.shape[:3]), math.prod(filters.shape[:3])))
    matrix = builder.reshape(filters, (patches.shape[1], filters.shape[3]))
    return builder.reshape(builder.product(patches, matrix), (*windows.shape[:3], filters.shape[3]))


def _pooled(builder: Builder, node: Node, images: Value, code: Code, filling: float) -> View:
    _, *size, across_channels = node.attribute("ksize")
    if across_channels != 1:
        raise NotLowered(node.kind, "across channels")
    windows = _windows(builder, node, images, tuple(size), filling)
    total = windows.picked([0, 1, 2, 5])
    for row, column in list(np.ndindex(*size))[1:]:
        total = builder.apply(code, total, windows.sliced(3, row, 1).sliced(4, column, 1).picked([0, 1, 2, 5]))
    return total


def _average_pool(builder: Builder, node: Node) -> View:
    """Padding does not count."""
    counts = _pooled(builder, node, np.ones((1, *node.inputs[0].shape[1:3], 1)), Code.ADD, 0.0)
    return builder.apply(Code.DIVIDE, _pooled(builder, node, node.inputs[0], Code.ADD, 0.0), counts)


RULES: dict[str, Rule] = {
    "Conv2D": _convolution,
    "MaxPool": lambda builder, node: _pooled(builder, node, node.inputs[0], Code.MAXIMUM, -math.inf),
    "AvgPool": _average_pool,
}

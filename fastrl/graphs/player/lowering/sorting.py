"""The rule for sorting: Batcher's bitonic network, whose comparisons do not depend on the data.

The sorted axis lies outermost, so that each comparison works on all rows at once, along the vectors.
"""

import math
from collections.abc import Iterator

import numpy as np

from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering.builder import Builder, Value
from fastrl.graphs.player.lowering.nodes import Array, Node, Rule
from fastrl.graphs.player.lowering.views import View, allocate


def _stages(length: int) -> Iterator[tuple[int, bool]]:
    """The size of the blocks whose halves are compared, and whether the second half is read backwards."""
    for level in range(1, length.bit_length()):
        for sublevel in range(level, 0, -1):
            yield 2**sublevel, sublevel == level


def _halves(builder: Builder, whole: View, block: int, is_mirrored: bool) -> tuple[View, View]:
    length, rows = whole.shape
    half = block // 2
    blocks = builder.reshape(whole, (length // block, block, rows))
    second = blocks.sliced(1, block - 1, half, -1) if is_mirrored else blocks.sliced(1, half, half)
    return blocks.sliced(1, 0, half), second


def _joined(builder: Builder, like: View, stage: tuple[int, bool], *values: Value) -> View:
    whole = allocate(like.shape, [0, 1])
    for half, value in zip(_halves(builder, whole, *stage), values, strict=True):
        builder.assign(half, value)
    return whole


def _top_k(builder: Builder, node: Node) -> list[Array]:
    """Of equals, the earlier comes first. The indices cost nothing unless something reads them."""
    x = builder.view(node.inputs[0])
    *leading, count = x.shape
    kept = node.known(1)
    if not kept:
        return [np.zeros((*leading, 0), np.float32), np.zeros((*leading, 0), np.int32)]
    rows = math.prod(leading)
    length = 1 << (count - 1).bit_length()
    values = allocate((length, rows), [0, 1])
    builder.assign(values.sliced(0, 0, count), builder.reshape(x, (rows, count)).picked([1, 0]))
    if count < length:
        builder.assign(values.sliced(0, count, length - count), -math.inf)
    indices = builder.view(np.arange(length)[:, None]).broadcast(values.shape)

    for stage in _stages(length):
        first, second = _halves(builder, values, *stage)
        i, j = _halves(builder, indices, *stage)
        is_tied = builder.apply(Code.EQUAL, first, second)
        swaps = builder.select(is_tied, builder.apply(Code.LESS, j, i), builder.apply(Code.LESS, first, second))
        indices = _joined(builder, values, stage, builder.select(swaps, j, i), builder.select(swaps, i, j))
        greater = builder.apply(Code.MAXIMUM, first, second)
        values = _joined(builder, values, stage, greater, builder.apply(Code.MINIMUM, first, second))
    return [builder.reshape(each.sliced(0, 0, kept).picked([1, 0]), (*leading, kept)) for each in (values, indices)]


RULES: dict[str, Rule] = {"TopKV2": _top_k}

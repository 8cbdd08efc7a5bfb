"""The rules for TensorFlow's operations that only move elements. Most of them just make another view."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering.builder import Builder
from fastrl.graphs.player.lowering.nodes import Array, Node, Rule
from fastrl.graphs.player.lowering.views import View, allocate, best_order, long_axes


def _or_empty(view: View) -> Array:
    return view if view.size else np.zeros(view.shape, np.float32)


def _with_axis(view: View, axis: int) -> View:
    axes: list[int | None] = list(range(len(view.shape)))
    axes.insert(axis % (len(axes) + 1), None)
    return view.picked(axes)


def _reshape(builder: Builder, node: Node) -> View:
    x = builder.view(node.inputs[0])
    lengths = np.ravel(node.known(1)).astype(int).tolist()
    shape = tuple(x.size // -math.prod(lengths) if length < 0 else length for length in lengths)
    return builder.reshape(x, shape)


def _squeeze(builder: Builder, node: Node) -> View:
    x = builder.view(node.inputs[0])
    dropped = [axis % len(x.shape) for axis in node.attribute("squeeze_dims")]
    return x.picked([axis for axis in range(len(x.shape)) if axis not in dropped] if dropped else long_axes(x.shape))


def _tile(builder: Builder, node: Node) -> Array:
    x = builder.view(node.inputs[0])
    pairs = list(zip(node.known(1), x.shape, strict=True))
    shape = tuple(count * length for count, length in pairs)
    if 0 in shape:
        return np.zeros(shape, np.float32)
    spaced = x.picked([each for axis in range(len(pairs)) for each in (None, axis)])
    return builder.reshape(spaced.broadcast(tuple(itertools.chain(*pairs))), shape)


def _reverse(builder: Builder, node: Node) -> View:
    x = builder.view(node.inputs[0])
    for axis in node.known(1):
        x = x.sliced(axis % len(x.shape), x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _slice(builder: Builder, node: Node) -> Array:
    x = builder.view(node.inputs[0])
    for axis, (start, length) in enumerate(zip(node.known(1), node.known(2), strict=True)):
        x = x.sliced(axis, start, x.shape[axis] - start if length < 0 else length)
    return _or_empty(x)


def _indexed(x: View, node: Node) -> View:
    """x[...], with the index of a StridedSlice or of its gradient."""
    ranges = list(zip(node.known(1), node.known(2), node.known(3), strict=True))
    masks = {name: node.attribute(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    kept: list[int | None] = []
    axis = 0
    for position, (start, stop, step) in enumerate(ranges):
        flags = {name for name, mask in masks.items() if mask >> position & 1}
        if "ellipsis" in flags:
            skipped = len(x.shape) - (len(ranges) - 1 - masks["new_axis"].bit_count())
            kept.extend(range(axis, axis + skipped))
            axis += skipped
        elif "new_axis" in flags:
            kept.append(None)
        elif "shrink_axis" in flags:
            x = x.sliced(axis, range(x.shape[axis])[start], 1)
            axis += 1
        else:
            chosen = range(x.shape[axis])[None if "begin" in flags else start : None if "end" in flags else stop : step]
            x = x.sliced(axis, chosen.start, len(chosen), step)
            kept.append(axis)
            axis += 1
    return x.picked([*kept, *range(axis, len(x.shape))])


def _strided_slice_gradient(builder: Builder, node: Node) -> View:
    shape = tuple(node.known(0))
    whole = allocate(shape, best_order(shape))
    part = _indexed(whole, node)
    if part.size < whole.size:
        builder.assign(whole, 0.0)
    builder.assign(part, node.inputs[4])
    return whole


def _pieces(x: View, axis: int, lengths: Sequence[int]) -> list[View]:
    starts = itertools.accumulate(lengths, initial=0)
    return [x.sliced(axis % len(x.shape), start, length) for start, length in zip(starts, lengths, strict=False)]


def _split(builder: Builder, node: Node) -> list[Array]:
    x = builder.view(node.inputs[1])
    axis = node.known(0)
    count = node.attribute("num_split")
    return list(_pieces(x, axis, [x.shape[axis] // count] * count))


def _split_unevenly(builder: Builder, node: Node) -> list[Array]:
    x = builder.view(node.inputs[0])
    axis = node.known(2)
    rest = x.shape[axis] - sum(node.known(1)) - 1
    lengths = [rest if length < 0 else length for length in node.known(1)]
    return list(map(_or_empty, _pieces(x, axis, lengths)))


def _unpack(builder: Builder, node: Node) -> list[Array]:
    x = builder.view(node.inputs[0])
    axis = node.attribute("axis") % len(x.shape)
    others = [each for each in range(len(x.shape)) if each != axis]
    return [piece.picked(others) for piece in _pieces(x, axis, [1] * x.shape[axis])]


def _pack(builder: Builder, node: Node) -> View:
    axis = node.attribute("axis") % (len(node.inputs[0].shape) + 1)
    return builder.concatenate([_with_axis(builder.view(value), axis) for value in node.inputs], axis)


def _concatenate(builder: Builder, node: Node) -> View:
    return builder.concatenate(node.inputs[:-1], node.known(-1) % len(node.inputs[0].shape))


def _pad(builder: Builder, node: Node) -> View:
    x = builder.view(node.inputs[0])
    filling = builder.view(node.inputs[2] if node.kind == "PadV2" else 0.0)
    for axis, margins in enumerate(node.known(1)):
        before, after = (filling.broadcast(x.sliced(axis, 0, margin).shape) for margin in margins)
        x = builder.concatenate([before, x, after], axis)
    return x


def _known_indices(node: Node, length: int) -> np.ndarray:
    indices = np.array(node.known(1), np.int64)
    if ((indices < 0) | (indices >= length)).any():
        raise NotLowered(node.kind, "with an index that is out of range")
    return indices


def _gather(builder: Builder, node: Node) -> Array:
    if node.attribute("batch_dims"):
        raise NotLowered(node.kind, "with batch dimensions")
    axis = node.known(2) % len(node.inputs[0].shape)
    indices = _known_indices(node, node.inputs[0].shape[axis])
    x = builder.view(node.inputs[0])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not indices.size:
        return np.zeros(shape, np.float32)
    runs = np.split(indices.ravel(), np.flatnonzero(np.diff(indices.ravel()) != 1) + 1)
    return builder.reshape(builder.concatenate([x.sliced(axis, int(run[0]), len(run)) for run in runs], axis), shape)


def _segment_sum(builder: Builder, node: Node) -> View:
    """The gradient of a gather."""
    segments = _known_indices(node, node.known(2))
    x = builder.view(node.inputs[0])
    x = builder.reshape(x, (segments.size, *x.shape[segments.ndim :]))
    zeros = builder.view(np.zeros((1, *x.shape[1:])))
    totals = []
    for segment in range(node.known(2)):
        members = [x.sliced(0, row, 1) for row in np.flatnonzero(segments == segment).tolist()]
        totals.append(functools.reduce(functools.partial(builder.apply, Code.ADD), members, zeros))
    return builder.concatenate(totals, 0)


def _one_hot(builder: Builder, node: Node) -> View:
    axis = node.attribute("axis") % (len(node.inputs[0].shape) + 1)
    indices = _with_axis(builder.view(node.inputs[0]), axis)
    classes = np.arange(node.known(1)).reshape(-1, *[1] * (len(indices.shape) - 1 - axis))
    return builder.select(builder.apply(Code.EQUAL, indices, classes), node.inputs[2], node.inputs[3])


RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "ExpandDims": lambda builder, node: _with_axis(builder.view(node.inputs[0]), int(np.ravel(node.known(1))[0])),
    "Transpose": lambda builder, node: builder.view(node.inputs[0]).picked(node.known(1)),
    "BroadcastTo": lambda builder, node: _or_empty(builder.view(node.inputs[0]).broadcast(tuple(node.known(1)))),
    "Fill": lambda builder, node: _or_empty(builder.view(node.inputs[1]).broadcast(tuple(node.known(0)))),
    "Tile": _tile,
    "ReverseV2": _reverse,
    "Slice": _slice,
    "StridedSlice": lambda builder, node: _or_empty(_indexed(builder.view(node.inputs[0]), node)),
    "StridedSliceGrad": _strided_slice_gradient,
    "Split": _split,
    "SplitV": _split_unevenly,
    "Unpack": _unpack,
    "Pack": _pack,
    "ConcatV2": _concatenate,
    "Pad": _pad,
    "PadV2": _pad,
    "GatherV2": _gather,
    "UnsortedSegmentSum": _segment_sum,
    "OneHot": _one_hot,
}

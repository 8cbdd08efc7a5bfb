"""Cuts operations into tiles that threads can share.

Cutting a sum changes its rounding, so only shapes decide that. All other cuts leave every bit as it is.
"""

import dataclasses
import functools
import itertools

import numpy as np

from fastrl.graphs.player.kernel.codes import Code, Finish, Routine
from fastrl.graphs.player.lowering.operations import REDUCTIONS, Operation, Term
from fastrl.graphs.player.lowering.views import Role, View, allocate, long_axes

_LINE = 16  # floats in a cache line, at whose multiples the cuts fall
_SHORTEST_TILE = 2 * _LINE
_MOST_PARTS = 8
_ELEMENTS_WORTH_PARTS = 4096
_SHORTEST_CUT_SUM = 96
_LENGTH_OF_PART = 128
# Partial sums must be small beside the factors that a thread would otherwise have to fetch from another.
_OUTPUTS_PER_DEPTH = 128


def _tiles(operation: Operation, axis: int, count: int) -> list[Operation]:
    length = operation.shape[axis]
    cuts = [round(length * index / count / _LINE) * _LINE for index in range(count)]
    spans = itertools.pairwise(np.linspace(*operation.span, count + 1).tolist())
    tiles = []
    for (start, stop), span in zip(itertools.pairwise([*cuts, length]), spans, strict=True):
        tile = operation.with_views(functools.partial(View.sliced, axis=axis, start=start, length=stop - start))
        tiles.append(dataclasses.replace(tile, span=span))
    return tiles


def _is_summed(term: Term, operation: Operation, axis: int) -> bool:
    return (operation.is_product or term.code in REDUCTIONS) and term.target.strides[axis] == 0


def _suits_parts(operation: Operation) -> bool:
    if operation.routine != Routine.PRODUCT:
        return operation.size >= _ELEMENTS_WORTH_PARTS
    finish, _, (_, _, addend, _) = operation.terms[0]
    height, depth, width = operation.shape
    return finish == Finish.PLAIN and addend.number == 0 and height * width <= depth * _OUTPUTS_PER_DEPTH


def _part_count(operation: Operation, axis: int) -> int:
    """The power of two into which to cut a sum along that axis."""
    length = operation.shape[axis]
    is_sum = any(_is_summed(term, operation, axis) for term in operation.terms)
    if not is_sum or length < _SHORTEST_CUT_SUM or not _suits_parts(operation):
        return 1
    count = min(max(length // _LENGTH_OF_PART, 2), _MOST_PARTS)
    return 1 << (count.bit_length() - 1)


def _joining(code: Code, target: View, parts: list[View], guard: View | None) -> Operation:
    terms = []
    total = parts[0]
    for part in parts[1:]:
        result = target if part is parts[-1] else allocate(target.shape, [], Role.REGISTER)
        terms.append(Term(code, result, (total, part)))
        total = result
    axes = long_axes(target.shape)
    return Operation(Routine.MAP, terms, guard, row_axis=None).with_views(lambda view: view.picked(axes or [None]))


def split_sums(operations: list[Operation]) -> list[Operation]:
    split = []
    for operation in operations:
        axis = operation.row_axis
        if axis is None or (count := _part_count(operation, axis)) == 1:
            split.append(operation)
            continue
        tiles = _tiles(operation, axis, count)
        split.extend(tiles)
        for index, term in enumerate(operation.terms):
            if _is_summed(term, operation, axis):
                target = term.target.unbroadcast()
                parts = [allocate(target.shape, long_axes(target.shape)) for _ in tiles]
                for tile, part in zip(tiles, parts, strict=True):
                    tile.terms[index] = tile.terms[index]._replace(target=part.broadcast(tile.shape))
                code = Code.MAXIMUM if term.code == Code.MAX_INTO else Code.ADD
                split.append(_joining(code, target, parts, operation.guard))
    return split


def tiled(operation: Operation, lane_count: int) -> list[Operation]:
    """A tile for each lane in its span, or as many as its shape allows."""
    axis = operation.row_axis
    if axis is None or operation.routine == Routine.UNIFORM:
        return [operation]
    if operation.is_product and (axis == 1 or operation.shape[axis] < 2 * _SHORTEST_TILE):
        axis = 0 if operation.shape[0] >= 2 * _SHORTEST_TILE else 2
    start, stop = operation.span
    count = min(round(lane_count * (stop - start)), operation.shape[axis] // _SHORTEST_TILE)
    if count < 2 or any(_is_summed(term, operation, axis) for term in operation.terms):
        return [operation]
    return _tiles(operation, axis, count)

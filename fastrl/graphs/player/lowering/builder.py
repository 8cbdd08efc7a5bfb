"""Turns array arithmetic into operations, choosing a layout for each result and copying what does not fit it."""

import collections
import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from fastrl.graphs.player.kernel.codes import Code, Finish, Function, Routine
from fastrl.graphs.player.lowering.operations import Operation, Term
from fastrl.graphs.player.lowering.views import Role, Shape, View, allocate, best_order, long_axes

# What can be an operand.
Value = View | np.ndarray | float
_NEUTRAL = {Code.ADD: 0.0, Code.SUBTRACT: 0.0, Code.MULTIPLY: 1.0, Code.DIVIDE: 1.0}
_MOST_DOTTED_ROWS = 2
_SHORTEST_DOT = 32


def _common_shape(views: Sequence[View]) -> Shape:
    shapes = {view.shape for view in views}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


class Builder:
    """Results are never overwritten, and what has been computed once is not computed again."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.factors: dict[View, tuple[View, View]] = {}  # of each product
        self._guard: View | None = None
        self._constants: dict[Hashable, View] = {}
        self._known: collections.ChainMap[Hashable, View] = collections.ChainMap()

    def view(self, value: Value) -> View:
        if isinstance(value, View):
            return value
        array = np.asarray(value, np.float32)
        is_uniform = array.size == 1 or (array == array.flat[0]).all()
        distinct = array.flat[:1].reshape(()) if is_uniform else array
        key = distinct.shape, distinct.tobytes()
        if key not in self._constants:
            order = best_order(distinct.shape)
            constant = allocate(distinct.shape, order, Role.CONSTANT)
            short_axes = [axis for axis in range(distinct.ndim) if axis not in order]
            constant.buffer.values = distinct.transpose(short_axes + order).ravel()
            self._constants[key] = constant
        return self._constants[key].broadcast(array.shape)

    def _emit(self, routine: Routine, term: Term, order: Sequence[int]) -> None:
        row_axis = order.index(min(order)) if order else 0
        operation = Operation(routine, [term], self._guard, row_axis)
        self.operations.append(operation.with_views(lambda view: view.picked(order or [None])))

    def assign(self, target: View, value: Value) -> None:
        source = self.view(value).broadcast(target.shape)
        order = sorted(long_axes(target.shape), key=lambda axis: -abs(target.strides[axis]))
        if not order or (target.strides[order[-1]] == 1 and source.strides[order[-1]] in (0, 1)):
            self._emit(Routine.MAP, Term(Code.LOAD, target, (source,)), order)
            return
        # A copy is fastest when the source is contiguous on its last axis but one.
        order[:-1] = sorted(order[:-1], key=lambda axis: source.strides[axis] == 1)
        self._emit(Routine.COPY, Term(0, target, (source,)), order)

    def copy(self, value: Value, order: Sequence[int]) -> View:
        """The value in a new buffer."""
        source = self.view(value)
        target = allocate(source.shape, order)
        self.assign(target, source)
        return target

    def _laid_out(self, view: View, order: Sequence[int]) -> View:
        key = view, tuple(order)
        if key not in self._known:
            self._known[key] = self.copy(view, order)
        return self._known[key]

    def _along(self, view: View, order: Sequence[int]) -> View:
        """The view, or a copy of it, that a map can read along the last of those axes."""
        if not order or view.strides[order[-1]] in (0, 1):
            return view
        return self._laid_out(view.unbroadcast(), order).broadcast(view.shape)

    def reshape(self, view: View, shape: Shape) -> View:
        reshaped = view.reshaped(shape) or self._laid_out(view, long_axes(view.shape)).reshaped(shape)
        assert reshaped is not None
        return reshaped

    def _elementwise(self, routine: Routine, code: int, views: list[View]) -> View:
        """It is computed only once along an axis on which all operands are broadcast."""
        shape = _common_shape(views)
        views = [view.broadcast(shape).unbroadcast() for view in views]
        key = routine, code, *views
        if key not in self._known:
            distinct = _common_shape(views)
            order = best_order(distinct)
            sources = [view.broadcast(distinct) for view in views]
            if routine == Routine.MAP:
                sources = [self._along(source, order) for source in sources]
            self._known[key] = allocate(distinct, order)
            self._emit(routine, Term(code, self._known[key], tuple(sources)), order)
        return self._known[key].broadcast(shape)

    def apply(self, code: Code, *values: Value) -> View:
        views = [self.view(value) for value in values]
        if code in (Code.ADD, Code.MULTIPLY) and views[0].number is not None:
            views.reverse()
        if code in _NEUTRAL and views[1].number == _NEUTRAL[code]:
            return views[0].broadcast(_common_shape(views))
        return self._elementwise(Routine.MAP, code, views)

    def call(self, function: Function, first: Value, second: Value = 0.0) -> View:
        return self._elementwise(Routine.CALL, function, [self.view(first), self.view(second)])

    def select(self, condition: Value, chosen: Value, other: Value) -> View:
        views = [self.view(value) for value in (condition, chosen, other)]
        condition, chosen, other = views
        if other.number == 0:
            selected = self.apply(Code.KEEP_IF, chosen, condition)
        elif chosen.number == 0:
            selected = self.apply(Code.KEEP_UNLESS, other, condition)
        else:
            kept = self.apply(Code.KEEP_IF, chosen, condition)
            selected = self.apply(Code.MERGE, kept, self.apply(Code.KEEP_UNLESS, other, condition))
        return selected.broadcast(_common_shape(views))

    def reduce(self, code: Code, value: Value, axes: Sequence[int]) -> View:
        """The reduced axes stay, with the length 1."""
        view = self.view(value)
        axes = [axis for axis in long_axes(view.shape) if axis in axes]
        if not axes:
            return view
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(view.shape))
        order = best_order(view.shape)
        if len(order) > 3:  # An instruction has only three axes.
            axis = axes[-1]
            around = self.reshape(
                view, (math.prod(view.shape[:axis]), view.shape[axis], math.prod(view.shape[axis + 1 :]))
            )
            reduced = self.reshape(self.reduce(code, around, [1]), view.sliced(axis, 0, 1).shape)
            return self.reduce(code, reduced, axes[:-1])
        key = code, view, shape
        if key not in self._known:
            source = self._along(view, order)
            self._known[key] = allocate(shape, order)
            self._emit(Routine.MAP, Term(code, self._known[key].broadcast(view.shape), (source,)), order)
        return self._known[key]

    def product(self, left: View, right: View, sums_rows: bool = False) -> View:
        """A weight's gradient `sums_rows` of the batch. In other products those are the rows of the result."""
        key = Routine.PRODUCT, left, right
        if key not in self._known:
            shape = left.shape[0], right.shape[1]
            order = best_order(shape)
            result = allocate(shape, order)
            if order and order[-1] == 0:
                swapped = [1, 0]
                row_axis = 1 if sums_rows else 2
                self._multiply(result.picked(swapped), right.picked(swapped), left.picked(swapped), row_axis)
            else:
                self._multiply(result, left, right, row_axis=1 if sums_rows else 0)
            self._known[key] = result
            self.factors[result] = left, right
        return self._known[key]

    def _multiply(self, target: View, left: View, right: View, row_axis: int) -> None:
        shape = (*left.shape, right.shape[1])
        routine = Routine.PRODUCT
        others = [self.view(0.0)] * 2  # the addend and the gate
        if right.strides[0] == 1 and shape[0] <= _MOST_DOTTED_ROWS and shape[1] >= _SHORTEST_DOT:
            routine = Routine.DOT
            others = []
            left = left if left.strides[1] == 1 else self._laid_out(left, [0, 1])
        elif right.shape[1] > 1 and right.strides[1] != 1:
            right = self._laid_out(right, [0, 1])
        sources = left.picked([0, 1, None]), right.picked([None, 0, 1]), *others
        term = Term(Finish.PLAIN, target.picked([0, None, 1]), sources)
        operation = Operation(routine, [term], self._guard, row_axis)
        self.operations.append(operation.with_views(lambda view: view.broadcast(shape)))

    def concatenate(self, values: Sequence[View | np.ndarray], axis: int) -> View:
        parts = [self.view(value) for value in values if value.size]
        if len(parts) == 1:
            return parts[0]
        key = axis, *parts
        if key not in self._known:
            shape = list(parts[0].shape)
            shape[axis] = sum(part.shape[axis] for part in parts)
            # Parts that lie by rows are not turned just because there are many of them.
            order = best_order(tuple(shape)) if axis else [0, *long_axes((1, *shape[1:]))]
            if best_order(parts[0].shape)[-1:] == [0]:
                order = best_order(tuple(shape))
            whole = allocate(tuple(shape), order)
            start = 0
            for part in parts:
                self.assign(whole.sliced(axis, start, part.shape[axis]), part)
                start += part.shape[axis]
            self._known[key] = whole
        return self._known[key]

    def uniform(self, shape: Shape, seeds: View) -> View:
        target = allocate((math.prod(shape),), [0])
        sources = tuple(seeds.sliced(0, index, 1).broadcast(target.shape) for index in range(2))
        self._emit(Routine.UNIFORM, Term(0, target, sources), [0])
        return self.reshape(target, shape)

    @contextlib.contextmanager
    def only_if(self, condition: View) -> Iterator[None]:
        """What is built in the block is skipped where the condition is false."""
        outer = self._guard
        self._known = self._known.new_child()
        if outer is not None:
            self._guard = None  # The joint guard must be computed even when the outer one is false.
            condition = self.apply(Code.KEEP_IF, condition, outer)
        self._guard = condition
        yield
        self._guard = outer
        self._known = self._known.parents

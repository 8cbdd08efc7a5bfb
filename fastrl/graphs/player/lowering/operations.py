"""What the passes work on: instructions whose operands are still views of buffers."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastrl.graphs.player.kernel.codes import Code, Routine
from fastrl.graphs.player.lowering.views import Buffer, Role, Shape, View

REDUCTIONS = (Code.SUM_INTO, Code.MAX_INTO)
WHOLE = (0.0, 1.0)


class Term(NamedTuple):
    """target = code(*sources). All have the operation's shape, and the target has no stride where it is reduced."""

    code: int
    target: View
    sources: tuple[View, ...]


@dataclasses.dataclass(eq=False)
class Operation:
    """Only a map has more than one term. The last axis is the one that runs along the vectors."""

    routine: Routine
    terms: list[Term]
    guard: View | None  # it is skipped where this float is 0
    row_axis: int | None = 0  # the axis on which to cut it into tiles, if it may be cut
    span: tuple[float, float] = WHOLE  # of a tile

    @property
    def shape(self) -> Shape:
        return self.terms[0].target.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_copy(self) -> bool:
        return self.routine == Routine.MAP and len(self.terms) == 1 and self.terms[0].code == Code.LOAD

    @property
    def is_product(self) -> bool:
        return self.routine in (Routine.PRODUCT, Routine.DOT)

    def sources(self) -> list[View]:
        return [view for term in self.terms for view in term.sources if view.buffer.role is not Role.REGISTER]

    def reads(self) -> list[View]:
        return self.sources() if self.guard is None else [*self.sources(), self.guard]

    def writes(self) -> list[View]:
        return [term.target for term in self.terms if term.target.buffer.role is not Role.REGISTER]

    def with_views(self, change: Callable[[View], View]) -> "Operation":
        """The guard stays."""
        terms = [Term(code, change(target), tuple(map(change, sources))) for code, target, sources in self.terms]
        return Operation(self.routine, terms, self.guard, self.row_axis, self.span)


def readers_of(operations: Iterable[Operation]) -> dict[Buffer, list[Operation]]:
    """An operation is listed once for each time that it reads a buffer."""
    readers: dict[Buffer, list[Operation]] = {}
    for operation in operations:
        for view in operation.reads():
            readers.setdefault(view.buffer, []).append(operation)
    return readers


def without_dead(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    needed = set(results)
    alive = []
    for operation in reversed(operations):
        if any(view.buffer in needed for view in operation.writes()):
            needed.update(view.buffer for view in operation.reads())
            alive.append(operation)
    return alive[::-1]

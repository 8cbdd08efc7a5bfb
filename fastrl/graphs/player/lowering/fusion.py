"""Joins maps into chains, whose inner values never reach memory.

A chain is open to a map of its shape that reads one of its results element for element. Any other use of a result
closes it. So a chain can be played where its last member stood.
"""

import collections
import dataclasses

from fastrl.graphs.player.kernel.codes import Routine
from fastrl.graphs.player.lowering.operations import REDUCTIONS, Operation, Term, readers_of
from fastrl.graphs.player.lowering.views import Box, Buffer, Role, View


@dataclasses.dataclass(eq=False)
class _Chain:
    members: list[int]  # indices of operations
    is_open: bool


class _Fuser:
    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        self._chain_of: list[_Chain] = []
        self._writers: dict[Buffer, list[int]] = collections.defaultdict(list)

    def _term(self, index: int) -> Term:
        return self._operations[index].terms[0]

    def _open_writers(self, view: View) -> list[int]:
        writers = [index for index in self._writers[view.buffer] if self._chain_of[index].is_open]
        box = Box.around(view)
        return [index for index in writers if Box.around(self._term(index).target).overlaps(box)]

    def _continues(self, operation: Operation, view: View, writer: int) -> bool:
        term = self._term(writer)
        is_alike = operation.routine == Routine.MAP and operation.guard == self._operations[writer].guard
        return is_alike and term.target == view and term.code not in REDUCTIONS

    def _add(self, index: int) -> None:
        operation = self._operations[index]
        target = self._term(index).target
        for writer in self._open_writers(target):
            self._chain_of[writer].is_open = False
        continued = []
        for view in operation.reads():
            for writer in self._open_writers(view):
                if self._continues(operation, view, writer):
                    continued.append(self._chain_of[writer])
                else:
                    self._chain_of[writer].is_open = False

        joined = sorted({chain for chain in continued if chain.is_open}, key=lambda chain: len(chain.members))
        chain = joined.pop() if joined else _Chain([], operation.routine == Routine.MAP)
        for other in joined:
            chain.members.extend(other.members)
            for member in other.members:
                self._chain_of[member] = chain
        chain.members.append(index)
        self._chain_of.append(chain)
        self._writers[target.buffer].append(index)

    def fused(self) -> list[Operation]:
        for index in range(len(self._operations)):
            self._add(index)
        fused = []
        for index, (operation, chain) in enumerate(zip(self._operations, self._chain_of, strict=True)):
            if chain.members[-1] == index:
                terms = [self._term(member) for member in sorted(chain.members)]
                fused.append(dataclasses.replace(operation, terms=terms))
        return fused


def fuse(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    fused = _Fuser(operations).fused()
    readers = readers_of(fused)
    write_counts = collections.Counter(view.buffer for operation in fused for view in operation.writes())
    for operation in fused:
        for view in operation.writes():
            buffer = view.buffer
            is_private = buffer.role is Role.TEMPORARY and buffer not in results and write_counts[buffer] == 1
            if is_private and all(reader is operation for reader in readers[buffer]):
                buffer.role = Role.REGISTER
    return fused

"""Which operations must wait for which, and how many floats pass between them."""

import collections
from typing import NamedTuple

from fastrl.graphs.player.lowering.operations import Operation
from fastrl.graphs.player.lowering.views import Box, Buffer, Role, View


class Dependencies(NamedTuple):
    """Each list has an entry for each operation."""

    needs: list[set[int]]  # the earlier ones that must be done first
    inflows: list[collections.Counter[int]]  # the floats that it takes from others, in this step or the last


class _Access(NamedTuple):
    operation: int
    box: Box
    size: int

    @classmethod
    def of(cls, operation: int, view: View) -> "_Access":
        return cls(operation, Box.around(view), view.distinct_size)

    def shared_floats(self, other: "_Access") -> int:
        """At most."""
        span = min(self.box.high, other.box.high) - max(self.box.low, other.box.low) + 1
        return min(self.size, other.size, span)


def dependencies_of(operations: list[Operation]) -> Dependencies:
    reads: dict[Buffer, list[_Access]] = collections.defaultdict(list)
    writes: dict[Buffer, list[_Access]] = collections.defaultdict(list)
    for index, operation in enumerate(operations):
        for view in dict.fromkeys(operation.reads()):
            if view.buffer.role is not Role.CONSTANT:
                reads[view.buffer].append(_Access.of(index, view))
        for view in operation.writes():
            writes[view.buffer].append(_Access.of(index, view))

    needs: list[set[int]] = [set() for _ in operations]
    inflows: list[collections.Counter[int]] = [collections.Counter() for _ in operations]

    def conflicts(write: _Access, others: list[_Access]) -> list[_Access]:
        return [other for other in others if other.operation != write.operation and other.box.overlaps(write.box)]

    for buffer, written in writes.items():
        for write in written:
            readers = conflicts(write, reads[buffer])
            for read in readers:
                inflows[read.operation][write.operation] += read.shared_floats(write)
            for other in readers + conflicts(write, written):
                earlier, later = sorted((write.operation, other.operation))
                needs[later].add(earlier)
    return Dependencies(needs, inflows)

"""Does away with copies, by computing a value in the place to which it would be copied."""

import collections
import dataclasses

from fastrl.graphs.player.kernel.codes import Code, Routine
from fastrl.graphs.player.lowering.operations import REDUCTIONS, Operation, Term, readers_of
from fastrl.graphs.player.lowering.views import Box, Buffer, Role, View

# Where a buffer has gone: into which other, and at which offset.
Moves = dict[Buffer, tuple[Buffer, int]]


def _moved(operations: list[Operation], moves: Moves) -> list[Operation]:
    def move(view: View) -> View:
        while view.buffer in moves:
            buffer, offset = moves[view.buffer]
            view = View(buffer, offset + view.offset, view.shape, view.strides)
        return view

    moved = [dataclasses.replace(each.with_views(move), guard=each.guard and move(each.guard)) for each in operations]
    return [each for each in moved if not (each.is_copy and each.terms[0].target == each.terms[0].sources[0])]


def _writers_of(operations: list[Operation]) -> dict[Buffer, list[tuple[Operation, View]]]:
    writers = collections.defaultdict(list)
    for operation in operations:
        for view in operation.writes():
            writers[view.buffer].append((operation, view))
    return writers


def write_in_place(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    """This is how each layer's gradient goes straight into the flat vector."""
    writers = _writers_of(operations)
    moves: Moves = {}
    for copy in (operation for operation in operations if operation.is_copy):
        _, target, (source,) = copy.terms[0]
        buffer = source.buffer
        if buffer.role is not Role.TEMPORARY or buffer in moves or buffer in results:
            continue
        is_whole = source.size == buffer.size and source.offset == 0 and source.strides == target.strides
        if not is_whole or (copy.guard and any(writer.guard != copy.guard for writer, _ in writers[buffer])):
            continue
        box = Box.around(target)
        rivals = (view for writer, view in writers[target.buffer] if writer is not copy and writer.guard == copy.guard)
        if not any(Box.around(view).overlaps(box) for view in rivals):
            moves[buffer] = target.buffer, target.offset
    return _moved(operations, moves)


def _is_same_place(first: View, second: View) -> bool:
    return first[1:] == second[1:]


def _reads_before_writing(operation: Operation, old: Buffer, new: Buffer) -> bool:
    """Whether an operation that reads the old leaf may write the new one over it."""
    written = [index for index, term in enumerate(operation.terms) if term.target.buffer is new]
    first = operation.terms[written[0]]
    if operation.routine != Routine.MAP or len(written) > 1 or first.code in REDUCTIONS:
        return False
    reads = [(index, view) for index, term in enumerate(operation.terms) for view in term.sources if view.buffer is old]
    is_guarded_by_it = operation.guard is not None and operation.guard.buffer is old
    return not is_guarded_by_it and all(i <= written[0] and _is_same_place(view, first.target) for i, view in reads)


def _passes_through(operation: Operation, old: Buffer, writers: list[Operation]) -> bool:
    """Whether it is the branch of a condition that leaves the leaf as it is."""
    _, target, sources = operation.terms[0]
    is_identity = operation.is_copy and sources[0].buffer is old and _is_same_place(sources[0], target)
    is_alone = all(other is operation or other.guard != operation.guard for other in writers)
    return is_identity and operation.guard is not None and is_alone


def update_state(operations: list[Operation], state: list[View], next_state: list[View]) -> list[Operation]:
    """Each leaf is overwritten by what computes it, or if its old value is needed after that, by a copy at the end."""
    positions = {operation: index for index, operation in enumerate(operations)}
    all_readers = readers_of(operations)
    all_writers = _writers_of(operations)
    moves: Moves = {}
    copies = []
    for old, new in zip(state, next_state, strict=True):
        if old == new:
            continue
        writers = [writer for writer, _ in all_writers[new.buffer]]
        idle = [writer for writer in writers if _passes_through(writer, old.buffer, writers)]
        first = next((writer for writer in writers if writer not in idle), writers[0])
        readers = [reader for reader in all_readers.get(old.buffer, []) if reader not in idle]
        late = {reader for reader in readers if positions[reader] >= positions[first]}
        if not late or (late == {first} and _reads_before_writing(first, old.buffer, new.buffer)):
            moves[new.buffer] = old.buffer, 0
        else:
            target, source = (View(view.buffer, 0, (view.size,), (int(view.size > 1),)) for view in (old, new))
            copies.append(Operation(Routine.MAP, [Term(Code.LOAD, target, (source,))], None))
    return _moved(operations + copies, moves)

"""Moves an addition, and then a ReLU or its gradient, into the product before them."""

from fastrl.graphs.player.kernel.codes import Code, Finish, Routine
from fastrl.graphs.player.lowering.operations import Operation, Term, readers_of
from fastrl.graphs.player.lowering.views import Buffer, View


def _absorbed(product: Operation, follower: Operation) -> Operation | None:
    """The product that also does the work of the map that follows it, if there is one."""
    finish, result, (left, right, addend, gate) = product.terms[0]
    code, target, sources = follower.terms[0]
    matrix = result.picked([0, 2])
    is_next = follower.routine == Routine.MAP and follower.guard == product.guard and matrix in sources
    if not is_next or finish != Finish.PLAIN:
        return None

    def spread(view: View) -> View:
        return view.picked([0, None, 1]).broadcast(product.shape)

    if code == Code.ADD and addend.number == 0:
        addend = spread(sources[sources[0] == matrix])
    elif code == Code.RELU:
        finish = Finish.RELU
    elif code == Code.GATE and sources[0] == matrix and sources[1].strides[1] == 1:
        finish = Finish.GATE
        gate = spread(sources[1])
    else:
        return None
    term = Term(finish, spread(target), (left, right, addend, gate))
    return Operation(Routine.PRODUCT, [term], product.guard, product.row_axis)


def absorb_epilogues(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    readers = readers_of(operations)
    replacements: dict[Operation, Operation] = {}
    kept = []
    for original in operations:
        operation = replacements.get(original, original)
        buffer = operation.terms[0].target.buffer
        if operation.routine == Routine.PRODUCT and buffer not in results and len(readers[buffer]) == 1:
            (follower,) = readers[buffer]
            if follower not in replacements and (absorbed := _absorbed(operation, follower)):
                replacements[follower] = absorbed
                continue
        kept.append(operation)
    return kept

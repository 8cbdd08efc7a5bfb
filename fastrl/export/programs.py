"""A user's network as a graph: its lowered program is played on an arena that holds tensors in place of numbers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastrl._base import checks
from fastrl.export.graph import Node, Tensor, apply, constant, evenly_spaced, flat, join, reduce, where
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.kernel.codes import Code, Finish, Function, Routine
from fastrl.graphs.player.rows import RowProgram

# The codes of a map that no function of the graph is named after.
_FORMULAS: dict[Code, Callable[[Tensor, Tensor], Tensor]] = {
    Code.LOAD: lambda x, y: y,
    Code.SUBTRACT_FROM: lambda x, y: y - x,
    Code.DIVIDE_INTO: lambda x, y: y / x,
    Code.GREATER: lambda x, y: apply("less", y, x),
    Code.GREATER_EQUAL: lambda x, y: apply("less_equal", y, x),
    Code.KEEP_IF: lambda x, y: where(y, x, 0.0),
    Code.KEEP_UNLESS: lambda x, y: where(y, 0.0, x),
    Code.MERGE: lambda x, y: where(x, x, y),
    Code.GATE: lambda x, y: x * apply("less", 0.0, y),
    Code.TANH_SLOPE: lambda x, y: x * apply("subtract", 1.0, y * y),
    Code.SIGMOID_SLOPE: lambda x, y: x * y * apply("subtract", 1.0, y),
}
_REDUCTIONS = {Code.SUM_INTO: "sum", Code.MAX_INTO: "max"}


class _Arena:
    """Knows for each address which element of which node was last written there."""

    def __init__(self, size: int) -> None:
        checks.fits_in_memory("exporting the network", 64 * size)
        self._nodes: list[Node] = [constant(0.0).node]
        self._owners = np.zeros(size, np.int64)
        self._places = np.zeros(size, np.int64)

    def write(self, addresses: np.ndarray, x: Tensor) -> None:
        self._owners[addresses] = len(self._nodes)
        self._places[addresses] = x.places
        self._nodes.append(x.node)

    def read(self, addresses: np.ndarray) -> Tensor:
        owners = self._owners[addresses]
        if (owners != owners.flat[0]).any():
            self._gather(np.unique(addresses))
        return Tensor(self._nodes[self._owners[addresses.flat[0]]], self._places[addresses])

    def _gather(self, addresses: np.ndarray) -> None:
        """Make one node of what several have written, in the arena's own order."""
        owners = self._owners[addresses]
        pieces = [addresses[owners == owner] for owner in dict.fromkeys(owners.tolist())]
        joined = join(self.read(piece) for piece in pieces)
        self.write(addresses, flat(joined[np.argsort(np.concatenate(pieces))]))


def _addresses(operand: np.ndarray, extents: Sequence[int]) -> np.ndarray:
    return evenly_spaced(operand[codes.BASE], operand[codes.STRIDE_I :], extents)


def _reduce_into(arena: _Arena, function: str, operand: np.ndarray, x: Tensor) -> None:
    """Over the axes on which the operand has no stride."""
    reduced = [axis for axis in range(3) if operand[codes.STRIDE_I + axis] == 0]
    kept = [axis for axis in range(3) if axis not in reduced]
    extents = [1 if axis in reduced else length for axis, length in enumerate(x.shape)]
    lines = x.transpose(*kept, *reduced).reshape(*(x.shape[axis] for axis in kept), x.size // math.prod(extents))
    arena.write(_addresses(operand, extents), reduce(function, lines).reshape(*extents))


def _play_map(arena: _Arena, operands: np.ndarray, extents: Sequence[int]) -> None:
    x = constant(0.0).broadcast(tuple(extents))
    spilled: dict[int, Tensor] = {}
    for operand in operands:
        code = Code(operand[codes.CODE])
        if code < Code.STORE:
            y = spilled.get(operand[codes.BASE]) or arena.read(_addresses(operand, extents))
            x = _FORMULAS[code](x, y) if code in _FORMULAS else apply(code.name.lower(), x, y)
        elif code == Code.STORE:
            arena.write(_addresses(operand, extents), x)
        elif code == Code.SPILL:
            spilled[operand[codes.BASE]] = x
        elif code in _REDUCTIONS:
            _reduce_into(arena, _REDUCTIONS[code], operand, x)
        else:
            x = apply(code.name.lower(), x)


def _play_product(arena: _Arena, operands: np.ndarray, extents: Sequence[int]) -> None:
    rows, depth, columns = extents
    left = arena.read(_addresses(operands[1], (rows, depth, 1))[:, :, 0])
    right = arena.read(_addresses(operands[2], (1, depth, columns))[0])
    target, _, _, *others = (_addresses(operand, (rows, 1, columns))[:, 0] for operand in operands)
    x = left @ right
    if others:
        addend, gate = others
        x += arena.read(addend)
        if operands[0, codes.CODE] == Finish.RELU:
            x = apply("relu", x)
        elif operands[0, codes.CODE] == Finish.GATE:
            x = _FORMULAS[Code.GATE](x, arena.read(gate))
    arena.write(target, x)


def _play_copy(arena: _Arena, operands: np.ndarray, extents: Sequence[int]) -> None:
    target, source = (_addresses(operand, extents) for operand in operands)
    arena.write(target, flat(arena.read(source)).reshape(*extents))


def _play_call(arena: _Arena, operands: np.ndarray, extents: Sequence[int]) -> None:
    function = Function(operands[0, codes.CODE])
    target, *sources = (_addresses(operand, extents) for operand in operands)
    used = sources if function in (Function.POW, Function.ATAN2) else sources[:1]
    arena.write(target, apply(function.name.lower(), *map(arena.read, used)))


_ROUTINES = {
    Routine.MAP: _play_map,
    Routine.PRODUCT: _play_product,
    Routine.DOT: _play_product,
    Routine.COPY: _play_copy,
    Routine.CALL: _play_call,
}


def played(program: RowProgram, weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """The program's outputs. The `weights` are the arrays of its flat vector."""
    bytecode = program.bytecode
    arena = _Arena(bytecode.arena_size)
    arena.write(np.arange(len(bytecode.constants)), constant(bytecode.constants))
    start = program.weights.offset
    for array in weights:
        arena.write(start + np.arange(array.size), flat(array))
        start += array.size
    arena.write(program.inputs.offset + np.arange(inputs.size), inputs)
    for routine, _, first, count, *extents in bytecode.instructions.tolist():
        if routine not in _ROUTINES:
            raise ValueError("cannot export a network that draws random numbers with tf.random.stateless_uniform")
        _ROUTINES[routine](arena, bytecode.operands[first : first + count], extents)
    return flat(arena.read(program.outputs.offset + np.arange(program.outputs.size)))

"""Programs from one row of inputs and a flat vector of weights to one row of outputs. Policies' files hold them."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import CACHE_LINE, aligned_zeros
from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import Tree
from fastrl.graphs import seam
from fastrl.graphs.library import Tensor
from fastrl.graphs.player.bytecode import Bytecode, Place, Places
from fastrl.graphs.player.checker import check_alone, reach_of
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel import codes, rows, steps
from fastrl.graphs.player.playing import compile_scan

# Of a single row. It keeps a damaged file from holding a thread for ever.
MAX_OPERATIONS = 2**33
# What a reader of the weights may touch beyond the last of them.
WEIGHTS_OVERHANG = codes.OVERHANG + 1
_LINE = CACHE_LINE // 4


def _whole_lines(floats: int) -> int:
    return -(-floats // _LINE) * _LINE


@dataclasses.dataclass(frozen=True)
class _Pass:
    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, flat: Tensor, _: None, row: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return flat, {"outputs": self.function(flat, row)}


@dataclasses.dataclass(frozen=True, eq=False)
class RowProgram:
    """The bytecode's addresses run through the constants, then the weights, and then all that a pass writes."""

    bytecode: Bytecode

    def __post_init__(self) -> None:
        check_alone(self.bytecode)
        is_guarded = (self.bytecode.instructions[:, codes.GUARD] != codes.UNGUARDED).any()
        is_in_order = len(self.bytecode.constants) <= self.weights.offset
        is_in_order &= self._arena_start <= min(self.inputs.offset, self.outputs.offset)
        if is_guarded or not is_in_order or (self._homes < 0).any():
            raise FileFormatError("the network's program is damaged: it mixes up its constants, weights and arena")
        if self.operations > MAX_OPERATIONS:
            raise ValueError(f"a network may take {MAX_OPERATIONS:,} operations for a row, not {self.operations:,}")

    @classmethod
    def lowered(cls, function: Callable[[Tensor, Tensor], Tensor], weights: int, inputs: int) -> "RowProgram":
        """`function(flat weights, a batch of one row)`, given the sizes of both. Raises NotLowered.

        It is cached on disk if the function is a value, as a step is.
        """
        step = _Pass(function)
        signature, _ = seam.prepare(step, np.zeros(weights), None, np.zeros(1, np.int32), np.zeros((1, inputs)))
        bytecode = compile_scan(signature, 1).bytecode
        if (bytecode.instructions[:, codes.GUARD] != codes.UNGUARDED).any():
            raise NotLowered("If", "in a network; tf.where chooses for each row")
        return cls(bytecode)

    @property
    def weights(self) -> Place:
        return self.bytecode.places.state[0]

    @property
    def inputs(self) -> Place:
        return self.bytecode.places.scalars[0]

    @property
    def outputs(self) -> Place:
        return self.bytecode.places.outputs["outputs"]

    @functools.cached_property
    def operations(self) -> int:
        return int(self.bytecode.instructions[:, codes.EXTENT_I :].prod(axis=1, dtype=float).sum())

    @property
    def _arena_start(self) -> int:
        return _whole_lines(self.weights.offset + self.weights.size)

    @functools.cached_property
    def _homes(self) -> np.ndarray:
        """Of each operand; -1 for one that has none."""
        lowest, highest = reach_of(self.bytecode)
        in_constants = highest < len(self.bytecode.constants)
        in_weights = (lowest >= self.weights.offset) & (highest < self.weights.offset + self.weights.size)
        places = [lowest >= self._arena_start, in_weights, in_constants]
        return np.select(places, [rows.IN_ARENA, rows.IN_WEIGHTS, rows.IN_CONSTANTS], -1)

    @property
    def _bound_at(self) -> int:
        return _whole_lines(self.bytecode.arena_size - self._arena_start)

    @property
    def arena_size(self) -> int:
        """The floats that a thread needs for itself."""
        return self._bound_at + 2 * self.bytecode.operands.size

    def table(self) -> np.ndarray:
        """As `kernel.rows` reads it. It holds addresses of functions, so it must stay in this process."""
        bytecode = self.bytecode
        operands = bytecode.operands.copy()
        operands[:, codes.BASE] -= np.array([self._arena_start, self.weights.offset, 0])[self._homes]
        body = np.concatenate([bytecode.instructions, operands, self._homes], axis=None)
        constants_at = _whole_lines(rows.HEADER + len(body))
        table = aligned_zeros((constants_at + len(bytecode.constants) + codes.OVERHANG,), np.int64)
        table[rows.FUNCTION] = rows.compiled_row().address
        table[rows.INSTRUCTION_COUNT] = len(bytecode.instructions)
        table[rows.OPERAND_COUNT] = len(operands)
        table[rows.CONSTANTS] = constants_at
        table[rows.INPUT] = self.inputs.offset - self._arena_start
        table[rows.INPUTS] = self.inputs.size
        table[rows.OUTPUT] = self.outputs.offset - self._arena_start
        table[rows.OUTPUTS] = self.outputs.size
        table[rows.BOUND] = self._bound_at
        for routine in set(bytecode.instructions[:, codes.ROUTINE].tolist()):
            table[rows.ROUTINES + routine] = steps.compiled_routine(codes.Routine(routine)).address
        table[rows.HEADER :][: len(body)] = body
        table[constants_at:].view(np.float32)[: len(bytecode.constants)] = bytecode.constants
        return table

    def to_tree(self) -> Tree:
        bytecode = self.bytecode
        arrays = {name: getattr(bytecode, name).copy() for name in ("instructions", "operands", "constants")}
        places = {name: getattr(self, name) for name in ("weights", "inputs", "outputs")}
        spans = {name: [place.offset, place.size] for name, place in places.items()}
        return {**arrays, **spans, "arena_size": bytecode.arena_size}

    @classmethod
    def from_tree(cls, tree: Tree) -> "RowProgram":
        def place(name: str) -> Place:
            offset, size = (checks.integer(f"the place of the program's {name}", each) for each in tree[name])
            return Place(offset, (size,))

        instructions, operands, constants = (np.array(tree[name]) for name in ("instructions", "operands", "constants"))
        tasks = np.array([[0, 0, len(instructions), codes.NO_TASK]], np.int64)
        places = Places((place("weights"),), (), (place("inputs"),), {"outputs": place("outputs")})
        return cls(Bytecode(instructions, operands, tasks, constants, tree["arena_size"], places, 0))

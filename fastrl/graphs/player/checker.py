"""Proves that bytecode stays inside its arena, and that its tasks cannot wait for each other for ever."""

import numpy as np

from fastrl._base.errors import FileFormatError
from fastrl.graphs.player.bytecode import Bytecode, Place
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.kernel.codes import Code, Finish, Function, Routine
from fastrl.graphs.seam import Signature

# With numbers below this, no sum of three products overflows 64 bits.
LIMIT = 2**30
_OPERAND_COUNTS = {Routine.PRODUCT: 5, Routine.COPY: 2, Routine.CALL: 3, Routine.UNIFORM: 3, Routine.DOT: 3}
_CODE_COUNTS = {Routine.MAP: len(Code), Routine.PRODUCT: len(Finish), Routine.CALL: len(Function)}


def _require(condition: bool | np.bool_ | np.ndarray, fault: str) -> None:
    if not np.all(condition):
        raise FileFormatError(f"the kernel's program is damaged: {fault}")


def _within(numbers: np.ndarray, low: int, high: int | np.ndarray) -> np.ndarray:
    return (low <= numbers) & (numbers < high)


def _check_table(table: np.ndarray, widths: range) -> None:
    is_table = table.dtype == np.int64 and table.ndim == 2 and table.flags.c_contiguous
    _require(is_table and table.shape[1] in widths, "a table has the wrong type or shape")
    _require(_within(table, -LIMIT, LIMIT), "a number is too large")


def _check_instructions(bytecode: Bytecode) -> None:
    instructions = bytecode.instructions
    routines = instructions[:, codes.ROUTINE]
    counts = instructions[:, codes.OPERAND_COUNT]
    _require(_within(routines, 0, len(Routine)), "a routine is unknown")
    _require(_within(instructions[:, codes.GUARD], codes.UNGUARDED, bytecode.arena_size), "a guard is out of bounds")
    _require(instructions[:, codes.EXTENT_I :] > 0, "an extent is not positive")
    _require(counts > 0, "an instruction has no operands")
    for routine, count in _OPERAND_COUNTS.items():
        _require(counts[routines == routine] == count, "an instruction has the wrong number of operands")
    is_in_turn = np.array_equal(instructions[:, codes.FIRST_OPERAND], np.cumsum(counts) - counts)
    _require(is_in_turn and counts.sum() == len(bytecode.operands), "the operands do not match the instructions")


def _owners(bytecode: Bytecode) -> np.ndarray:
    """The instruction of each operand."""
    return np.repeat(bytecode.instructions, bytecode.instructions[:, codes.OPERAND_COUNT], axis=0)


def reach_of(bytecode: Bytecode) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest address of each operand."""
    operands = bytecode.operands
    reaches = operands[:, codes.STRIDE_I :] * (_owners(bytecode)[:, codes.EXTENT_I :] - 1)
    lowest = operands[:, codes.BASE] + np.minimum(reaches, 0).sum(axis=1)
    return lowest, operands[:, codes.BASE] + np.maximum(reaches, 0).sum(axis=1)


def _check_operands(bytecode: Bytecode) -> None:
    operands = bytecode.operands
    owners = _owners(bytecode)
    for routine, count in _CODE_COUNTS.items():
        _require(_within(operands[owners[:, codes.ROUTINE] == routine, codes.CODE], 0, count), "a code is unknown")
    is_factor = np.arange(len(operands)) > owners[:, codes.FIRST_OPERAND]
    factors_of_dots = operands[is_factor & (owners[:, codes.ROUTINE] == Routine.DOT)]
    _require(factors_of_dots[:, codes.STRIDE_J] == 1, "a dot product's factor is not contiguous")
    lowest, highest = reach_of(bytecode)
    _require((lowest >= 0) & (highest + codes.OVERHANG < bytecode.arena_size), "an operand is out of bounds")


def _check_tasks(bytecode: Bytecode) -> None:
    tasks = bytecode.tasks
    lane_count = tasks.shape[1] - codes.NEEDS
    _require(_within(tasks[:, codes.LANE], 0, lane_count), "a task has no lane")
    bounds = tasks[:, codes.START : codes.STOP + 1]
    _require(_within(bounds, 0, len(bytecode.instructions) + 1), "a task's instructions do not exist")
    earlier = np.arange(len(tasks))[:, None]
    _require(_within(tasks[:, codes.NEEDS :], codes.NO_TASK, earlier), "a task waits for one that is not before it")


def _check_place(place: Place, arena_size: int) -> None:
    _require(
        all(type(number) is int and number >= 0 for number in (place.offset, *place.shape)), "a place is malformed"
    )
    _require(place.offset + place.size <= arena_size, "a place is out of bounds")


def check_alone(bytecode: Bytecode) -> None:
    """Raises FileFormatError unless it is safe to play the bytecode on arguments that fit its places."""
    constants = bytecode.constants
    _require(constants.dtype == np.float32 and constants.ndim == 1, "the constants have the wrong type or shape")
    _require(type(bytecode.arena_size) is int and len(constants) <= bytecode.arena_size < LIMIT, "a bad arena size")
    _check_table(bytecode.instructions, range(codes.INSTRUCTION_WIDTH, codes.INSTRUCTION_WIDTH + 1))
    _check_table(bytecode.operands, range(codes.OPERAND_WIDTH, codes.OPERAND_WIDTH + 1))
    _check_table(bytecode.tasks, range(codes.NEEDS + 1, codes.NEEDS + codes.MAX_LANES + 1))
    _check_instructions(bytecode)
    _check_operands(bytecode)
    _check_tasks(bytecode)

    places = bytecode.places
    for place in (*places.state, *places.batch, *places.scalars, *places.outputs.values()):
        _check_place(place, bytecode.arena_size)


def check(bytecode: Bytecode, signature: Signature) -> None:
    """As `check_alone`, for arguments of that signature."""
    check_alone(bytecode)
    places = bytecode.places
    shapes = [[place.shape for place in group] for group in (places.state, places.batch, places.scalars)]
    expected = [
        [slot.shape for slot in signature.state],
        [signature.batch_shape(slot) for slot in signature.data],
        [slot.shape for slot in signature.scalars],
    ]
    _require(shapes == expected, "it is for arguments of other shapes")

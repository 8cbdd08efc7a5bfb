"""The layout and the opcodes of the three int64 tables that make a program.

An instruction runs one routine over the indices (i, j, k) of its three extents. Each of its operands is the floats at
`base + i * strides[0] + j * strides[1] + k * strides[2]` of the arena. A task is a run of instructions for one thread.
"""

import enum

# The columns of an instruction. It is skipped if the float at GUARD is 0.
ROUTINE, GUARD, FIRST_OPERAND, OPERAND_COUNT, EXTENT_I, EXTENT_J, EXTENT_K = range(7)
INSTRUCTION_WIDTH = 7
UNGUARDED = -1

# The columns of an operand. SPLAT is 1 where one float stands for a whole vector.
CODE, SPLAT, BASE, STRIDE_I, STRIDE_J, STRIDE_K = range(6)
OPERAND_WIDTH = 6

# The columns of a task. From NEEDS on, each lane has one: the task of that lane to wait for.
LANE, START, STOP, NEEDS = range(4)
NO_TASK = -1
MAX_LANES = 16

# A map works on this many floats at a time, or on a double block where that fits the row and the registers.
BLOCK = 64
DOUBLE_BLOCK = 2 * BLOCK
# Vectors are read whole, so a routine may touch this many floats beyond an operand's last.
OVERHANG = DOUBLE_BLOCK


class Routine(enum.IntEnum):
    MAP = 0  # a chain of `Code`s, one for each operand
    PRODUCT = 1  # target[i, k] = finish(sum over j of left[i, j] * right[j, k] + addend[i, k], gate[i, k])
    COPY = 2  # target = source, at any strides
    CALL = 3  # target = function(first, second), a float at a time
    UNIFORM = 4  # target = TensorFlow's stateless random numbers for two seeds
    DOT = 5  # a plain product of factors that are both contiguous along j


class Code(enum.IntEnum):
    """What a map does to its running value x, with the operand y. Truth is 1, and falsehood 0."""

    LOAD = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    SUBTRACT_FROM = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    DIVIDE_INTO = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    GREATER = enum.auto()
    GREATER_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    KEEP_IF = enum.auto()  # x if y, else 0
    KEEP_UNLESS = enum.auto()  # 0 if y, else x
    MERGE = enum.auto()  # whichever is not 0
    GATE = enum.auto()  # x * (y > 0)
    TANH_SLOPE = enum.auto()  # x * (1 - y * y)
    SIGMOID_SLOPE = enum.auto()  # x * y * (1 - y)
    # These write to the operand.
    STORE = enum.auto()
    SPILL = enum.auto()  # the whole block, to scratch space
    SUM_INTO = enum.auto()  # over the axes on which the operand has no stride
    MAX_INTO = enum.auto()
    # These have no use for it.
    RELU = enum.auto()
    ABS = enum.auto()
    FLOOR = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    ELU = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()


class Finish(enum.IntEnum):
    """The code of a product's target."""

    PLAIN = 0
    RELU = 1
    GATE = 2


class Function(enum.IntEnum):
    """The code of a call's target."""

    POW = 0
    SIN = 1
    COS = 2
    ERF = 3
    ERFC = 4
    ATAN2 = 5

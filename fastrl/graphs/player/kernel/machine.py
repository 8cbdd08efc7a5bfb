"""Pointers, atomic counters, a clock and the floating-point mode, which Numba does not offer."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from fastrl._ext.intrinsics import Definition
from fastrl.graphs.player.kernel.vectors import defined

Pointer: TypeAlias = Any
Floats: TypeAlias = Pointer  # float *
Words: TypeAlias = Pointer  # int64_t *
FLOATS = types.CPointer(types.float32)
WORDS = types.CPointer(types.int64)
_INT32 = ir.IntType(32)
_FLUSH_TO_ZERO = 0x8040  # in x86's MXCSR register, for both results and inputs

yield_core = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


def _pointer_maker(pointer: types.CPointer, element: ir.Type) -> Callable[[int], Pointer]:
    @intrinsic
    def at_address(_: Context, address: types.Type) -> Definition:
        return defined(pointer(types.int64), lambda builder, address: builder.inttoptr(address, element.as_pointer()))

    return at_address


floats_at = _pointer_maker(FLOATS, ir.FloatType())
words_at = _pointer_maker(WORDS, ir.IntType(64))
bytes_at = _pointer_maker(types.CPointer(types.uint8), ir.IntType(8))


@intrinsic
def shifted(_: Context, pointer: types.Type, count: types.Type) -> Definition:
    """The pointer, `count` elements on."""
    return defined(pointer(pointer, types.int64), lambda builder, pointer, count: builder.gep(pointer, [count]))


@intrinsic(prefer_literal=True)
def floats_on_stack(_: Context, count: types.Type) -> Definition:
    """They start at a cache line, and are not cleared."""

    def emit(builder: ir.IRBuilder, _: ir.Value) -> ir.Value:
        with builder.goto_entry_block():
            floats = builder.alloca(ir.FloatType(), count.literal_value)
        floats.align = 64
        return floats

    return defined(FLOATS(count), emit)


@intrinsic
def observe(_: Context, counter: types.Type) -> Definition:
    """A counter that other threads change. What they wrote before that is then visible."""
    return defined(types.int64(WORDS), lambda builder, counter: builder.load_atomic(counter, "acquire", 8))


@intrinsic
def announce(_: Context, counter: types.Type, value: types.Type) -> Definition:
    """Set a counter for other threads to see, after all earlier writes."""

    def emit(builder: ir.IRBuilder, counter: ir.Value, value: ir.Value) -> None:
        builder.store_atomic(value, counter, "release", 8)

    return defined(types.void(WORDS, types.int64), emit)


@intrinsic
def raise_to(_: Context, counter: types.Type, value: types.Type) -> Definition:
    """Atomically make a counter at least `value`, and return what it was."""

    def emit(builder: ir.IRBuilder, counter: ir.Value, value: ir.Value) -> ir.Value:
        return builder.atomic_rmw("max", counter, value, "acq_rel")

    return defined(types.int64(WORDS, types.int64), emit)


@intrinsic
def nanoseconds(_: Context) -> Definition:
    """On the monotonic clock."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        word = ir.IntType(64)
        cell = cgutils.alloca_once(builder, ir.ArrayType(word, 2))
        kind = ir.FunctionType(_INT32, [_INT32, cell.type])
        read_clock = cgutils.get_or_insert_function(builder.module, kind, "clock_gettime")
        builder.call(read_clock, [_INT32(time.CLOCK_MONOTONIC), cell])
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(cell), 2)
        return builder.add(builder.mul(seconds, word(10**9)), rest)

    return defined(types.int64(), emit)


def _move_mode(builder: ir.IRBuilder, instruction: str, cell: ir.Value) -> None:
    """Only x86 is slow on denormal numbers, so other CPUs keep their mode."""
    if builder.module.triple.startswith("x86"):
        kind = ir.FunctionType(ir.VoidType(), [cell.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}"), [cell])


@intrinsic
def flush_denormals(_: Context) -> Definition:
    """Make this thread treat denormal numbers as 0, as TensorFlow does. Returns the mode to restore."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        cell = cgutils.alloca_once_value(builder, _INT32(0))
        _move_mode(builder, "stmxcsr", cell)
        mode = builder.load(cell)
        builder.store(builder.or_(mode, _INT32(_FLUSH_TO_ZERO)), cell)
        _move_mode(builder, "ldmxcsr", cell)
        return mode

    return defined(types.int32(), emit)


@intrinsic
def restore_mode(_: Context, mode: types.Type) -> Definition:
    def emit(builder: ir.IRBuilder, mode: ir.Value) -> None:
        _move_mode(builder, "ldmxcsr", cgutils.alloca_once_value(builder, mode))

    return defined(types.void(types.int32), emit)

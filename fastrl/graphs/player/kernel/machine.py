"""Pointers, atomic counters and the floating-point mode, which Numba does not offer."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

FLOATS = types.CPointer(types.float32)
WORDS = types.CPointer(types.int64)
_INT32 = ir.IntType(32)
_FLUSH_TO_ZERO = 0x8040  # in x86's MXCSR register, for both results and inputs

yield_core = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


def _pointer_maker(pointer: Any) -> Any:
    @intrinsic
    def at_address(_: Any, address: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), codegen

    return at_address


floats_at = _pointer_maker(FLOATS)
words_at = _pointer_maker(WORDS)
bytes_at = _pointer_maker(types.CPointer(types.uint8))


@intrinsic
def shifted(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer, `count` elements on."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), codegen


@intrinsic
def observe(_: Any, counter: Any) -> Any:
    """A counter that other threads change. What they wrote before that is then visible."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(WORDS), codegen


@intrinsic
def announce(_: Any, counter: Any, value: Any) -> Any:
    """Set a counter for other threads to see, after all earlier writes."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[1], arguments[0], "release", 8)

    return types.void(WORDS, types.int64), codegen


@intrinsic
def raise_to(_: Any, counter: Any, value: Any) -> Any:
    """Atomically make a counter at least `value`, and return what it was."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("max", arguments[0], arguments[1], "acq_rel")

    return types.int64(WORDS, types.int64), codegen


def _move_mode(builder: Any, instruction: str, cell: Any) -> None:
    """Only x86 is slow on denormal numbers, so other CPUs keep their mode."""
    if builder.module.triple.startswith("x86"):
        kind = ir.FunctionType(ir.VoidType(), [cell.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}"), [cell])


@intrinsic
def flush_denormals(_: Any) -> Any:
    """Make this thread treat denormal numbers as 0, as TensorFlow does. Returns the mode to restore."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cell = cgutils.alloca_once_value(builder, _INT32(0))
        _move_mode(builder, "stmxcsr", cell)
        mode = builder.load(cell)
        builder.store(builder.or_(mode, _INT32(_FLUSH_TO_ZERO)), cell)
        _move_mode(builder, "ldmxcsr", cell)
        return mode

    return types.int32(), codegen


@intrinsic
def restore_mode(_: Any, mode: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _move_mode(builder, "ldmxcsr", cgutils.alloca_once_value(builder, arguments[0]))

    return types.void(types.int32), codegen

"""Operations that Numba lacks: explicit float32 vectors and atomic counters.

A vector may be wider than the CPU's registers. LLVM splits it over as many as it takes, so the same
code suits SSE, AVX2, AVX-512 and NEON. Wherever a vector is expected, a scalar fills every lane.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Vector) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [index]), context.get_value_type(vector).as_pointer())


def _shuffled(builder: Any, value: Any, lanes: Any) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(value, value, mask)


def _widened(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(context.get_value_type(vector), None), scalar, _INT32(0))
    return _shuffled(builder, first, [0] * vector.width)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_widened(context, builder, value, kind, vector) for value, kind in pairs))

    return vector(*kinds), codegen


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, width: Any) -> Any:
    """array[index:index + width] of a contiguous float32 array; the width is a constant."""
    vector = Vector(width.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=4)

    return vector(array, index, width), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments, vector), align=4)

    return types.void(array, index, vector), codegen


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the CPU can."""

    def emit(builder: Any, *values: Any) -> Any:
        kind = values[0].type
        name = f"llvm.fmuladd.v{kind.count}f32"
        fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
        return builder.call(fused, values)

    return _lanewise(emit, a, b, c)


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> Any:
    return _lanewise(ir.IRBuilder.fmul, a, b)


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    return _lanewise(ir.IRBuilder.fdiv, a, b)


@intrinsic
def at_least(_: Any, a: Any, floor: Any) -> Any:
    """The larger of the two; a NaN in `a` stays."""
    return _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", y, x), y, x), a, floor)


@intrinsic
def at_most(_: Any, a: Any, ceiling: Any) -> Any:
    """The smaller of the two; a NaN in `a` stays."""
    return _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", y, x), y, x), a, ceiling)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        while (half := value.type.count // 2) > 0:
            low, high = range(half), range(half, 2 * half)
            value = builder.fadd(_shuffled(builder, value, low), _shuffled(builder, value, high))
        return builder.extract_element(value, _INT32(0))

    return types.float32(vector), codegen


@intrinsic
def peek(_: Any, counter: Any) -> Any:
    """counter[0], an int64 that other threads change. What they wrote before that is then visible."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.load_atomic(array.data, "acquire", 8)

    return types.int64(counter), codegen


@intrinsic
def publish(_: Any, counter: Any, value: Any) -> Any:
    """Set counter[0] for other threads to see, after all earlier writes."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(counter)(context, builder, arguments[0])
        builder.store_atomic(arguments[1], array.data, "release", 8)

    return types.void(counter, types.int64), codegen


@intrinsic
def pause(_: Any) -> Any:
    """Idle for some tens of cycles, where the CPU has an instruction for that."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if builder.module.triple.startswith("x86"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.void(), codegen


@intrinsic
def claim_next(_: Any, counter: Any) -> Any:
    """Atomically add one to counter[0], an int64, and return what it was."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), codegen


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers, and return its int64."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.IntType(64), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(address, arguments), codegen

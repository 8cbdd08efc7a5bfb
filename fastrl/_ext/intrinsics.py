"""Operations that Numba lacks: explicit float32 vectors and atomic counters.

A vector may be wider than the CPU's registers. LLVM splits it over as many as it takes, so the same
code suits SSE, AVX2, AVX-512 and NEON. Wherever a vector is expected, a scalar fills every lane.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

_INT32 = ir.IntType(32)
Values = Sequence[ir.Value]
# What an intrinsic gives Numba: its signature, and the function that emits its code.
Definition = tuple[Signature, Callable[..., ir.Value | None]]


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _address_of(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values, vector: Vector
) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [index]), context.get_value_type(vector).as_pointer())


def _shuffled(builder: ir.IRBuilder, value: ir.Value, lanes: Sequence[int]) -> ir.Value:
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(value, value, mask)


def _widened(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, vector: Vector
) -> ir.Value:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(context.get_value_type(vector), None), scalar, _INT32(0))
    return _shuffled(builder, first, [0] * vector.width)


def _lanewise(emit: Callable[..., ir.Value], *kinds: types.Type) -> Definition:
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_widened(context, builder, value, kind, vector) for value, kind in pairs))

    return vector(*kinds), codegen


@intrinsic(prefer_literal=True)
def load(_: Context, array: types.Type, index: types.Type, width: types.Type) -> Definition:
    """array[index:index + width] of a contiguous float32 array; the width is a constant."""
    vector = Vector(width.literal_value)

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        return builder.load(_address_of(context, builder, signature, arguments, vector), align=4)

    return vector(array, index, width), codegen


@intrinsic
def store(_: Context, array: types.Type, index: types.Type, vector: types.Type) -> Definition:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        builder.store(arguments[2], _address_of(context, builder, signature, arguments, vector), align=4)

    return types.void(array, index, vector), codegen


@intrinsic
def multiply_add(_: Context, a: types.Type, b: types.Type, c: types.Type) -> Definition:
    """a * b + c, fused where the CPU can."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        kind = values[0].type
        name = f"llvm.fmuladd.v{kind.count}f32"
        fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
        return builder.call(fused, values)

    return _lanewise(emit, a, b, c)


@intrinsic
def multiply(_: Context, a: types.Type, b: types.Type) -> Definition:
    return _lanewise(ir.IRBuilder.fmul, a, b)


@intrinsic
def divide(_: Context, a: types.Type, b: types.Type) -> Definition:
    return _lanewise(ir.IRBuilder.fdiv, a, b)


@intrinsic
def at_least(_: Context, a: types.Type, floor: types.Type) -> Definition:
    """The larger of the two; a NaN in `a` stays."""
    return _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", y, x), y, x), a, floor)


@intrinsic
def at_most(_: Context, a: types.Type, ceiling: types.Type) -> Definition:
    """The smaller of the two; a NaN in `a` stays."""
    return _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", y, x), y, x), a, ceiling)


@intrinsic
def sum_lanes(_: Context, vector: types.Type) -> Definition:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        value = arguments[0]
        while (half := value.type.count // 2) > 0:
            low = range(half)
            high = range(half, 2 * half)
            value = builder.fadd(_shuffled(builder, value, low), _shuffled(builder, value, high))
        return builder.extract_element(value, _INT32(0))

    return types.float32(vector), codegen


@intrinsic
def peek(_: Context, counter: types.Type) -> Definition:
    """counter[0], an int64 that other threads change. What they wrote before that is then visible."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.load_atomic(array.data, "acquire", 8)

    return types.int64(counter), codegen


@intrinsic
def publish(_: Context, counter: types.Type, value: types.Type) -> Definition:
    """Set counter[0] for other threads to see, after all earlier writes."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        array = context.make_array(counter)(context, builder, arguments[0])
        builder.store_atomic(arguments[1], array.data, "release", 8)

    return types.void(counter, types.int64), codegen


def emit_pause(builder: ir.IRBuilder) -> None:
    operands = []
    if builder.module.triple.startswith("x86"):
        name = "llvm.x86.sse2.pause"
    elif builder.module.triple.startswith(("aarch64", "arm64")):
        # Most ARM cores take no time over `yield`. A full instruction barrier takes about as long as x86's pause.
        name = "llvm.aarch64.isb"
        operands = [_INT32(15)]
    else:
        return
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@intrinsic
def pause(_: Context) -> Definition:
    """Idle for some tens of cycles, where the CPU has an instruction for that."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        emit_pause(builder)

    return types.void(), codegen


@intrinsic
def claim_next(_: Context, counter: types.Type) -> Definition:
    """Atomically add one to counter[0], an int64, and return what it was."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), codegen


@intrinsic
def call_address(_: Context, address: types.Type, arguments: types.Type) -> Definition:
    """Call the C function at `address` with a tuple of integers, and return its int64."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.IntType(64), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(address, arguments), codegen


@intrinsic
def stay_scalar(_: Context) -> Definition:
    """Keep the enclosing loop as it is written. For a few elements, LLVM's vector version costs more to enter."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), codegen


@intrinsic
def prefetch(_: Context, array: types.Type, index: types.Type) -> Definition:
    """Start fetching array[index] into the second-level cache. Any index is harmless."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        address = _address_of(context, builder, signature, arguments, Vector(1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, index), codegen


@intrinsic
def array_at(_: Context, address: types.Type, size: types.Type, dtype: types.Type) -> Definition:
    """A vector in memory that someone else keeps alive. `numba.carray` needs reference counts, which kernels lack."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(arguments[0], array.data.type)
        itemsize = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        context.populate_array(
            array, data=data, shape=[arguments[1]], strides=[itemsize], itemsize=itemsize, meminfo=None
        )
        return array._getvalue()

    return kind(address, types.intp, dtype), codegen

"""Numba's compiler for users' functions, with the checks that its own bounds checking leaves out.

Without them, `a += b` and `np.add(a, b, a)` read past the end of a shorter `b`, and `a.flat[i]` takes any `i`.
"""

from collections.abc import Callable, Iterator

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import ir
from numba.core.base import BaseContext
from numba.core.compiler import CompilerBase, DefaultPassBuilder, StateDict
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed
from numba.core.ir_utils import build_definitions
from numba.core.typed_passes import NopythonTypeInference
from numba.core.typing import Context, Signature
from numba.core.untyped_passes import IRProcessing
from numba.extending import intrinsic

from fastrl._ext.intrinsics import Definition, Values


def _require_fit(target: np.ndarray, operand: np.ndarray) -> None:
    for axis in range(1, operand.ndim + 1):
        size = operand.shape[operand.ndim - axis]
        if size != 1 and (axis > target.ndim or size != target.shape[target.ndim - axis]):
            raise ValueError("an operand's shape does not fit that of the array that is written")


def _require_inside(flat: np.flatiter, index: int) -> None:
    if not 0 <= index < len(flat):
        raise IndexError("a flat index is out of bounds")


@intrinsic
def _check(_: Context, target: types.Type, other: types.Type) -> Definition:
    require = _require_fit if isinstance(target, types.Array) else _require_inside

    def codegen(context: BaseContext, builder: IRBuilder, signature: Signature, arguments: Values) -> Value:
        return context.compile_internal(builder, require, signature, arguments)

    return types.none(target, other), codegen


def _unchecked(statement: ir.Stmt, kinds: dict[str, types.Type]) -> list[tuple[ir.Var, ir.Var]]:
    """The arguments of each `_check` that the statement needs."""
    node = statement.value if isinstance(statement, ir.Assign) else statement
    operation = node.op if isinstance(node, ir.Expr) else None
    if operation in ("getitem", "static_getitem") or isinstance(node, ir.SetItem | ir.StaticSetItem):
        indexed = node.value if operation else node.target
        index = node.index if isinstance(node.index, ir.Var) else node.index_var
        return [(indexed, index)] if isinstance(kinds[indexed.name], types.NumpyFlatType) else []
    pairs = [(node.lhs, node.rhs)] if operation == "inplace_binop" else []
    if operation == "call" and isinstance(ufunc := getattr(kinds[node.func.name], "typing_key", None), np.ufunc):
        pairs = [(output, operand) for output in node.args[ufunc.nin :] for operand in node.args[: ufunc.nin]]
    return [
        pair
        for pair in pairs
        if all(isinstance(kinds[each.name], types.Array) and kinds[each.name].ndim for each in pair)
    ]


def _rewrite(state: StateDict, rewritten: Callable[[ir.Stmt, ir.Scope, StateDict], Iterator[ir.Stmt]]) -> bool:
    for block in state.func_ir.blocks.values():
        block.body = [new for statement in block.body for new in rewritten(statement, block.scope, state)]
    state.func_ir._definitions = build_definitions(state.func_ir.blocks)
    return True


def _with_checks(statement: ir.Stmt, scope: ir.Scope, state: StateDict) -> Iterator[ir.Stmt]:
    place = statement.loc
    for arguments in _unchecked(statement, state.typemap):
        function = scope.redefine("$check", place)
        result = scope.redefine("$checked", place)
        call = ir.Expr.call(function, list(arguments), (), place)
        state.typemap[function.name] = kind = state.typingctx.resolve_value_type(_check)
        state.typemap[result.name] = types.none
        state.calltypes[call] = kind.get_call_type(
            state.typingctx, [state.typemap[each.name] for each in arguments], {}
        )
        yield ir.Assign(ir.Global("_check", _check, place), function, place)
        yield ir.Assign(call, result, place)
    yield statement


@intrinsic
def _writable(_: Context, target: types.Type) -> Definition:
    """Numba itself fails without a line when `a += b` meets a read-only `a`."""
    if isinstance(target, types.Array) and not target.mutable:
        raise TypingError("Cannot modify readonly array")

    def codegen(context: BaseContext, builder: IRBuilder, signature: Signature, arguments: Values) -> Value:
        return impl_ret_borrowed(context, builder, target, arguments[0])

    return target(target), codegen


def _as_filling(statement: ir.Stmt, scope: ir.Scope, state: StateDict) -> Iterator[ir.Stmt]:
    place = statement.loc
    value = statement.value if isinstance(statement, ir.Assign) else None
    if isinstance(value, ir.Expr) and value.op == "inplace_binop":
        function = scope.redefine("$writable", place)
        target = scope.redefine("$target", place)
        yield ir.Assign(ir.Global("_writable", _writable, place), function, place)
        yield ir.Assign(ir.Expr.call(function, [value.lhs], (), place), target, place)
        value.lhs = target
    if not isinstance(statement, ir.SetAttr):
        yield statement
        return
    array = scope.redefine("$filled", place)
    whole = scope.redefine("$whole", place)
    yield ir.Assign(ir.Expr.getattr(statement.target, statement.attr, place), array, place)
    yield ir.Assign(ir.Const(..., place), whole, place)
    yield ir.SetItem(array, whole, statement.value, place)


@register_pass(mutates_CFG=False, analysis_only=False)
class _AddChecks(FunctionPass):
    _name = "fastrl_add_checks"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: StateDict) -> bool:
        return _rewrite(state, _with_checks)


@register_pass(mutates_CFG=False, analysis_only=False)
class _FillOnAssignment(FunctionPass):
    _name = "fastrl_fill_on_assignment"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: StateDict) -> bool:
        return _rewrite(state, _as_filling)


class CheckingCompiler(CompilerBase):
    def passes(self) -> PassManager:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_AddChecks, NopythonTypeInference)
        return passes

    def define_pipelines(self) -> list[PassManager]:
        passes = self.passes()
        passes.finalize()
        return [passes]


class FillingCompiler(CheckingCompiler):
    """Also reads `a.b = c` as `a.b[...] = c`, as MuJoCo's bindings do."""

    def passes(self) -> PassManager:
        passes = super().passes()
        passes.add_pass_after(_FillOnAssignment, IRProcessing)
        return passes

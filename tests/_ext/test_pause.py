"""A spinning thread idles on every CPU that we build for."""

import pytest
from llvmlite import binding, ir

from fastrl._ext.intrinsics import emit_pause


@pytest.mark.parametrize(
    ("triple", "instruction"),
    [("x86_64-unknown-linux-gnu", "pause"), ("aarch64-unknown-linux-gnu", "isb"), ("arm64-apple-darwin", "isb")],
)
def test_the_instruction(triple, instruction):
    module = ir.Module()
    module.triple = triple
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "spin").append_basic_block())
    emit_pause(builder)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:  # This build of LLVM has no back end for that CPU.
        assert instruction in str(parsed)
    else:
        assert instruction in target.create_target_machine().emit_assembly(parsed).split()

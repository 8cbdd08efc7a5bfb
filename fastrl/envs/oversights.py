"""Finds what compiles and runs in a CompiledEnv's functions, but cannot be what their author meant."""

import dis
import itertools
from collections.abc import Callable, Iterator, Sequence

from fastrl._ext.parts import Named
from fastrl.envs.layout import Layout
from fastrl.envs.user_functions import defined_at, line_at, python_function, texts_used

_CHANGED_IN_PLACE = ("state", "obs", "info")
_VIEWS = {"reshape", "ravel", "view", "T"}


def _is_same_memory(statement: Sequence[dis.Instruction], name: str) -> bool:
    """Whether the value that it stores is the argument itself, or a view of it."""
    mentions = {each.argval for each in statement if isinstance(each.argval, str)}
    last = statement[-1]
    is_in_place = last.opname == "BINARY_OP" and last.argrepr.endswith("=")
    is_slice = last.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or last.argrepr == "[]"
    return is_in_place or is_slice or (name in mentions and bool(mentions & _VIEWS))


def replaced_arguments(function: Callable[..., object], roles: Sequence[str]) -> Iterator[str]:
    """For each statement such as `state = state + action`, which changes nothing outside the function."""
    code = python_function(function).__code__
    watched = {name for name, role in zip(code.co_varnames, roles, strict=False) if role in _CHANGED_IN_PLACE}
    statement: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if not instruction.opname.startswith(("STORE_", "POP_")):
            statement.append(instruction)
            continue
        name = instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval
        is_local = instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if is_local and name in watched and statement and not _is_same_memory(statement, name):
            line = instruction.positions and instruction.positions.lineno
            yield (
                f"assigning to {name} makes a new variable, which the environment never sees"
                f" {line_at(code.co_filename, line or code.co_firstlineno)}; write into it, as in {name}[...] = ..."
            )
        statement = []


def _unmentioned(whole: Named, texts: set[str]) -> Iterator[str]:
    for key, part in whole.parts:
        if isinstance(key, str) and key not in texts:
            yield part.name
        elif isinstance(part, Named):
            yield from _unmentioned(part, texts)


def unwritten_parts(reset: Callable[..., object], step: Callable[..., object], layout: Layout) -> Iterator[str]:
    """A success that is never set would read as a policy that always fails."""
    if wholes := [whole for whole in (layout.observation, layout.info) if whole]:
        texts = texts_used((reset, step))
        if names := list(itertools.chain(*(_unmentioned(whole, texts) for whole in wholes))):
            yield f"neither reset {defined_at(reset)} nor step {defined_at(step)} ever writes {', '.join(names)}"

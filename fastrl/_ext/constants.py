"""The globals and closure values that Numba freezes into a function's machine code."""

import hashlib
import types
from collections.abc import Callable

import numpy as np

_LITERALS = (bool, int, float, complex, str, bytes, type(None))
_LIBRARIES = ("numba", "numpy", "llvmlite")


def names_used(code: types.CodeType) -> set[str]:
    nested = (names_used(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return set(code.co_names).union(*nested)


def globals_used(function: types.FunctionType) -> dict[str, object]:
    scope = function.__globals__
    return {name: scope[name] for name in sorted(names_used(function.__code__) & scope.keys())}


def is_own_function(value: object) -> bool:
    """Whether it is written in Python, and not by the libraries that Numba knows."""
    return isinstance(value, types.FunctionType) and str(value.__module__).split(".")[0] not in _LIBRARIES


def digest_of_constants(function: Callable[..., object]) -> str:
    """Of what it reads now, also through the functions that it calls. It is the same in every process."""
    return _described(function, {})


def _described(value: object, seen: dict[object, str]) -> str:
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join(_described(item, seen) for item in value)})"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, types.CodeType):
        return value.co_code.hex() + _described((value.co_names, value.co_consts), seen)
    if not callable(value):
        return type(value).__name__
    # A helper that is already compiled keeps what it read then.
    if frozen := getattr(value, "frozen_constants", None):
        return frozen
    function = getattr(value, "__wrapped__", value)
    if not (is_own_function(function) and isinstance(function, types.FunctionType)):
        return str(getattr(value, "__name__", type(value).__name__))
    if function not in seen:
        seen[function] = "itself"
        read = function.__code__, function.__defaults__, *_values_read(function)
        seen[function] = hashlib.sha256(_described(read, seen).encode()).hexdigest()
    return seen[function]


def _values_read(function: types.FunctionType) -> list[object]:
    values = [*globals_used(function).values(), *(cell.cell_contents for cell in function.__closure__ or ())]
    names = names_used(function.__code__)
    for module in [value for value in values if isinstance(value, types.ModuleType)]:
        attributes = (vars(module)[name] for name in sorted(names & vars(module).keys()))
        # Which of its submodules a package has loaded differs between processes.
        values += [attribute for attribute in attributes if not isinstance(attribute, types.ModuleType)]
    return values

"""Compiles an environment's plain Python functions, along with the helpers that they call."""

import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import cast

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError

from fastrl._base.errors import EnvError
from fastrl._ext import env_calls
from fastrl._ext.streams import Random

_CONTRACT = "reset(state, obs, rng) and step(state, action, obs, rng) -> (reward, terminated)"


def python_function(function: object) -> types.FunctionType:
    """The function itself, or the one behind a Numba dispatcher."""
    return cast(types.FunctionType, getattr(function, "py_func", function))


def _is_helper(value: object) -> bool:
    plain = python_function(value)
    return isinstance(plain, types.FunctionType) and str(plain.__module__).split(".")[0] not in ("numba", "numpy")


def _names_used(code: types.CodeType) -> set[str]:
    nested = (_names_used(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return set(code.co_names).union(*nested)


def _globals_used(function: types.FunctionType) -> dict[str, object]:
    scope = function.__globals__
    return {name: scope[name] for name in sorted(_names_used(function.__code__) & scope.keys())}


def _fingerprint(value: object, names: set[str], outer: tuple[object, ...] = ()) -> Hashable:
    """All that Numba would freeze into the compiled code, given the attribute `names` that the caller reads."""
    if any(value is each for each in outer):
        return None
    if _is_helper(value):
        function = python_function(value)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        read = (function.__defaults__, *cells, *_globals_used(function).values())
        return function.__code__, _fingerprint(read, _names_used(function.__code__), (*outer, value))
    if isinstance(value, types.ModuleType):
        attributes = tuple(vars(value)[name] for name in sorted(names & vars(value).keys()))
        return value, _fingerprint(attributes, names, (*outer, value))
    if isinstance(value, tuple):
        return type(value), tuple(_fingerprint(item, names, outer) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return type(value), (value if isinstance(value, Hashable) else id(value))


def _jit(given: object, done: dict[object, Dispatcher]) -> Dispatcher:
    """Compile a function with bounds checks, and with it the user's helper functions that it calls."""
    function = python_function(given)
    if function in done:
        return done[function]

    def convert(value: object) -> object:
        return _jit(value, done) if _is_helper(value) else value

    scope = dict(function.__globals__)
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    done[function] = numba.njit(
        twin, boundscheck=True, error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )
    scope.update({name: convert(value) for name, value in _globals_used(function).items()})
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        cell.cell_contents = convert(original.cell_contents)
    return done[function]


@functools.lru_cache(maxsize=256)
def _compiled_for(fingerprint: Hashable) -> list[CFunc]:
    """Room for the one result that all functions with this fingerprint share."""
    return []


def compile_call(reset: Callable[..., object], step: Callable[..., object]) -> CFunc:
    """The C function of `env_calls`. It is compiled anew whenever a helper or a value that it reads has changed."""
    reset = python_function(reset)
    step = python_function(step)
    compiled = _compiled_for(_fingerprint((reset, step), set()))
    if not compiled:
        compiled.append(_compile(reset, step))
    return compiled[0]


def _compile(reset: Callable[..., object], step: Callable[..., object]) -> CFunc:
    # Users' functions can read any file's globals, which no disk cache could watch.
    built_in = reset.__module__ == step.__module__ and str(step.__module__).startswith("fastrl.envs.")
    done: dict[object, Dispatcher] = {}
    try:
        call = env_calls.build_call(_jit(reset, done), _jit(step, done), step if built_in else None)
    except (NumbaError, TypeError) as error:
        raise TypeError(
            f"cannot compile the environment. It needs {_CONTRACT}, in Python that Numba supports. Numba says: {error}"
        ) from error
    # Gymnasium's habit of returning the observation would leave `obs` at zero without a word.
    if any(signature.return_type != numba.none for signature in done[reset].nopython_signatures):
        raise TypeError("reset must fill obs in place, as in obs[0] = ..., and return nothing")
    return call


class NumbaProgram:
    """The Program of a CompiledEnv."""

    step_cost = 2000

    def __init__(self, reset: Callable[..., object], step: Callable[..., object]) -> None:
        self._functions = {"reset": python_function(reset), "step": python_function(step)}
        self._call = compile_call(reset, step)
        self.address: int = self._call.address

    def equip(self, slot: env_calls.Slot) -> None:
        """The state is all that it needs."""

    def report(self, slot: env_calls.Slot) -> None:
        """Whatever goes wrong is a failure."""

    def failure(self, operation: str, where: str, slot: env_calls.Slot) -> EnvError:
        """Repeats the call in plain Python, for its traceback."""
        action = (slot.action,) if operation == "step" else ()
        try:
            self._functions[operation](slot.state, *action, slot.observation, Random(slot.stream))
        except Exception as cause:
            error = EnvError(f"{operation} raised {type(cause).__name__} in {where}: {cause}")
            error.__cause__ = cause
            return error
        return EnvError(f"{operation} raised an exception in {where}, but not when repeated in plain Python")

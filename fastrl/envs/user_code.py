"""Compiles an environment's plain Python functions, along with the helpers that they call."""

import functools
import hashlib
import inspect
import linecache
import os
import re
import types
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from numba.core.typeinfer import register_dispatcher
from numba.core.typing import Signature
from numba.extending import overload

from fastrl._base.errors import EnvError
from fastrl._ext import env_calls, parts
from fastrl._ext.constants import globals_used, is_own_function, names_used
from fastrl._ext.jit import jit_enabled
from fastrl._ext.masks import mask_settler
from fastrl._ext.streams import Random
from fastrl.envs.layout import Layout
from fastrl.envs.masks import MASK_KEY

_CONTRACT = "reset(state, obs, rng{0}) and step(state, action, obs, rng{0}) -> (reward, terminated)"
_ARGUMENTS = {"reset": ("state", "obs", "rng"), "step": ("state", "action", "obs", "rng")}
_RNG = "rng has only uniform(low, high), normal(mean, std) and integers(low, high), which give one number each"
_OPTIONS = {"boundscheck": True, "error_model": "numpy", "forceinline": True}
_UNWRAPPED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Those options of a user's own @njit that change what a function computes.
_MEANINGFUL = ("fastmath", "error_model")
_OUR_FILES = ("env_calls.py", os.path.join("_ext", "parts.py"), os.path.join("envs", "user_code.py"))
# How Numba's machine code reaches the generators behind np.random and random.
_GLOBAL_GENERATORS = re.compile(r"numba_get_(np|py)_random_state")


def python_function(function: object) -> types.FunctionType:
    """The function itself, or the one behind a Numba dispatcher."""
    return cast(types.FunctionType, getattr(function, "py_func", function))


def _is_helper(value: object) -> bool:
    return is_own_function(python_function(value))


class _Declared(NamedTuple):
    """What the user has told Numba about a function."""

    signatures: tuple[Signature, ...] = ()
    options: tuple[tuple[str, object], ...] = ()
    local_types: tuple[tuple[str, object], ...] = ()
    overloads: tuple[Callable[..., object], ...] = ()


def _declared(function: object) -> _Declared:
    if isinstance(function, Dispatcher):
        signatures = () if function._can_compile else tuple(function.nopython_signatures)
        options = tuple((name, value) for name, value in function.targetoptions.items() if name in _MEANINGFUL)
        return _Declared(signatures, options, tuple(function.locals.items()))
    if str(function.__module__).startswith("fastrl."):  # Asking Numba would load its whole compiler.
        return _Declared()
    cpu_target.typing_context.refresh()
    try:
        templates = cpu_target.typing_context.resolve_value_type(function).templates
    except ValueError:  # Numba knows nothing of it.
        return _Declared()
    return _Declared(overloads=tuple(each._overload_func for each in templates if hasattr(each, "_overload_func")))


def _fingerprint(value: object, names: set[str], outer: tuple[object, ...] = ()) -> Hashable:
    """All that Numba would freeze into the compiled code, given the attribute `names` that the caller reads."""
    if any(value is each for each in outer):
        return None
    if _is_helper(value):
        function = python_function(value)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        declared = _declared(value)
        read = (function.__defaults__, *cells, *globals_used(function).values(), *declared.overloads)
        meaning = declared.signatures, declared.local_types, repr(declared.options)
        return function.__code__, meaning, _fingerprint(read, names_used(function.__code__), (*outer, value))
    if isinstance(value, types.ModuleType):
        attributes = tuple(vars(value)[name] for name in sorted(names & vars(value).keys()))
        return value, _fingerprint(attributes, names, (*outer, value))
    if isinstance(value, tuple):
        return type(value), tuple(_fingerprint(item, names, outer) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return type(value), (value if isinstance(value, Hashable) else id(value))


class _Twins:
    """Copies of the user's functions that check their indices, and call each other's copies."""

    def __init__(self, keeps_signatures: bool) -> None:
        self._keeps_signatures = keeps_signatures
        self._made: dict[object, Callable[..., object]] = {}
        self.met_signatures = False

    def of(self, given: object) -> Callable[..., object]:
        if given in self._made:
            return self._made[given]
        declared = _declared(given)
        function = python_function(given)
        copy = _unfilled_copy(function)
        if declared.overloads:
            self._made[given] = copy
            for choose in declared.overloads:
                overload(copy, jit_options=_OPTIONS, strict=False)(self._choosing_copies(choose))
            return copy
        options = _OPTIONS | dict(declared.options) | _UNWRAPPED
        self._made[given] = twin = numba.njit(copy, locals=dict(declared.local_types), **options)
        _fill(copy, function, self.of)
        if declared.signatures and self._keeps_signatures:
            self.met_signatures = True
            with register_dispatcher(twin):
                for signature in declared.signatures:
                    twin.compile(signature)
            twin.disable_compile()
        return twin

    def _choosing_copies(self, choose: Callable[..., object]) -> Callable[..., object]:
        """As the function under an @overload, which gives None, an implementation, or a signature and one."""

        def copied(part: object) -> object:
            return _fill(_unfilled_copy(part), part, self.of) if isinstance(part, types.FunctionType) else part

        @functools.wraps(choose)
        def choose_copy(*arguments: object, **keywords: object) -> object:
            chosen = choose(*arguments, **keywords)
            return tuple(map(copied, chosen)) if isinstance(chosen, tuple) else copied(chosen)

        return choose_copy


def _unfilled_copy(function: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    scope = dict(function.__globals__)
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)


def _fill(copy: types.FunctionType, function: types.FunctionType, twin_of: Callable[..., object]) -> types.FunctionType:
    """Gives `copy` the values that `function` reads, with a twin in place of each helper."""
    names = names_used(function.__code__)

    def convert(value: object) -> object:
        if isinstance(value, types.ModuleType):
            helpers = {name: twin_of(each) for name in names if _is_helper(each := vars(value).get(name))}
            if helpers:
                stand_in = types.ModuleType(value.__name__)
                vars(stand_in).update(vars(value) | helpers)
                return stand_in
        return twin_of(value) if _is_helper(value) else value

    copy.__globals__.update({name: convert(value) for name, value in globals_used(function).items()})
    for cell, original in zip(copy.__closure__ or (), function.__closure__ or (), strict=True):
        cell.cell_contents = convert(original.cell_contents)
    return copy


def _uncompiled(given: object, made: dict[object, types.FunctionType]) -> types.FunctionType:
    """A copy that runs wholly in Python. The user's own @njit helpers would not check their indices."""
    if given not in made:
        made[given] = _unfilled_copy(python_function(given))
        _fill(made[given], python_function(given), lambda helper: _uncompiled(helper, made))
    return made[given]


class _Call(NamedTuple):
    function: CFunc
    cautions: list[str]


@functools.lru_cache(maxsize=256)
def _compiled_for(fingerprint: Hashable) -> list[_Call]:
    """Room for the one result that all functions with this fingerprint share."""
    return []


def _unchanged(values: np.ndarray) -> np.ndarray:
    return values


def _with_parts(
    reset: Callable[..., object],
    step: Callable[..., object],
    layout: Layout,
    made: Callable[..., Callable[..., object]],
) -> tuple[Callable[..., object], Callable[..., object]]:
    """The two as functions of the kernel's flat state and observation. `made` compiles a function, or leaves it."""
    if not (layout.observation or layout.info):
        return reset, step
    own = layout.own_size
    obs_in = parts.viewer(layout.observation, np.float32) if layout.observation else made(_unchanged)
    if layout.info is None:
        return (
            made(lambda state, obs, rng: reset(state[:own], obs_in(obs), rng)),
            made(lambda state, action, obs, rng: step(state[:own], action, obs_in(obs), rng)),
        )
    info_in = parts.viewer(layout.info, np.float64)
    return (
        made(lambda state, obs, rng: reset(state[:own], obs_in(obs), rng, info_in(state))),
        made(lambda state, action, obs, rng: step(state[:own], action, obs_in(obs), rng, info_in(state))),
    )


def _defined_at(function: Callable[..., object]) -> str:
    code = python_function(function).__code__
    return f"({code.co_filename}, line {code.co_firstlineno})"


def _check_arguments(name: str, function: Callable[..., object], layout: Layout) -> None:
    arguments = (*_ARGUMENTS[name], *(("info",) if layout.info else ()))
    signature = inspect.signature(python_function(function), follow_wrapped=False)
    try:
        signature.bind(*arguments)
    except TypeError:
        hint = (
            "; to be given info, name its keys in info_keys"
            if "info" in signature.parameters.keys() - arguments
            else ""
        )
        raise TypeError(
            f"cannot compile the environment: {name} {_defined_at(function)} takes {signature}."
            f" It needs {_contract(layout)}{hint}"
        ) from None


def _contract(layout: Layout) -> str:
    return _CONTRACT.format(", info" if layout.info else "")


def compile_call(reset: Callable[..., object], step: Callable[..., object], layout: Layout) -> CFunc:
    """The C function of `env_calls`. It is compiled anew whenever a helper or a value that it reads has changed."""
    with jit_enabled():
        named = layout if layout.observation or layout.info else None  # Plain functions serve every size.
        compiled = _compiled_for((_fingerprint((reset, step), set()), named))
        if not compiled:
            _check_arguments("reset", reset, layout)
            _check_arguments("step", step, layout)
            compiled.append(_compile(reset, step, layout, keeps_signatures=True))
    for caution in compiled[0].cautions:
        warnings.warn(caution, stacklevel=2)
    return compiled[0].function


def _compile(
    reset: Callable[..., object], step: Callable[..., object], layout: Layout, keeps_signatures: bool
) -> _Call:
    # Users' functions can read any file's globals, which no disk cache could watch.
    built_in = reset.__module__ == step.__module__ and str(step.__module__).startswith("fastrl.envs.")
    # The disk cache cannot tell one layout from another.
    cache_as = step if built_in and not (layout.observation or layout.info) else None
    twins = _Twins(keeps_signatures)
    settle = env_calls.without_masks
    if layout.mask_size:
        settle = mask_settler(layout.mask_edges, layout.given_mask_columns, slice(*layout.observed_mask))
    try:
        flat = _with_parts(twins.of(reset), twins.of(step), layout, numba.njit(**_OPTIONS, **_UNWRAPPED))
        call = env_calls.build_call(*flat, settle, cache_as)
    except (NumbaError, TypeError) as error:
        if not twins.met_signatures:
            raise _explained(error, layout) from None
        call, cautions = _compile(reset, step, layout, keeps_signatures=False)
        caution = f"the environment is compiled without its @njit signatures, since one does not fit{_place(error)}"
        return _Call(call, [*cautions, caution])
    # Gymnasium's habit of returning the observation would leave `obs` at zero without a word.
    if any(signature.return_type != numba.none for signature in getattr(twins.of(reset), "nopython_signatures", ())):
        example = layout.observation.parts[0][1].name if layout.observation else "obs[0]"
        raise TypeError(f"reset must fill obs in place, as in {example} = ..., and return nothing {_defined_at(reset)}")
    if built_in or not _GLOBAL_GENERATORS.search(call.inspect_llvm()):
        return _Call(call, [])
    caution = "the compiled environment draws from np.random or random, which no seed reaches, so runs will not repeat"
    return _Call(call, [f"{caution}; draw from its argument rng"])


def _place(error: Exception) -> str:
    """The innermost line that Numba blames, unless that is our own."""
    places = re.finditer(r'File "(.+)", line (\d+)', str(error))
    found = next((place for place in places if not place[1].endswith(_OUR_FILES)), None)
    if found is None:
        return ""
    source = linecache.getline(found[1], int(found[2])).strip()
    return f" ({found[1]}, line {found[2]}{source and f': {source}'})"


def _explained(error: Exception, layout: Layout) -> TypeError:
    """Numba repeats its complaint for every candidate and every caller."""
    text = re.sub(r"Failed in nopython mode pipeline.*\n", "", re.sub(r"\x1b\[[0-9;]*m", "", str(error)))
    reason = re.split(r'\n\s*(?:File "|During: )', text)[0].strip()
    start = f"cannot compile the environment{_place(error)}"
    if refusals := re.findall(f"{parts.MARK}(.+?){parts.MARK}", text):
        # Numba tries again as if each constant were a variable.
        return TypeError(f"{start}: {min(refusals, key=lambda refusal: 'by a constant' in refusal)}")
    if re.search(r"(select\(|of type )Random\(", reason):
        return TypeError(f"{start}: {_RNG}")
    return TypeError(f"{start}. It needs {_contract(layout)}, in Python that Numba supports. Numba says: {reason}")


class _MaskError(EnvError, ValueError):
    """A ValueError too, as it is from a Gymnasium environment."""


class NumbaProgram:
    """The Program of a CompiledEnv."""

    step_cost = 2000

    def __init__(self, reset: Callable[..., object], step: Callable[..., object], layout: Layout) -> None:
        self._functions = {"reset": reset, "step": step}
        self._layout = layout
        self._call = compile_call(reset, step, layout)
        self.address: int = self._call.address

    def equip(self, slot: env_calls.Slot) -> None:
        """The state is all that it needs."""

    def report(self, slot: env_calls.Slot) -> None:
        """Whatever goes wrong is a failure."""

    def failure(self, operation: str, where: str, slot: env_calls.Slot) -> EnvError:
        """Repeats the call in plain Python, for its traceback."""
        layout = self._layout
        if slot.allowed.size and not slot.allowed.any():
            return self._mask_failure(operation, where, slot)
        action = (slot.action,) if operation == "step" else ()
        reset, step = (_uncompiled(function, {}) for function in self._functions.values())
        functions = dict(zip(self._functions, _with_parts(reset, step, layout, lambda function: function), strict=True))
        try:
            functions[operation](slot.state, *action, slot.observation, Random(slot.stream))
        except Exception as cause:
            error = EnvError(f"{operation} raised {type(cause).__name__} in {where}: {cause}")
            error.__cause__ = cause
            return error
        return EnvError(f"{operation} raised an exception in {where}, but not when repeated in plain Python")

    def _mask_failure(self, operation: str, where: str, slot: env_calls.Slot) -> EnvError:
        layout = self._layout
        masks = {"info": slot.state[layout.given_mask_columns], "obs": slot.observation[slice(*layout.observed_mask)]}
        shown = " and ".join(f"{name}[{MASK_KEY!r}] = {mask}" for name, mask in masks.items() if mask.size)
        problem = "forbids every action while the episode goes on; allow at least one, or end the episode"
        if len(layout.mask_edges) > 2:
            problem = "forbids every action, by leaving one of its entries no choice; allow one, or end the episode"
        if not all(np.isin(mask, (0, 1)).all() for mask in masks.values()):
            problem = "must hold only 0 and 1"
        return _MaskError(
            f"{operation} {_defined_at(self._functions[operation])} left {shown} in {where}, which {problem}."
            f" The state was then {slot.state[: layout.own_size]}"
        )

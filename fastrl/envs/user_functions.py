"""Compiles a user's plain Python functions, along with the helpers that they call, and says where one is at fault."""

import dis
import functools
import hashlib
import linecache
import os
import re
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, cast

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.registry import cpu_target
from numba.core.typeinfer import register_dispatcher
from numba.core.typing import Signature
from numba.extending import overload

import fastrl
from fastrl._ext import parts
from fastrl._ext.constants import globals_used, is_own_function, names_used
from fastrl._ext.jit import jit_enabled
from fastrl._ext.user_compiler import CheckingCompiler

RNG_METHODS = "rng has only uniform(low, high), normal(mean, std) and integers(low, high), which give one number each"
_OPTIONS = {"boundscheck": True, "error_model": "numpy", "forceinline": True}
_UNWRAPPED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Those options of a user's own @njit that change what a function computes.
_MEANINGFUL = ("fastmath", "error_model")
_NOT_USERS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (fastrl, numba))
# How Numba's machine code reaches the generators behind np.random and random.
_GLOBAL_GENERATORS = re.compile(r"numba_get_(np|py)_random_state")


class ContractError(Exception):
    """The functions compile, but do not do what is asked of them."""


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


def _codes(fingerprint: Hashable) -> Iterator[types.CodeType]:
    if isinstance(fingerprint, types.CodeType):
        yield fingerprint
    elif isinstance(fingerprint, tuple):
        for item in fingerprint:
            yield from _codes(item)


def names_read(functions: tuple[Callable[..., object], ...]) -> set[str]:
    """All the attributes and globals that they or their helpers name."""
    return set().union(*map(names_used, _codes(_fingerprint(functions, set()))))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | types.CodeType):
        for item in value if isinstance(value, tuple) else value.co_consts:
            yield from _texts(item)


def texts_used(functions: tuple[Callable[..., object], ...]) -> set[str]:
    """All the strings that they or their helpers hold, or read as constants."""
    return set(_texts(_fingerprint(functions, set())))


def helper_files(function: Callable[..., object]) -> set[str]:
    """Its own file, and those of its helpers."""
    return {code.co_filename for code in _codes(_fingerprint(function, set()))}


def glue(function: Callable[..., object]) -> Callable[..., object]:
    """Compiles a function of ours that calls the user's."""
    return numba.njit(function, **_OPTIONS, **_UNWRAPPED)


class Twins:
    """Copies of the user's functions that check their indices, and call each other's copies."""

    def __init__(self, keeps_signatures: bool, compiler: type[CheckingCompiler]) -> None:
        self._compiler = compiler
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
        options = _OPTIONS | dict(declared.options) | _UNWRAPPED | {"pipeline_class": self._compiler}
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


def uncompiled(given: object, made: dict[object, types.FunctionType]) -> types.FunctionType:
    """A copy that runs wholly in Python. The user's own @njit helpers would not check their indices."""
    if given not in made:
        made[given] = _unfilled_copy(python_function(given))
        _fill(made[given], python_function(given), lambda helper: uncompiled(helper, made))
    return made[given]


class _Call(NamedTuple):
    function: CFunc
    cautions: list[str]


@functools.lru_cache(maxsize=256)
def _compiled_for(fingerprint: Hashable) -> list[_Call]:
    """Room for the one result that all functions with this fingerprint share."""
    return []


class Recipe(NamedTuple):
    """`build` makes a C function of the twins of `functions`. What else shapes that is in `key`."""

    functions: tuple[Callable[..., object], ...]
    key: Hashable
    build: Callable[[Twins], CFunc]
    needs: str  # what the functions must be, for messages
    hints: tuple[tuple[str, str], ...] = ()  # patterns of Numba's complaints, each with a better one
    compiler: type[CheckingCompiler] = CheckingCompiler
    is_built_in: bool = False


def compiled(recipe: Recipe) -> CFunc:
    """It is compiled anew whenever a helper or a value that the functions read has changed."""
    with jit_enabled():
        calls = _compiled_for((_fingerprint(recipe.functions, set()), recipe.key))
        if not calls:
            calls.append(_compile(recipe, keeps_signatures=True))
    for caution in calls[0].cautions:
        warnings.warn(caution, stacklevel=2)
    return calls[0].function


def _compile(recipe: Recipe, keeps_signatures: bool) -> _Call:
    twins = Twins(keeps_signatures, recipe.compiler)
    try:
        call = recipe.build(twins)
    except ContractError as error:
        raise TypeError(str(error)) from None
    except (NumbaError, UnsupportedBytecodeError, TypeError) as error:
        if not twins.met_signatures:
            raise _explained(error, recipe) from None
        call, cautions = _compile(recipe, keeps_signatures=False)
        place = _place(error, recipe)
        caution = f"the environment is compiled without its @njit signatures, since one does not fit{place}"
        return _Call(call, [*cautions, caution])
    if recipe.is_built_in or not _GLOBAL_GENERATORS.search(call.inspect_llvm()):
        return _Call(call, [])
    caution = "the compiled environment draws from np.random or random, which no seed reaches, so runs will not repeat"
    drawing = (code for code in _codes(_fingerprint(recipe.functions, set())) if "random" in code.co_names)
    places = "".join(f" ({code.co_filename}, line {code.co_firstlineno})" for code in drawing)
    return _Call(call, [f"{caution}; draw from its rng{places}"])


def defined_at(function: Callable[..., object]) -> str:
    code = python_function(function).__code__
    return f"({code.co_filename}, line {code.co_firstlineno})"


def line_at(file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return f"({file}, line {line}{source and f': {source}'})"


def _place(error: Exception, recipe: Recipe) -> str:
    """The innermost line that Numba blames, unless that is our own or Numba's."""
    text = str(error)
    places = re.findall(r'File "(.+)", line (\d+)', text) + re.findall(r"Raised from (.+) \((\d+)\)", text)
    if undefined := re.search(r"name '(\w+)' is not defined", text):  # For which Numba gives no line.
        places = [
            (code.co_filename, instruction.positions and instruction.positions.lineno)
            for code in _codes(_fingerprint(recipe.functions, set()))
            for instruction in dis.get_instructions(code)
            if (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", undefined[1])
        ] + places
    found = next((place for place in places if not os.path.abspath(place[0]).startswith(_NOT_USERS)), None)
    return "" if found is None else f" {line_at(found[0], int(found[1]))}"


def _explained(error: Exception, recipe: Recipe) -> TypeError:
    """Numba repeats its complaint for every candidate and every caller."""
    text = re.sub(r"Failed in nopython mode pipeline.*\n", "", re.sub(r"\x1b\[[0-9;]*m", "", str(error)))
    reason = re.split(r'\n\s*(?:File "|During: )', text)[0].strip()
    start = f"cannot compile the environment{_place(error, recipe)}"
    if refusals := re.findall(f"{parts.MARK}(.+?){parts.MARK}", text):
        # Numba tries again as if each constant were a variable.
        return TypeError(f"{start}: {min(refusals, key=lambda refusal: 'by a constant' in refusal)}")
    for pattern, hint in ((r"(select\(|of type )Random\(", RNG_METHODS), *recipe.hints):
        if re.search(pattern, reason):
            return TypeError(f"{start}: {hint}")
    return TypeError(f"{start}. It needs {recipe.needs}, in Python that Numba supports. Numba says: {reason}")

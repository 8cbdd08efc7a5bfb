"""Turns the two functions of a CompiledEnv into the C function that kernels call."""

import inspect
import warnings
from collections.abc import Callable

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaError

from fastrl._base.errors import EnvError
from fastrl._ext import env_calls, parts
from fastrl._ext.jit import Compiled
from fastrl._ext.masks import mask_settler
from fastrl._ext.streams import Random
from fastrl.envs import oversights
from fastrl.envs.layout import Layout
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.user_functions import (
    ContractError,
    Recipe,
    Twins,
    compiled,
    defined_at,
    glue,
    python_function,
    uncompiled,
)

_CONTRACT = "reset(state, obs, rng{0}) and step(state, action, obs, rng{0}) -> (reward, terminated)"
_ARGUMENTS = {"reset": ("state", "obs", "rng"), "step": ("state", "action", "obs", "rng")}


def _unchanged(values: np.ndarray) -> np.ndarray:
    return values


def _with_parts(
    reset: Callable[..., object],
    step: Callable[..., object],
    layout: Layout,
    made: Callable[..., Callable[..., object]],
) -> tuple[Callable[..., object], Callable[..., object]]:
    """The two as functions of the kernel's flat state and observation. `made` compiles a function, or leaves it."""
    if not layout.has_parts:
        return reset, step
    own = layout.own_size
    obs_in = parts.viewer(layout.observation, np.float32) if layout.observation else made(_unchanged)
    action_in = parts.viewer(layout.action, np.float64) if layout.action else made(_unchanged)
    if layout.info is None:
        return (
            made(lambda state, obs, rng: reset(state[:own], obs_in(obs), rng)),
            made(lambda state, action, obs, rng: step(state[:own], action_in(action), obs_in(obs), rng)),
        )
    info_in = parts.viewer(layout.info, np.float64)
    return (
        made(lambda state, obs, rng: reset(state[:own], obs_in(obs), rng, info_in(state))),
        made(lambda state, action, obs, rng: step(state[:own], action_in(action), obs_in(obs), rng, info_in(state))),
    )


def _arguments_of(name: str, layout: Layout) -> tuple[str, ...]:
    return (*_ARGUMENTS[name], "info") if layout.info else _ARGUMENTS[name]


def _check_arguments(name: str, function: Callable[..., object], layout: Layout) -> None:
    arguments = _arguments_of(name, layout)
    signature = inspect.signature(python_function(function), follow_wrapped=False)
    try:
        signature.bind(*arguments)
    except TypeError:
        wants_info = "info" in signature.parameters and not layout.info
        hint = "; to be given info, name its keys in info_keys" if wants_info else ""
        raise TypeError(
            f"cannot compile the environment: {name} {defined_at(function)} takes {signature}."
            f" It needs {_contract(layout)}{hint}"
        ) from None


def _check_result(step: Callable[..., object], twin: Callable[..., object], layout: Layout) -> None:
    """Numba would blame the line of ours that unpacks it."""
    for signature in getattr(twin, "nopython_signatures", ()):
        result = signature.return_type
        if isinstance(result, numba.types.Optional):  # The way out that returns nothing may never be taken.
            result = result.type
        is_pair = isinstance(result, numba.types.BaseTuple) and len(result) == 2
        if not (is_pair and all(isinstance(each, numba.types.Number | numba.types.Boolean) for each in result)):
            raise ContractError(
                f"cannot compile the environment: step {defined_at(step)} returns {result}."
                f" It needs {_contract(layout)}, with one number for each, and fills obs in place"
            )


def _contract(layout: Layout) -> str:
    return _CONTRACT.format(", info" if layout.info else "")


def compile_call(reset: Callable[..., object], step: Callable[..., object], layout: Layout) -> CFunc:
    """The C function of `env_calls`."""
    _check_arguments("reset", reset, layout)
    _check_arguments("step", step, layout)
    named = layout if layout.has_parts else None  # Plain functions serve every size.
    # Users' functions can read any file's globals, which no disk cache could watch.
    built_in = reset.__module__ == step.__module__ and str(step.__module__).startswith("fastrl.envs.")
    # The disk cache cannot tell one layout from another.
    cache_as = step if built_in and not named else None

    def build(twins: Twins) -> CFunc:
        flat = _with_parts(twins.of(reset), twins.of(step), layout, glue)
        try:
            call = env_calls.build_call(*flat, settler_for(layout), cache_as)
        except NumbaError:
            _check_result(step, twins.of(step), layout)
            raise
        # Gymnasium's habit of returning the observation would leave `obs` at zero without a word.
        if any(each.return_type != numba.none for each in getattr(twins.of(reset), "nopython_signatures", ())):
            example = layout.observation.parts[0][1].name if layout.observation else "obs[0]"
            raise ContractError(
                f"reset must fill obs in place, as in {example} = ..., and return nothing {defined_at(reset)}"
            )
        return call

    call = compiled(Recipe((reset, step), named, build, _contract(layout), is_built_in=built_in))
    if not built_in:
        _warn_of_oversights(reset, step, layout)
    return call


def _warn_of_oversights(reset: Callable[..., object], step: Callable[..., object], layout: Layout) -> None:
    for message in (
        *oversights.replaced_arguments(reset, _arguments_of("reset", layout)),
        *oversights.replaced_arguments(step, _arguments_of("step", layout)),
        *oversights.unwritten_parts(reset, step, layout),
    ):
        warnings.warn(message, stacklevel=2)


def settler_for(layout: Layout) -> Compiled:
    if not layout.mask_size:
        return env_calls.without_masks
    return mask_settler(layout.mask_edges, layout.given_flags, layout.observed_flags)


class _MaskError(EnvError, ValueError):
    """A ValueError too, as it is from a Gymnasium environment."""


def mask_failure(culprit: str, where: str, slot: env_calls.Slot, layout: Layout, context: str = "") -> EnvError:
    masks = {"info": slot.state[layout.given_mask_columns], "obs": slot.observation[sorted(layout.observed_flags)]}
    shown = " and ".join(f"{name}[{MASK_KEY!r}] = {mask}" for name, mask in masks.items() if mask.size)
    problem = "forbids every action while the episode goes on; allow at least one, or end the episode"
    if len(layout.mask_edges) > 2:
        problem = "forbids every action, by leaving one of its entries no choice; allow one, or end the episode"
    if not all(np.isin(mask, (0, 1)).all() for mask in masks.values()):
        problem = "must hold only 0 and 1"
    return _MaskError(f"{culprit} left {shown} in {where}, which {problem}{context}")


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
            culprit = f"{operation} {defined_at(self._functions[operation])}"
            return mask_failure(culprit, where, slot, layout, f". The state was then {slot.state[: layout.own_size]}")
        action = (slot.action,) if operation == "step" else ()
        reset, step = (uncompiled(function, {}) for function in self._functions.values())
        functions = dict(zip(self._functions, _with_parts(reset, step, layout, lambda function: function), strict=True))
        try:
            result = functions[operation](slot.state, *action, slot.observation, Random(slot.stream))
        except Exception as cause:
            error = EnvError(f"{operation} raised {type(cause).__name__} in {where}: {cause}")
            error.__cause__ = cause
            return error
        if operation == "step" and result is None:
            step_at = defined_at(self._functions["step"])
            return EnvError(f"step {step_at} ended without returning (reward, terminated) in {where}")
        return EnvError(f"{operation} raised an exception in {where}, but not when repeated in plain Python")

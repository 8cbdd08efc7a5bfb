"""Returns and advantages. Time is the first axis, and any further axes are separate environments.

Termination removes the bootstrap. Either kind of ending, an invalid row or the end of the batch stops a sum.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._ext import reductions
from fastrl._ext import returns as kernels
from fastrl.arrays import _inputs


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    valid: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates (arXiv 1506.02438) and their returns, each (T,) or (T, N).

    A[t] = r[t] + gamma V'[t] - V[t] + gamma lambda A[t + 1], and the return is A + V. `next_values[t]` is
    the value of the true successor of step t, also at a time limit. Rows that are not `valid` give 0.
    """
    gamma = checks.real("gamma", gamma, 0, 1)
    gae_lambda = checks.real("gae_lambda", gae_lambda, 0, 1)
    shape, (rewards, values, next_values, terminated, truncated, valid) = _time_grids(
        {"rewards": rewards, "values": values, "next_values": next_values},
        {"terminated": terminated, "truncated": truncated},
        valid,
    )
    advantages = np.empty_like(rewards)
    returns = np.empty_like(rewards)
    carried = np.zeros(rewards.shape[1])
    kernels.gae(
        rewards,
        values,
        next_values,
        terminated,
        truncated,
        valid,
        gamma,
        gae_lambda,
        carried,
        advantages,
        returns,
    )
    return _result("advantages", advantages, shape), _result("returns", returns, shape)


def discounted_sums(
    x: ArrayLike, ends: ArrayLike | None = None, *, gamma: float = 0.99, valid: ArrayLike | None = None
) -> np.ndarray:
    """y[t] = x[t] + gamma y[t + 1], starting afresh at each step flagged in `ends`."""
    gamma = checks.real("gamma", gamma, 0, 1)
    x = _inputs.numeric("x", x)
    ends = np.zeros(x.shape, np.bool_) if ends is None else ends
    shape, (x, ends, valid) = _time_grids({"x": x}, {"ends": ends}, valid)
    sums = np.empty_like(x)
    kernels.discounted_sums(x, ends, valid, gamma, np.zeros(sums.shape[1]), sums)
    return _result("sums", sums, shape)


def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    n_step: int,
    gamma: float = 0.99,
    valid: ArrayLike | None = None,
) -> np.ndarray:
    """Up to `n_step` discounted rewards, plus the discounted value of the state that they lead to."""
    n_step = checks.integer("n_step", n_step, 1)
    gamma = checks.real("gamma", gamma, 0, 1)
    shape, (rewards, next_values, terminated, truncated, valid) = _time_grids(
        {"rewards": rewards, "next_values": next_values},
        {"terminated": terminated, "truncated": truncated},
        valid,
    )
    returns = np.empty_like(rewards)
    kernels.n_step_returns(rewards, next_values, terminated, truncated, valid, gamma, n_step, returns)
    return _result("returns", returns, shape)


def center_advantages(advantages: ArrayLike, *, valid: ArrayLike | None = None, scale: bool = True) -> np.ndarray:
    """Subtract the mean of the valid entries and, if `scale`, divide by their deviation. The rest give 0."""
    scale = checks.boolean("scale", scale)
    advantages = _inputs.numeric("advantages", advantages)
    valid = _inputs.mask("valid", valid, advantages.shape)
    advantages = _inputs.floats("advantages", advantages, valid=valid)
    result = np.empty(advantages.shape, advantages.dtype)
    if not math.isfinite(reductions.center(advantages.ravel(), valid.ravel(), scale, result.ravel())):
        raise NonFiniteError("advantages are too large: their variance must be finite in float64")
    return result


def _time_grids(
    numbers: dict[str, ArrayLike], flags: dict[str, ArrayLike], valid: ArrayLike | None
) -> tuple[_inputs.Shape, list[np.ndarray]]:
    """The arguments' common shape, and each as (T, N): the numbers in one dtype, the flags, then `valid`."""
    arrays = {name: _inputs.with_rows(name, value) for name, value in numbers.items()}
    shape = next(iter(arrays.values())).shape
    dtype = _inputs.float_type(*arrays.values())
    valid = _inputs.mask("valid", valid, shape)
    checked = [
        *(_inputs.floats(name, array, shape, dtype, valid) for name, array in arrays.items()),
        *(_inputs.flags(name, value, shape) for name, value in flags.items()),
        valid,
    ]
    grid = (shape[0], math.prod(shape[1:])) if valid.size else (0, 0)
    return shape, [array.reshape(grid) for array in checked]


def _result(name: str, grid: np.ndarray, shape: _inputs.Shape) -> np.ndarray:
    result = grid.reshape(shape)
    _inputs.require_finite(f"the summed {name}", result)
    return result

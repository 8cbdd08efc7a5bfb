"""The ways to improve a flat vector on a table of steps. Importing this starts TensorFlow."""

import math
from collections.abc import Callable

import numpy as np

from fastrl.algorithms.on_policy.settings import TrustRegionSettings
from fastrl.graphs import trust_region
from fastrl.graphs.descent import named
from fastrl.graphs.tables import Knobs, Table
from fastrl.graphs.trust_region import Bounded
from fastrl.storage.history import Metrics

MIN_PENALTY, MAX_PENALTY = 1e-2, 1e6
PENALTY_TRIES = 10


def _kl_metrics(objective: Bounded, means: np.ndarray, maxima: np.ndarray) -> Metrics:
    metrics: Metrics = {}
    for prefix, mean, largest in zip(objective.parts, means.tolist(), maxima.tolist(), strict=True):
        metrics |= {f"{prefix}mean_kl": mean, f"{prefix}largest_kl": largest}
    return metrics


def measure_kl(objective: Bounded, table: Table, old: np.ndarray, new: np.ndarray) -> Metrics:
    return _kl_metrics(objective, *table.run(trust_region.divergence, objective, table.in_order(), {}, old, new))


def natural_step(
    objective: Bounded,
    table: Table,
    flat: np.ndarray,
    knobs: Knobs,
    chosen: TrustRegionSettings,
    max_kl: float,
    gradient: np.ndarray | None = None,
) -> tuple[np.ndarray, Metrics]:
    """One step within the KL bound, against the loss's gradient or the one given. Failing that, `flat` as it is."""
    names = ("cg_iterations", "cg_damping", "line_search_steps", "backtrack_ratio")
    knobs = {**knobs, "max_kl": max_kl, **{name: getattr(chosen, name) for name in names}}
    if gradient is None:
        figures, moved, outcome, *kl = table.run(trust_region.natural_step, objective, table.in_order(), knobs, flat)
        metrics = named(objective, figures)
    else:
        moved, outcome, *kl = table.run(trust_region.step_along, objective, table.in_order(), knobs, flat, gradient)
        metrics = {}
    skipped, refused = outcome.tolist()
    return moved, {**metrics, **_kl_metrics(objective, *kl), "step_skipped": skipped, "backtracks": refused}


def lbfgs(function: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, iterations: int) -> np.ndarray:
    """Minimise a function of float32 weights that returns its value and gradient. Never ends above the start."""
    from scipy.optimize import minimize

    lowest, best = math.inf, start

    def in_float64(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal lowest, best
        flat = point.astype(np.float32)
        value, gradient = function(flat)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            # A wall that the line search can back away from, which it cannot from infinity.
            return 0.0 if math.isinf(lowest) else lowest + 1e3 * (1 + abs(lowest)), np.zeros(len(point))
        if value < lowest:
            lowest, best = value, flat
        return value, gradient.astype(np.float64)

    minimize(in_float64, start.astype(np.float64), jac=True, method="L-BFGS-B", options={"maxiter": iterations})
    return best


def penalized_step(
    objective: Bounded, table: Table, flat: np.ndarray, knobs: Knobs, penalty: float, max_kl: float, iterations: int
) -> tuple[np.ndarray, Metrics]:
    """Minimise loss + penalty * KL, doubling or halving the penalty until the KL crosses its bound.

    The result is the last that kept the bound, or else `flat`. The metrics hold the penalty to start from next.
    """
    order = table.in_order()

    def measure(moved: np.ndarray) -> list[np.ndarray]:
        return table.run(trust_region.penalized_slope, objective, order, {**knobs, "penalty": penalty}, flat, moved)

    def penalized(moved: np.ndarray) -> tuple[float, np.ndarray]:
        gradient, figures, means, _ = measure(moved)
        return float(figures[0]) + penalty * float(means.sum()), gradient

    gradient, figures, *kl = measure(flat)
    metrics = named(objective, np.append(figures[1:], np.linalg.norm(gradient)))
    best, kept_penalty, first_kept = flat, None, None
    for _ in range(PENALTY_TRIES):
        moved = lbfgs(penalized, flat, iterations)
        if moved is flat or np.array_equal(moved, flat):
            break
        reached = measure(moved)[2:]
        kept = bool(reached[0].sum() <= max_kl)
        if kept:
            best, kl, kept_penalty = moved, reached, penalty
        first_kept = kept if first_kept is None else first_kept
        following = min(max(penalty * (0.5 if kept else 2.0), MIN_PENALTY), MAX_PENALTY)
        if kept != first_kept or following == penalty:
            break
        penalty = following
    outcome = {"step_skipped": float(best is flat), "kl_penalty": kept_penalty or penalty}
    return best, {**metrics, **_kl_metrics(objective, *kl), **outcome}

"""The dual problem of REPS, and the weights that it gives the steps."""

import dataclasses
import math

import numpy as np

MIN_TEMPERATURE = 1e-12
# Directions in which the features hardly vary must not be blown up to the size of the others.
_WHITENING_FLOOR = 1e-8


def weights_at(errors: np.ndarray, temperature: float) -> np.ndarray:
    """Proportional to exp(errors / temperature), with a mean of 1."""
    weights = np.exp((errors - errors.max()) / temperature)
    return weights / weights.mean()


def divergence_from_uniform(weights: np.ndarray) -> float:
    return float(np.mean(weights * np.log(np.maximum(weights, 1e-300))))


def temperature_for(errors: np.ndarray, max_kl: float) -> float:
    """The one whose weights are `max_kl` from uniform, or the lowest that matters if none is."""
    from scipy.optimize import brentq

    spread = max(float(np.ptp(errors)), MIN_TEMPERATURE)

    def excess(log_temperature: float) -> float:
        return divergence_from_uniform(weights_at(errors, math.exp(log_temperature))) - max_kl

    # The divergence falls as the temperature rises, and never exceeds spread / temperature.
    lowest = math.log(max(1e-12 * spread, MIN_TEMPERATURE))
    highest = max(math.log(spread) - math.log(max_kl) + 1, lowest)
    if excess(lowest) <= 0 or excess(highest) >= 0:
        return math.exp(lowest if excess(lowest) <= 0 else highest)
    return math.exp(brentq(excess, lowest, highest, xtol=1e-12))


@dataclasses.dataclass(frozen=True, eq=False)
class Dual:
    """g(t, v) = t max_kl + t log mean exp(e / t) - mean(differences) . v + l2 (t^2 + t^-2).

    The errors are e = rewards + differences @ v. The means also cover `absorbed` steps after terminations, whose
    rewards and features are 0. The linear term asks the weighted steps to have the same net flow of features as
    the batch has. Without it, g falls without bound along the features of time.
    """

    rewards: np.ndarray
    differences: np.ndarray
    absorbed: float
    max_kl: float
    l2: float

    def errors(self, coefficients: np.ndarray) -> np.ndarray:
        return self.rewards + self.differences @ coefficients

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient at [t, *v]."""
        temperature, count = point[0], len(self.rewards) + self.absorbed
        errors = self.errors(point[1:])
        top = max(errors.max(), 0.0) if self.absorbed else errors.max()
        masses = np.exp((errors - top) / temperature)
        absorbed_mass = self.absorbed and self.absorbed * math.exp(-top / temperature)
        total = masses.sum() + absorbed_mass
        level = self.max_kl + math.log(total / count)
        value = temperature * level + top - (errors - self.rewards).sum() / count
        by_temperature = level - (masses @ (errors - top) - absorbed_mass * top) / (total * temperature)
        value += self.l2 * (temperature**2 + temperature**-2)
        by_temperature += 2 * self.l2 * (temperature - temperature**-3)
        return value, np.append(by_temperature, (masses / total - 1 / count) @ self.differences)

    def solve(self, start: np.ndarray, iterations: int) -> np.ndarray:
        """The minimum, by L-BFGS-B on whitened features, from `start` or, if that is lower, from v = 0."""
        from scipy.optimize import minimize

        start = min(start, np.append(start[0], np.zeros(len(start) - 1)), key=lambda point: self(point)[0])
        gram = self.differences.T @ self.differences / len(self.rewards)
        scales = np.sqrt(np.diag(gram))
        scales[scales == 0] = np.inf
        variances, axes = np.linalg.eigh(gram / scales / scales[:, None])
        whitening = axes / scales[:, None] / np.sqrt(np.maximum(variances, 0) + _WHITENING_FLOOR)

        def unwhitened(point: np.ndarray) -> np.ndarray:
            return np.append(point[0], start[1:] + whitening @ point[1:])

        def whitened(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self(unwhitened(point))
            return value, np.append(gradient[0], gradient[1:] @ whitening)

        first, bounds = np.append(start[0], np.zeros(len(gram))), [(MIN_TEMPERATURE, None)] + [(None, None)] * len(gram)
        options = {"maxiter": iterations}
        return unwhitened(minimize(whitened, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)

"""Running means and variances, and the reward scaler built on them."""

import math
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._ext import reductions, returns
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys

VARIANCE_EPSILON = 1e-8
# One lock for all, held only for a merge, leaves the objects themselves free to be copied and pickled.
_merging = threading.Lock()


class _Moments(NamedTuple):
    """Replaced whole and never edited, so a reader on another thread sees a consistent set."""

    weight: float
    mean: np.ndarray
    squared_deviations: np.ndarray


class RunningStats:
    """The float64 mean and population variance of every item of `shape` seen so far."""

    def __init__(self, shape: int | tuple[int, ...] = ()) -> None:
        self._shape = _inputs.shape_of("shape", shape)
        self._width = math.prod(self._shape)
        self._moments = _Moments(0.0, *_inputs.zeros(f"shape {self._shape}", (2, self._width), np.float64))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def count(self) -> float:
        return self._moments.weight

    @property
    def mean(self) -> np.ndarray:
        """0 before any data."""
        return self._moments.mean.reshape(self._shape).copy()

    @property
    def var(self) -> np.ndarray:
        """1 before any data."""
        return _variance(self._moments).reshape(self._shape)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(_variance(self._moments)).reshape(self._shape)

    def update(self, batch: ArrayLike, *, valid: ArrayLike | None = None) -> None:
        """Add items under any leading axes, or those of them that are `valid`."""
        batch = _inputs.numeric("batch", batch)
        if batch.shape == (0,):
            return
        leading = _inputs.leading_shape("batch", batch, self._shape)
        rows = _inputs.dense(batch, np.uint8 if batch.dtype == np.uint8 else _inputs.float_type(batch))
        rows = rows.reshape(math.prod(leading), self._width)
        if valid is not None:
            valid = _inputs.flags("valid", valid, leading)
            rows = rows[valid.reshape(-1)]
        if not len(rows):
            return
        mean = np.zeros((1, self._width))
        squared_deviations = np.zeros((1, self._width))
        reductions.moments(rows, mean[0], squared_deviations[0])
        try:
            self._merge("batch", np.array([len(rows)], np.float64), mean, squared_deviations)
        except NonFiniteError:
            _inputs.require_finite("batch", batch, valid)  # Says where, unless the cause is an overflow.
            raise

    def merge(self, other: "RunningStats") -> None:
        """Add everything that `other` has seen, such as another worker's data."""
        if not isinstance(other, RunningStats):
            raise TypeError(f"other must be a RunningStats, got a {type(other).__name__}")
        if other.shape != self._shape:
            raise ValueError(f"other must have shape {self._shape}, got {other.shape}")
        count, mean, squared_deviations = other._moments
        self._merge("other", np.array([count]), mean[None], squared_deviations[None])

    def merge_moments(self, counts: ArrayLike, means: ArrayLike, squared_deviations: ArrayLike) -> None:
        """Add K groups in order: each one's count, mean and sum of squared deviations from that mean."""
        counts = _inputs.non_negative("counts", counts)
        if counts.ndim != 1:
            raise ValueError(f"counts must have shape (K,), got {counts.shape}")
        shape = (len(counts), *self._shape)
        flat = (len(counts), self._width)
        used = counts > 0
        means = _inputs.floats("means", means, shape, np.float64, used)
        deviations = _inputs.floats("squared_deviations", squared_deviations, shape, np.float64, used)
        _inputs.non_negative("squared_deviations", deviations[used])
        self._merge("means", counts, means.reshape(flat), deviations.reshape(flat))

    def normalize(self, x: ArrayLike, *, clip: float | None = None) -> np.ndarray:
        """(x - mean) / sqrt(var + 1e-8), limited to [-clip, clip]. The statistics do not change."""
        limit = _clip_limit(clip)
        x = _inputs.floats("x", x)
        rows = x.reshape(math.prod(_inputs.leading_shape("x", x, self._shape)), self._width)
        result = np.empty_like(rows)
        moments = self._moments
        scale = 1 / np.sqrt(_variance(moments) + VARIANCE_EPSILON)
        reductions.standardize(rows, moments.mean, scale, limit, result)
        return result.reshape(x.shape)

    def state_dict(self) -> State:
        count, mean, squared_deviations = self._moments
        return {
            "count": count,
            "mean": mean.reshape(self._shape).copy(),
            "squared_deviations": squared_deviations.reshape(self._shape).copy(),
        }

    def load_state_dict(self, state: State) -> None:
        require_keys("state", state, ("count", "mean", "squared_deviations"))
        count = checks.real("state's count", state["count"], 0)
        mean = _inputs.floats("state's mean", state["mean"], self._shape, np.float64)
        deviations = _inputs.non_negative("state's squared_deviations", state["squared_deviations"], self._shape)
        self._moments = _Moments(count, mean.flatten(), deviations.flatten())

    def __repr__(self) -> str:
        return f"RunningStats(shape={self._shape}, count={self.count:g})"

    def _merge(self, name: str, counts: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> None:
        with _merging:
            count, mean, squared_deviations = self._moments
            mean = mean.copy()
            squared_deviations = squared_deviations.copy()
            count, finite = reductions.merge_moments(count, mean, squared_deviations, counts, means, deviations)
            if not finite:
                raise NonFiniteError(f"{name} is too large: the variance must stay finite in float64")
            self._moments = _Moments(count, mean, squared_deviations)


class RewardScaler:
    """Divides rewards by the deviation of each environment's running discounted return, without centring.

    That return starts again from 0 after a termination and after a truncation.
    """

    def __init__(self, num_envs: int, *, gamma: float = 0.99, clip: float | None = 10.0) -> None:
        self._returns = _inputs.zeros("num_envs", (checks.integer("num_envs", num_envs, 1),), np.float64)
        self.gamma = gamma
        self._clip = _clip_limit(clip)
        self._stats = RunningStats()

    @property
    def gamma(self) -> float:
        """The discount. It can be assigned, and then holds for the steps to come."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = checks.real("gamma", gamma, 0, 1)

    @property
    def stats(self) -> RunningStats:
        """The statistics of the running returns."""
        return self._stats

    def __call__(
        self, rewards: ArrayLike, terminated: ArrayLike, truncated: ArrayLike, *, valid: ArrayLike | None = None
    ) -> np.ndarray:
        """Learn from (T, N) or (N,) steps, then scale them. Rows that are not `valid` give 0."""
        rewards = _inputs.numeric("rewards", rewards)
        shape = rewards.shape
        num_envs = len(self._returns)
        if rewards.ndim not in (1, 2) or shape[-1] != num_envs:
            raise ValueError(f"rewards must have shape (T, {num_envs}) or ({num_envs},), got {shape}")
        ends = _inputs.flags("terminated", terminated, shape) | _inputs.flags("truncated", truncated, shape)
        valid = _inputs.mask("valid", valid, shape)
        rewards = _inputs.floats("rewards", rewards, valid=valid)
        carried = self._returns.copy()
        seen = np.empty(rewards.size)
        grid = (-1, num_envs)
        count = returns.running_returns(
            rewards.reshape(grid), ends.reshape(grid), valid.reshape(grid), self._gamma, carried, seen
        )
        try:
            self._stats.update(seen[:count])
        except NonFiniteError:
            raise NonFiniteError("rewards are too large: their returns' variance must stay finite") from None
        self._returns = carried
        return self.scale(np.where(valid, rewards, 0))

    def scale(self, rewards: ArrayLike) -> np.ndarray:
        """Scale rewards of any shape and learn nothing from them."""
        rewards = _inputs.floats("rewards", rewards)
        scaled = rewards / math.sqrt(self._stats.var + VARIANCE_EPSILON)
        return np.clip(scaled, -self._clip, self._clip)

    def reset(self) -> None:
        """Start new episodes in every environment. The statistics stay."""
        self._returns = np.zeros_like(self._returns)

    def state_dict(self) -> State:
        return {"returns": self._returns.copy(), "stats": self._stats.state_dict()}

    def load_state_dict(self, state: State) -> None:
        require_keys("state", state, ("returns", "stats"))
        running = _inputs.floats("state's returns", state["returns"], self._returns.shape, np.float64)
        self._stats.load_state_dict(state["stats"])
        self._returns = running.copy()


def _variance(moments: _Moments) -> np.ndarray:
    return moments.squared_deviations / moments.weight if moments.weight else np.ones_like(moments.mean)


def _clip_limit(clip: object) -> float:
    if clip is None or (isinstance(clip, float) and clip == math.inf):
        return math.inf
    return checks.real("clip", clip, positive=True)

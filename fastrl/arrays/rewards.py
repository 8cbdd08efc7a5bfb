"""Merging learned rewards, such as a critic's or a novelty bonus, with the environment's."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import reductions
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys


@dataclass(frozen=True, kw_only=True)
class RewardStream:
    """How one stream is clipped, and how its scale moves from the first merge to merge `max_epochs`.

    The scale at merge n is initial + min(n / max_epochs, 1) * (final - initial). The clipping applies to the raw
    rewards. `normalize` replaces the handler's `normalize_rewards` for this stream.
    """

    initial_scale: float = 1.0
    final_scale: float = 1.0
    clip_low: float = -math.inf
    clip_high: float = math.inf
    normalize: bool | None = None

    def __post_init__(self) -> None:
        checks.real("initial_scale", self.initial_scale)
        checks.real("final_scale", self.final_scale)
        if self.clip_low != -math.inf:
            checks.real("clip_low", self.clip_low)
        if self.clip_high != math.inf:
            checks.real("clip_high", self.clip_high, self.clip_low)
        if self.normalize is not None:
            checks.boolean("normalize", self.normalize)


class RewardHandler:
    """Adds named reward streams to the environment's rewards, after clipping, normalising and scaling them.

    With `normalize_rewards`, each path moves a stream's mean and variance by a share `alpha`, and is then
    divided by the deviation, without centring. The mean and the variance start at 0 and 1. With
    `use_env_rewards=False`, the sum starts from zeros.
    """

    def __init__(
        self,
        streams: Mapping[str, RewardStream],
        *,
        use_env_rewards: bool = True,
        max_epochs: int = 10_000,
        normalize_rewards: bool = False,
        alpha: float = 0.01,
    ) -> None:
        if not isinstance(streams, Mapping) or not all(
            isinstance(name, str) and isinstance(stream, RewardStream) for name, stream in streams.items()
        ):
            raise TypeError(f"streams must be a dict of name: RewardStream, got {reprlib.repr(streams)}")
        self._streams = dict(streams)
        self._use_env_rewards = checks.boolean("use_env_rewards", use_env_rewards)
        self._max_epochs = checks.integer("max_epochs", max_epochs, 1)
        self._normalize = checks.boolean("normalize_rewards", normalize_rewards)
        self._alpha = checks.real("alpha", alpha, 0, 1)
        self._merges = 0
        self._moments = dict.fromkeys(streams, (0.0, 1.0))
        self._given_scales: dict[str, float] = {}

    def merge(
        self,
        rewards: ArrayLike,
        streams: Mapping[str, ArrayLike | None],
        *,
        lengths: ArrayLike | None = None,
        scales: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        """New float32 rewards. Each stream is shaped like `rewards`, or is None to sit this merge out.

        `lengths` divides the first axis into paths; without it the whole batch is one path. `scales` replaces
        every stream's own for this merge.
        """
        rewards = _inputs.floats("rewards", _inputs.with_rows("rewards", rewards))
        require_keys("streams", streams, self._streams)
        if scales is not None:
            require_keys("scales", scales, self._streams)
        given = {name: checks.real(f"scales[{name!r}]", scale) for name, scale in (scales or {}).items()}
        sizes = _inputs.lengths_of([len(rewards)] if lengths is None else lengths, len(rewards))
        sizes *= math.prod(rewards.shape[1:])
        total = rewards.astype(np.float64).ravel() if self._use_env_rewards else np.zeros(rewards.size)
        moments = dict(self._moments)
        with np.errstate(over="ignore", invalid="ignore"):
            for name, stream in self._streams.items():
                if streams[name] is None:
                    continue
                values = _inputs.floats(f"streams[{name!r}]", streams[name], rewards.shape, np.float64)
                values = np.clip(values.ravel(), float(stream.clip_low), float(stream.clip_high))
                if self._normalize if stream.normalize is None else stream.normalize:
                    moments[name] = reductions.divide_by_moving_deviation(values, sizes, self._alpha, *moments[name])
                    _inputs.require_finite(f"the variance of streams[{name!r}]", np.array(moments[name][1]))
                total += given.get(name, self._scale(stream, self._merges + 1)) * values
            merged = total.astype(np.float32).reshape(rewards.shape)
        _inputs.require_finite("the merged float32 rewards", merged)
        self._merges += 1
        self._moments = moments
        self._given_scales = given
        return merged

    @property
    def metrics(self) -> dict[str, float]:
        """`<name>_mean`, `<name>_variance` and `<name>_scale` for each stream, as of the latest merge."""
        figures = {}
        for name, stream in self._streams.items():
            figures[f"{name}_mean"], figures[f"{name}_variance"] = self._moments[name]
            figures[f"{name}_scale"] = self._given_scales.get(name, self._scale(stream, self._merges))
        return figures

    def state_dict(self) -> State:
        moments = {name: {"mean": mean, "variance": variance} for name, (mean, variance) in self._moments.items()}
        return {"merges": self._merges, "moments": moments}

    def load_state_dict(self, state: State) -> None:
        require_keys("state", state, ("merges", "moments"))
        require_keys("state's moments", state["moments"], self._streams)
        moments = {}
        for name, entry in state["moments"].items():
            require_keys(f"state's moments of {name}", entry, ("mean", "variance"))
            mean = checks.real(f"state's mean of {name}", entry["mean"])
            moments[name] = mean, checks.real(f"state's variance of {name}", entry["variance"], 0)
        self._merges = checks.integer("state's merges", state["merges"])
        self._moments = moments

    def _scale(self, stream: RewardStream, merges: int) -> float:
        progress = min(merges / self._max_epochs, 1)
        return float(stream.initial_scale + progress * (stream.final_scale - stream.initial_scale))

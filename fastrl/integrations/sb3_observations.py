"""What Stable-Baselines3 does to an observation before its network sees it: transposing, scaling and clipping."""

import dataclasses
import math
import warnings

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from fastrl.envs.masks import MASK_KEY
from fastrl.envs.spaces import Observation, choices_of, is_bounded, layout
from fastrl.integrations.sb3_layers import refusal
from fastrl.policies.readings import WHITE, as_planes, planes_shape

_UNDERSTOOD = (VecFrameStack, VecTransposeImage, vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


def _by_key(space: Space) -> dict[str | None, Space]:
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def require_start_at_0(space: Space) -> None:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and choices_of(space)[1].any():
        raise refusal(f"a model of {space}, since Stable-Baselines3 ignores the start of that space")


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation. Its vectors are in the order of the environment's entries."""

    key: str | None
    space: Space  # as the environment gives it
    model_shape: tuple[int, ...]
    channels_first: bool
    divisor: float
    statistics: RunningMeanStd | None
    epsilon: float

    def for_model(self, batch: np.ndarray) -> np.ndarray:
        if not self.channels_first:
            batch = as_planes(batch, self.space.shape or (), channels_first=False)
        return np.ascontiguousarray(batch).reshape(len(batch), *self.model_shape)

    @property
    def order(self) -> np.ndarray:
        """Where the model has each of its entries."""
        entries = np.arange(spaces.flatdim(self.space))
        return entries if self.channels_first else self.for_model(entries[None]).ravel().argsort()

    def _entries(self, values: np.ndarray | float) -> np.ndarray:
        """Those of one frame repeat along a stack."""
        return np.resize(values, len(self.order))[self.order]

    @property
    def mean(self) -> np.ndarray:
        return self._entries(self.statistics.mean if self.statistics else 0.0)

    @property
    def std(self) -> np.ndarray:
        return self._entries(np.sqrt(self.statistics.var + self.epsilon) if self.statistics else self.divisor)

    def stays_within(self, limit: float) -> bool:
        """Whether the values that the network gets do, without being clipped."""
        if not isinstance(self.space, spaces.Box):
            return limit >= 1
        return np.abs(np.array([self.space.low, self.space.high], np.float64)).max() <= limit * self.divisor

    def samples(self, rng: np.random.Generator, count: int) -> np.ndarray:
        space = self.space
        shape = count, *(space.shape or ())
        if self.key == MASK_KEY:
            return np.ones(shape, space.dtype)
        if not isinstance(space, spaces.Box):
            return rng.integers(choices_of(space)[0], size=(count, math.prod(shape[1:]))).reshape(shape)
        values = self.mean + self.std * rng.standard_normal((count, len(self.mean)))
        if not self.statistics:
            low, high = (bound.astype(np.float64).ravel().clip(-WHITE, WHITE) for bound in (space.low, space.high))
            values = np.where(is_bounded(space), rng.uniform(low, high, values.shape), values)
        return values.reshape(shape).clip(space.low, space.high).astype(space.dtype)


def _channels_first(given: Space, seen: Space) -> bool | None:
    """Whether the `given` entries are in the order of those that the model has `seen`, or else have the channels last.

    None if they are neither. A stack of frames may have an axis of its own, as Gymnasium gives it.
    """
    if layout(given) == layout(seen):
        return True
    if not (isinstance(given, spaces.Box) and isinstance(seen, spaces.Box)):
        return None
    if len(given.shape) == 2 and seen.shape == (math.prod(given.shape),):
        return True
    for first in (True, False) if len(given.shape) in (3, 4) else ():
        frames, channels, *size = planes_shape(given.shape, first)
        if seen.shape == (frames * channels, *size):
            return first
    return None


def _wrappers_of(env: vec_env.VecEnv | None) -> list[vec_env.VecEnvWrapper]:
    """The outermost first."""
    wrappers = []
    while isinstance(env, vec_env.VecEnvWrapper):
        wrappers.append(env)
        env = env.venv
    return wrappers


def _own_normalizer(model: BaseAlgorithm) -> VecNormalize | None:
    wrappers = _wrappers_of(model.get_env())
    found = [each for each in wrappers if isinstance(each, VecNormalize)]
    # Only under a VecNormalize does an on-policy model keep this, and its file has it too.
    if not found and isinstance(model, OnPolicyAlgorithm) and getattr(model, "_last_original_obs", None) is not None:
        warnings.warn(
            "the model was trained under a VecNormalize, which its zip does not hold; if that scaled the observations,"
            " pass vec_normalize=VecNormalize.load(path, envs)",
            stacklevel=4,
        )
    scaling = [each for each in found if each.norm_obs]
    if not scaling:
        return None
    if unknown := [each for each in wrappers[: wrappers.index(scaling[-1])] if not isinstance(each, _UNDERSTOOD)]:
        raise refusal(
            f"a model with {type(unknown[0]).__name__} above its VecNormalize; if that leaves the observations alone,"
            " pass the VecNormalize as vec_normalize"
        )
    return scaling[-1]


class Observations:
    """The arguments are those of `import_policy`."""

    def __init__(self, model: BaseAlgorithm, normalizer: VecNormalize | None, space: Space | None) -> None:
        if not isinstance(normalizer, VecNormalize | None):
            raise TypeError(f"vec_normalize must be a VecNormalize, as VecNormalize.load gives; got {normalizer!r:.80}")
        if not isinstance(space, Space | None):
            raise TypeError(f"observation_space must be a Gymnasium space, got {space!r:.80}")
        self._model = model
        self._wrappers = _wrappers_of(model.get_env()) or _wrappers_of(normalizer)
        self._normalizer = _own_normalizer(model) if normalizer is None else normalizer
        self.space = self._environment_space() if space is None else space
        seen = _by_key(model.observation_space)
        given = _by_key(self.space)
        if given.keys() != seen.keys() or any(_channels_first(given[key], seen[key]) is None for key in seen):
            raise ValueError(f"observation_space is {self.space}, but the model takes {model.observation_space}")
        statistics = self._statistics()
        self.parts = {key: self._part(key, given[key], seen[key], statistics.get(key)) for key in given}
        self.clip = float(self._normalizer.clip_obs) if self._normalizer and statistics else math.inf

    def _environment_space(self) -> Space:
        """Stable-Baselines3 moves the channels of images to the front by itself, and a zip does not tell if it did."""
        seen = self._model.observation_space
        for wrapper in self._wrappers:
            if isinstance(wrapper, VecTransposeImage) and layout(wrapper.observation_space) == layout(seen):
                return wrapper.venv.observation_space
        images = [part.shape for part in _by_key(seen).values() if is_image_space(part)]
        if images and self._model.get_env() is None:
            warnings.warn(
                f"the model has no environment, so the policy takes images of the shape {images[0]}, with the channels"
                " first; pass observation_space=env.observation_space to confirm or change that",
                stacklevel=4,
            )
        return seen

    def _statistics(self) -> dict[str | None, RunningMeanStd]:
        normalizer = self._normalizer
        if normalizer is None or not normalizer.norm_obs:
            return {}
        found = normalizer.obs_rms
        statistics = {key: found[key] for key in normalizer.norm_obs_keys} if isinstance(found, dict) else {None: found}
        shapes = {key: part.shape for key, part in _by_key(self._model.observation_space).items()}
        unlike = {key: each.mean.shape for key, each in statistics.items() if each.mean.shape != shapes.get(key)}
        if not unlike:
            return statistics
        is_stacked = any(isinstance(wrapper, VecFrameStack) for wrapper in self._wrappers)
        for key, shape in unlike.items():
            stacked = shapes.get(key) or ()
            if not (is_stacked and len(shape) == len(stacked) == 1 and stacked[0] % shape[0] == 0):
                raise refusal(
                    f"a VecNormalize of {normalizer.observation_space} for a model of {self._model.observation_space}"
                )
        warnings.warn(
            "VecFrameStack lies above VecNormalize, so the policy takes stacks of unscaled frames; to act the same at"
            " the start of an episode, pad the stack with the mean observation in place of zeros",
            stacklevel=4,
        )
        return statistics

    def _part(self, key: str | None, given: Space, seen: Space, statistics: RunningMeanStd | None) -> Part:
        require_start_at_0(seen)
        divisor = WHITE if self._model.policy.normalize_images and is_image_space(seen) else 1.0
        epsilon = self._normalizer.epsilon if self._normalizer else 0.0
        return Part(key, given, seen.shape or (), bool(_channels_first(given, seen)), divisor, statistics, epsilon)

    def samples(self, count: int) -> tuple[Observation, Observation]:
        """A batch as the environment would give it, and the same as `model.predict` takes it."""
        rng = np.random.default_rng(0)
        raw = {key: part.samples(rng, count) for key, part in self.parts.items()}
        seen = {key: part.for_model(raw[key]) for key, part in self.parts.items()}
        shapes = {key: part.statistics.mean.shape for key, part in self.parts.items() if part.statistics}
        if self._normalizer and shapes:
            frames = {key: seen[key].reshape(-1, *shape) for key, shape in shapes.items()}
            scaled = self._normalizer.normalize_obs(frames.get(None, frames))
            seen |= {key: (scaled if key is None else scaled[key]).reshape(seen[key].shape) for key in shapes}
        return raw.get(None, raw), seen.get(None, seen)

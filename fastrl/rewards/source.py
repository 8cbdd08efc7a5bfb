"""What a reward source is."""

import abc
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from fastrl.graphs.runner import Runner
from fastrl.policies.readings import WHITE
from fastrl.rewards.steps import Steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a source knows of its run beforehand.

    `observation_size` is the width of `Steps.observations`. Each image has its (height, width, channels) in
    `image_shapes`, and `image_shape` is the first of those or None. `image_scales` has the number that divides each
    channel, or 0 for a channel that is standardised. `frame_stack` is the number of frames among the channels.
    """

    observation_space: Space
    action_space: Space
    observation_size: int  # the width of Steps.observations
    image_shape: tuple[int, int, int] | None = None  # height, width and channels of any image that a row starts with
    frame_stack: int = 1  # the frames among those channels, oldest first
    seed: int = 0
    threads: int = 1
    # Not public: the built-in sources train with it.
    runner: Runner = dataclasses.field(default_factory=Runner, repr=False, compare=False)
    image_shapes: tuple[tuple[int, int, int], ...] = ()  # of that image and those that follow it in a row
    image_scales: tuple[tuple[float, ...], ...] = ()  # what divides each one's channels; 0 means running statistics

    def __post_init__(self) -> None:
        """`image_shape` alone is one image of bytes."""
        if self.image_shape and not self.image_shapes:
            object.__setattr__(self, "image_shapes", (self.image_shape,))
        if not self.image_scales:
            object.__setattr__(self, "image_scales", tuple((WHITE,) * shape[2] for shape in self.image_shapes))


def pixel_scales(context: Context) -> np.ndarray:
    """What divides each of the pixels that a row starts with, or 0."""
    images = zip(context.image_shapes, context.image_scales, strict=True)
    return np.concatenate([(), *(np.tile(scales, shape[0] * shape[1]) for shape, scales in images)], dtype=np.float32)


class RewardSource(abc.ABC):
    """Scores each batch, and may then train on it.

    The scores are clipped to [`clip_low`, `clip_high`], divided by their moving deviation if `normalize`, multiplied
    by the number or schedule `scale`, and added to the reward. A source that `trains_first` trains before it scores.

    The learner's `normalize_rewards` applies to the sum. Sources train after the policy's update, in their order. HAPG
    scores each of an iteration's batches, and trains the sources once on all of them, or with `trains_first` on the
    first.

    Each of an agent's sources needs its own `name`, which by default is its class's in snake case. `reward/env`,
    `reward/NAME` and `reward/merged` log the mean per step of the environment's reward, the raw score and the sum.
    `NAME/scale` logs the current scale. With `normalize`, there are also `NAME/moving_mean` and `NAME/moving_variance`.
    """

    name: str
    scale: float | str = 1.0
    clip_low: float | None = None
    clip_high: float | None = None
    normalize: bool = False
    trains_first: bool = False

    def start(self, context: Context) -> None:
        """Build whatever depends on the run. Called once, before anything else."""
        return

    @abc.abstractmethod
    def score(self, steps: Steps) -> ArrayLike | None:
        """A reward for each step, or None for none. Changes no state."""

    def train(self, steps: Steps) -> Mapping[str, float] | None:
        """Learn from an iteration's steps. The numbers returned are logged as NAME/KEY."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that `train` changes: dicts and lists of arrays, numbers and text."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` gave."""
        if state:
            raise TypeError(f"{type(self).__name__} has a stored state, so it must define load_state_dict")


def name_of(source: RewardSource) -> str:
    """Its `name`, or else its class's in snake case."""
    return getattr(source, "name", None) or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(source).__name__).lower()

"""Whether a policy's action space is that of an environment."""

import warnings

import numpy as np
from gymnasium import Space, spaces

from fastrl.envs.masks import IN_OBSERVATION, MASK_KEY, MaskCodec
from fastrl.envs.spaces import action_layout, boxes_of, has_parts, layout


def _flag_order(space: Space) -> list[int]:
    codec = MaskCodec(space)
    return codec.arranged("mask", np.arange(codec.size), ()).tolist() if codec.size else []


def require_same_actions(own: Space, given: Space, observation_space: Space) -> None:
    """The parts of a Dict may be in another order, and other bounds are warned of."""
    if action_layout(own) != action_layout(given):
        raise ValueError(f"the policy has the action space {own}, but the environment has {given}")
    mask = observation_space.spaces.get(MASK_KEY) if isinstance(observation_space, spaces.Dict) else None
    if mask is not None and not has_parts(mask) and _flag_order(own) != _flag_order(given):
        raise ValueError(
            f"the policy has the action space {own}, but the environment lists those parts in another order, so the"
            f" flags of a flat {IN_OBSERVATION} mean other choices; keep the order, or give that mask as a Dict"
        )
    for ours, theirs in zip(boxes_of(own), boxes_of(given), strict=True):
        if not np.allclose((ours.low, ours.high), (theirs.low, theirs.high)):
            warnings.warn(f"the policy acts in {ours}, but the environment has the bounds of {theirs}", stacklevel=4)


def is_alike(first: Space, second: Space) -> bool:
    return layout(first) == layout(second)

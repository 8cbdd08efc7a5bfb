"""Copies of a policy that runs and teams need, and that users never make."""

import dataclasses

from gymnasium import Space, spaces

from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import only_parts
from fastrl.networks.torso import Torso
from fastrl.policies.fitting import is_alike
from fastrl.policies.images import Image
from fastrl.policies.policy import Policy


def widened(policy: Policy, space: Space, images: tuple[Image, ...]) -> Policy:
    """A policy with `keys` as it acts on the flat rows of a space with further parts. Any other stays as it is."""
    keys = policy._keys
    if keys is None or not isinstance(space, spaces.Dict) or not space.keys() >= set(keys):
        return policy
    fits = is_alike(only_parts(space, keys), only_parts(policy.observation_space, keys))
    if not fits or is_alike(space, policy.observation_space):
        return policy
    own = policy._actor.own_images
    if [(each.leaf.keys, each.shape) for each in own] != [(each.leaf.keys, each.shape) for each in images[: len(own)]]:
        raise ValueError("the policy's images are not the run's; give its keys as the setting policy_keys")
    return policy._on_rows_of(space, images)


def with_torso(policy: Policy, torso: Torso | None) -> Policy:
    """The same policy, given a torso that acts as its own does."""
    return policy._changed(spec=dataclasses.replace(policy._actor.spec, torso=torso)) if torso else policy


def with_strict_masks(policy: Policy) -> Policy:
    """The same policy, but it refuses a faulty mask in an observation, of which others only warn."""
    strict = policy._changed()
    strict._masks = MaskCodec(policy.action_space, strict=True)
    return strict

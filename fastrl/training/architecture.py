"""From a run's settings to the arguments of its policies."""

from collections.abc import Sequence

from gymnasium import Space, spaces

from fastrl._base.treefile import Tree
from fastrl.envs.spaces import ObservationCodec, layout, only_parts
from fastrl.networks.torso import Torso
from fastrl.policies.images import Image, images_of, side_asked_for
from fastrl.policies.policy import Policy, actor_of, architecture_of
from fastrl.policies.readings import ImageChoices, readings_for
from fastrl.training.fields import group_of
from fastrl.training.own_code import NetworkSettings
from fastrl.training.settings import (
    GradientSettings,
    ImageSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    ValueKeySettings,
)

_SETTLED_BY_IMAGES = ("image_keys", "channel_axis", "image_scale")


def value_keys(settings: RunSettings) -> tuple[str, ...] | None:
    return group_of(settings, ValueKeySettings).value_keys or group_of(settings, KeySettings).policy_keys


def _own_parts(settings: RunSettings, space: Space) -> Space:
    return only_parts(space, group_of(settings, KeySettings).policy_keys, "policy_keys")


def images_in(settings: RunSettings, space: Space, stored: Policy | None, initial: Policy | None) -> tuple[Image, ...]:
    """Of all the run's networks. A `stored` policy keeps its readings, and by default so does an `initial` one."""
    given = group_of(settings, ImageSettings)
    choices = ImageChoices.checked(given.image_keys, given.channel_axis, given.image_scale)
    own = _own_parts(settings, space)
    known = None
    trained = stored or (None if choices else initial)
    if trained and layout(trained.observation_space) == layout(own):
        known = architecture_of(trained)["images"]
    side = side_asked_for(given.convolutions, given.image_size, given.frame_stack, given.join_after)
    has_network = bool(group_of(settings, NetworkSettings).network)
    readings = readings_for(space, choices, side, has_network, known, len(ObservationCodec(own).leaves))
    return images_of(space, readings, given.image_size, given.frame_stack)


def _traced_network(settings: RunSettings, space: Space, inputs: Tree) -> Torso | None:
    network = group_of(settings, NetworkSettings).network
    if callable(network):
        return actor_of(Policy(space, spaces.Discrete(1), network=network, **inputs)).spec.torso
    if network and not network.source and isinstance(settings, GradientSettings):
        raise ValueError("initial_policy has a network of your own, whose gradient needs it again as network=")
    return network


def policy_arguments(settings: RunSettings, space: Space, images: Sequence[Image]) -> Tree:
    """Those for the shape of the network. A user's is traced on that space, without any code or latent."""
    given = group_of(settings, ImageSettings)
    memory = group_of(settings, MemorySettings)
    inputs = {name: getattr(given, name) for name in vars(ImageSettings()) if name not in _SETTLED_BY_IMAGES}
    own = len(ObservationCodec(_own_parts(settings, space)).leaves)
    inputs["images"] = tuple(image.reading for image in images if image.reading.part < own)
    inputs["keys"] = group_of(settings, KeySettings).policy_keys
    torso = _traced_network(settings, space, inputs)
    return {
        "hidden": () if torso else settings.hidden,
        "network": torso,
        "activation": settings.activation,
        "recurrent": memory.recurrent,
        "recurrent_size": memory.recurrent_size,
        **inputs,
    }

"""From a run's settings to the arguments of its policies."""

from gymnasium import Space, spaces

from fastrl._base.treefile import Tree
from fastrl.networks.torso import Torso
from fastrl.policies.images import has_one_image, image_parts
from fastrl.policies.policy import Policy, actor_of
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


def value_keys(settings: RunSettings) -> tuple[str, ...] | None:
    return group_of(settings, ValueKeySettings).value_keys or group_of(settings, KeySettings).policy_keys


def prepares_images(settings: RunSettings, space: Space) -> bool:
    """Whether Python must resize, stack or reorder the images in such observations."""
    images = group_of(settings, ImageSettings)
    convolutions = images.convolutions
    if convolutions is None and group_of(settings, NetworkSettings).network and has_one_image(space):
        convolutions = ()
    frames, _ = image_parts(space, convolutions, images.image_size, images.frame_stack, images.join_after)
    return frames is not None


def _traced_network(settings: RunSettings, space: Space, inputs: Tree) -> Torso | None:
    network = group_of(settings, NetworkSettings).network
    if callable(network):
        return actor_of(Policy(space, spaces.Discrete(1), network=network, **inputs)).spec.torso
    if network and not network.source and isinstance(settings, GradientSettings):
        raise ValueError("initial_policy has a network of your own, whose gradient needs it again as network=")
    return network


def policy_arguments(settings: RunSettings, space: Space) -> Tree:
    """Those for the shape of the network. A user's is traced on that space, without any code or latent."""
    images = group_of(settings, ImageSettings)
    memory = group_of(settings, MemorySettings)
    inputs = {name: getattr(images, name) for name in vars(ImageSettings())}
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

"""The arguments of a policy that shape its network: from them to a spec, and back."""

import dataclasses
import warnings
from collections.abc import Sequence

from gymnasium import Space

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.envs.spaces import ObservationCodec, rebuild_space
from fastrl.networks.encoder import Convolutions, Encoder, check_convolutions
from fastrl.networks.own import NetworkFunction, check_network, joint_layers, torso_of
from fastrl.networks.spec import ACTIVATIONS, CELLS, NetworkSpec, check_hidden
from fastrl.networks.torso import Torso
from fastrl.policies.actor import Actor
from fastrl.policies.images import Frames, Image, images_of, side_asked_for
from fastrl.policies.inputs import parts_of
from fastrl.policies.readings import (
    ChannelAxis,
    ImageChoices,
    ImageScale,
    Reading,
    first_release_readings,
    readings_for,
)

DEFAULT_HIDDEN = (64, 64)
DEFAULT_RECURRENT_SIZE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Body:
    """As `Policy` takes them, and as files store them. `build` checks them."""

    hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    recurrent: str | None
    recurrent_size: int
    convolutions: str | Convolutions | None
    image_size: tuple[int, int] | None
    frame_stack: int
    join_after: int
    conv_layer_norm: bool
    image_keys: Sequence[str] | None = None
    channel_axis: ChannelAxis | None = None
    image_scale: ImageScale | None = None
    images: Sequence[Reading] | None  # what those three came to
    value_head: bool
    network: NetworkFunction | Torso | None

    @classmethod
    def of(cls, actor: Actor) -> "Body":
        spec = actor.spec
        images = actor.own_images
        encoder = spec.encoder
        return cls(
            hidden=spec.hidden,
            activation=spec.activation,
            layer_norm=spec.layer_norm,
            recurrent=spec.recurrent,
            recurrent_size=spec.recurrent_size or DEFAULT_RECURRENT_SIZE,
            convolutions=encoder.convolutions if encoder else None,
            image_size=next((image.size for image in images if image.resizes), None),
            frame_stack=images[0].count if images else 1,
            join_after=encoder.join_after if encoder else 0,
            conv_layer_norm=bool(encoder and encoder.normalised),
            images=tuple(image.reading for image in images),
            value_head=spec.value_head,
            network=spec.torso,
        )

    def images_in(self, space: Space) -> tuple[Image, ...]:
        choices = ImageChoices.checked(self.image_keys, self.channel_axis, self.image_scale)
        side = side_asked_for(self.convolutions, self.image_size, self.frame_stack, self.join_after)
        readings = readings_for(space, choices, side, self.network is not None, None if choices else self.images)
        return images_of(space, readings, self.image_size, self.frame_stack)

    def _encoder(self, images: Sequence[Image]) -> Encoder | None:
        layers = () if self.convolutions is None else check_convolutions("convolutions", self.convolutions)
        normalised = checks.boolean("conv_layer_norm", self.conv_layer_norm) and bool(layers)
        shapes = tuple(image.shape for image in images)
        return Encoder(shapes, layers, checks.integer("join_after", self.join_after), normalised) if images else None

    def build(
        self, space: Space, images: Sequence[Image], outputs: int, log_stds: int, advice: int
    ) -> tuple[NetworkSpec, Frames | None]:
        """For observations of that space, followed by that many inputs of an expert's `advice`."""
        encoder = self._encoder(images)
        frames = Frames.if_needed(space, images)
        if advice and (encoder or self.recurrent):
            raise ValueError("an expert cannot be combined with a recurrent or an image policy")
        inputs = frames.inputs if frames else ObservationCodec(space).size + advice
        units = checks.integer("recurrent_size", self.recurrent_size, 1)
        sizes = check_hidden("hidden", self.hidden)
        torso = None if self.network is None else check_network("network", self.network)
        if torso is not None and not isinstance(torso, Torso):
            torso = torso_of("network", torso, parts_of(space, images))
            if sizes not in ((), DEFAULT_HIDDEN):
                warnings.warn("hidden does nothing beside network", stacklevel=3)
            sizes = ()
        if torso is not None:
            sizes = sizes or joint_layers(torso, inputs)
        spec = NetworkSpec(
            inputs,
            sizes,
            outputs + checks.boolean("value_head", self.value_head),
            checks.choice("activation", self.activation, ACTIVATIONS),
            log_stds,
            checks.boolean("layer_norm", self.layer_norm),
            encoder,
            None if self.recurrent is None else checks.choice("recurrent", self.recurrent, CELLS),
            0 if self.recurrent is None else units,
            bool(self.value_head),
            torso,
        )
        return spec, frames


def stored_architecture(tree: Tree) -> Tree:
    """From a policy's tree, the arguments that build one like it."""
    architecture = dict(tree["architecture"])
    if "images" not in architecture:
        has_image = architecture.get("convolutions") is not None
        architecture["images"] = first_release_readings(rebuild_space(tree["observation_space"])) if has_image else ()
    network = architecture.get("network")
    return architecture | {"network": None if network is None else Torso.from_tree(network)}

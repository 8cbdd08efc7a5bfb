"""The settings of networks with memory or images, which several families of algorithms share."""

import dataclasses
from typing import Any

from fastrl._base import checks
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.envs.source import EnvSource
from fastrl.networks.encoder import Convolutions, check_convolutions
from fastrl.networks.spec import CELLS
from fastrl.policies.images import check_image_size, image_parts
from fastrl.policies.policy import DEFAULT_RECURRENT_SIZE

MEMORY = ("recurrent", "recurrent_size", "sequence_length")
IMAGES = ("convolutions", "image_size", "frame_stack", "join_after")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    recurrent: str | None = setting(None, s.optional(s.one_of(CELLS)), "gru or lstm: a cell after the hidden layers.")
    recurrent_size: int = setting(DEFAULT_RECURRENT_SIZE, s.count, "Units of the recurrent cell.")
    sequence_length: int = setting(32, s.count, "Steps through which a recurrent cell's gradient flows.")
    convolutions: str | Convolutions | None = setting(
        None, s.optional(check_convolutions), "For images: FILTERS:SIZE:STRIDE,... such as 16:4:2,32:3:1, or nature."
    )
    image_size: tuple[int, int] | None = setting(None, s.optional(check_image_size), "Resize images to HEIGHT,WIDTH.")
    frame_stack: int = setting(1, s.count, "The latest images that the network sees together.")
    join_after: int = setting(0, checks.integer, "Hidden layers that see only the image, before the rest joins it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            if not field.init:  # Left to the class, so that vars(settings) builds the agent again.
                del vars(self)[field.name]

    def _architecture(self) -> dict[str, Any]:
        """As arguments of a Policy."""
        return {name: getattr(self, name) for name in ("recurrent", "recurrent_size", *IMAGES)}


def needs_frames(chosen: Any, source: EnvSource) -> bool:
    """Whether a compiled environment's images must be prepared between its steps."""
    if not source.compiled:
        return False
    return image_parts(source.compiled.observation_space, *(getattr(chosen, name) for name in IMAGES))[0] is not None

"""The convolutions through which a network sees an image."""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Iterable

from fastrl._base import checks

Convolutions = tuple[tuple[int, int, int], ...]
NAMED_CONVOLUTIONS = {"nature": "32:8:4,64:4:2,64:3:1"}
MAX_CONVOLUTIONS = 64


def check_convolutions(name: str, value: str | Iterable[Iterable[int]]) -> Convolutions:
    """(filters, size, stride) for each layer, given as such, as text like "16:4:2,32:3:1", or as "nature"."""
    expected = f"{name} must be (filters, size, stride) for each layer, such as '16:4:2,32:3:1', or 'nature'"
    try:
        if isinstance(value, str):
            layers = [
                [int(x) for x in part.split(":")] for part in NAMED_CONVOLUTIONS.get(value, value).split(",") if part
            ]
        else:
            layers = [list(part) for part in value]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{expected}; got {reprlib.repr(value)}") from None
    if len(layers) > MAX_CONVOLUTIONS or any(len(layer) != 3 for layer in layers):
        raise ValueError(f"{expected}; got {reprlib.repr(value)}")
    number = functools.partial(checks.integer, f"each number in {name}", minimum=1, maximum=2**31)
    return tuple((number(filters), number(size), number(stride)) for filters, size, stride in layers)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A network's inputs start with an image, which alone passes the convolutions and `join_after` hidden layers."""

    image: tuple[int, int, int]  # height, width, channels
    convolutions: Convolutions
    join_after: int
    normalised: bool = False  # whether each convolution has a layer norm over its channels

    @property
    def pixels(self) -> int:
        return math.prod(self.image)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int, int]]:
        """Of the image, and after each convolution. They have no padding."""
        shapes = [self.image]
        for filters, size, stride in self.convolutions:
            height, width, _ = shapes[-1]
            if size > min(height, width):
                raise ValueError(f"convolutions: a {size}x{size} filter does not fit its {height}x{width} input")
            shapes.append(((height - size) // stride + 1, (width - size) // stride + 1, filters))
        return shapes

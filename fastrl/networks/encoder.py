"""The convolutions through which a network sees its images."""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastrl._base import checks

# For each layer its filters, size and stride, and then any padding.
Convolutions = tuple[tuple[int, int, int] | tuple[int, int, int, int | str], ...]
ImageShape = tuple[int, int, int]  # height, width, channels
NAMED_CONVOLUTIONS = {"nature": "32:8:4,64:4:2,64:3:1"}
MAX_CONVOLUTIONS = 64
_SAME = "same"
_PADDINGS = {_SAME: _SAME, "valid": 0}


def _checked_layer(name: str, filters: Any, size: Any, stride: Any, padding: Any = 0) -> Any:
    number = functools.partial(checks.integer, f"each number in {name}", minimum=1, maximum=2**31)
    if isinstance(padding, str):
        padding = _PADDINGS[checks.choice(f"padding in {name}", padding.lower(), _PADDINGS)]
    else:
        padding = checks.integer(f"each padding in {name}", padding, 0, 2**31)
    layer = number(filters), number(size), number(stride)
    return (*layer, padding) if padding else layer


def _parsed_layer(text: str) -> list[int | str]:
    words = [word.strip() for word in text.split(":")]
    return [*map(int, words[:3]), *(word if word.isalpha() else int(word) for word in words[3:])]


def check_convolutions(name: str, value: str | Iterable[Iterable[int | str]]) -> Convolutions:
    """The layers, given as such, as text like "16:4:2,32:3:1:same", or as "nature"."""
    expected = (
        f"{name} must be (filters, size, stride) and any padding for each layer, such as '16:4:2,32:3:1:same',"
        " or 'nature'"
    )
    try:
        if isinstance(value, str):
            layers = [_parsed_layer(part) for part in NAMED_CONVOLUTIONS.get(value, value).split(",") if part]
        else:
            layers = [list(part) for part in value]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{expected}; got {reprlib.repr(value)}") from None
    if len(layers) > MAX_CONVOLUTIONS or any(len(layer) not in (3, 4) for layer in layers):
        raise ValueError(f"{expected}; got {reprlib.repr(value)}")
    return tuple(_checked_layer(name, *layer) for layer in layers)


def smallest_side(convolutions: Convolutions) -> int:
    """The least height and width of an image that they fit."""
    side = 1
    for _, size, stride, *padding in reversed(convolutions):
        zeros = padding[0] if padding else 0
        side = (side - 1) * stride + 1 if isinstance(zeros, str) else max((side - 1) * stride + size - 2 * zeros, 1)
    return side


def _margins(length: int, size: int, stride: int, padding: int | str = 0) -> tuple[int, int]:
    """The zeros before and after an axis. Those for "same" are TensorFlow's: an odd one goes after."""
    if isinstance(padding, int):
        return padding, padding
    total = max((length - 1) // stride * stride + size - length, 0)
    return total // 2, total - total // 2


class Stage(NamedTuple):
    """One convolution of one image."""

    name: str
    inputs: ImageShape
    filters: int
    size: int
    stride: int
    margins: tuple[tuple[int, int], tuple[int, int]]  # above and below, left and right

    @property
    def padded(self) -> ImageShape:
        height, width, channels = self.inputs
        return height + sum(self.margins[0]), width + sum(self.margins[1]), channels

    @property
    def outputs(self) -> ImageShape:
        height, width, _ = self.padded
        return (height - self.size) // self.stride + 1, (width - self.size) // self.stride + 1, self.filters


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A network's inputs start with images. Each passes convolutions of its own, and then they alone pass
    `join_after` hidden layers."""

    images: tuple[ImageShape, ...]
    convolutions: Convolutions
    join_after: int
    normalised: bool = False  # whether each convolution has a layer norm over its channels

    @property
    def pixels(self) -> int:
        return sum(map(math.prod, self.images))

    @functools.cached_property
    def towers(self) -> list[list[Stage]]:
        """The convolutions of each image."""
        return [self._tower(image, f"image{i}_" if i else "") for i, image in enumerate(self.images)]

    def _tower(self, shape: ImageShape, prefix: str) -> list[Stage]:
        stages = []
        for i, (filters, size, stride, *padding) in enumerate(self.convolutions):
            margins = _margins(shape[0], size, stride, *padding), _margins(shape[1], size, stride, *padding)
            stage = Stage(f"{prefix}conv{i}", shape, filters, size, stride, margins)
            if size > min(stage.padded[:2]):
                raise ValueError(
                    f"convolutions: a {size}x{size} filter does not fit its {shape[0]}x{shape[1]} input;"
                    f" take a smaller one, or pad the input as in '{filters}:{size}:{stride}:same'"
                )
            stages.append(stage)
            shape = stage.outputs
        return stages

    @property
    def stages(self) -> list[Stage]:
        return [stage for tower in self.towers for stage in tower]

    @property
    def features(self) -> int:
        """How many numbers the convolutions leave."""
        return sum(math.prod(tower[-1].outputs) for tower in self.towers) if self.convolutions else self.pixels

    def kernel_table(self) -> list[tuple[int, ...]]:
        """The rows of Extras.convolutions."""
        rows: list[tuple[int, ...]] = []
        first_pixel = first_feature = 0
        for tower in filter(None, self.towers):
            for stage in tower:
                (top, _), (left, _) = stage.margins
                source = first_pixel if stage is tower[0] else -1
                target = first_feature if stage is tower[-1] and len(self.towers) > 1 else -1
                shape = *stage.padded, stage.size, stage.stride, *stage.outputs[:2]
                rows.append((*shape, *stage.inputs[:2], top, left, source, target))
            first_pixel += math.prod(tower[0].inputs)
            first_feature += math.prod(tower[-1].outputs)
        return rows
